"""The examples in a table of their own numbers, with a row for each example, instant or channel."""

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from capsjax._errors import InputError
from capsjax._text import listed
from capsjax.data._axes import arranged, rank_of
from capsjax.data._cells import TIME_HEADING, Table
from capsjax.data._options import Options
from capsjax.data._preprocessing import without_padding
from capsjax.data._sources._step_columns import (
    LEAST_PIXELS,
    NUMBER,
    PACKED,
    PIXEL_HEADING,
    is_index,
    series_in,
)

_CHANNEL_HEADING = re.compile(r"(ch|chan|channel|sensor|electrode|lead|axis|e[emc]g)[ _-]*", re.I)
_STEP_STEM = re.compile(r"(t|time|step|sample|x|v)?[ _.-]*(nm|ms|s)?", re.IGNORECASE)


class Steps(NamedTuple):
    """A table's examples, the rows of each, what a row is, and all the columns that were read."""

    examples: list[np.ndarray]
    rows: list[list[int]]
    axes: str
    columns: list[int]


def read_steps(
    table: Table, columns: Sequence[int], keys: Sequence[tuple[str, ...]], options: Options
) -> Steps:
    """The examples in some columns. With `keys`, the rows that share one make an example."""
    times = [k for k in columns if TIME_HEADING.fullmatch(table.headings[k])]
    channels = [k for k in columns if _CHANNEL_HEADING.fullmatch(table.headings[k])]
    layout = options.run.layout if options.run else None
    counted = [0] if layout and layout.counts_rows and layout.width == len(table.headings) else []
    no_steps = {*times, *channels, *counted}
    free = [k for k in columns if k not in no_steps and not is_index(table, k)]
    series = series_in(table, free)
    numeric = [k for k in free if table.is_numeric(k)]
    if not series and not numeric:
        raise InputError(f"{table.path} has no column of paths, such as cats/1.png, or of numbers.")
    if keys:
        if options.axes == "nlc" or (times and not channels and not options.axes):
            return _joined(table, numeric, keys, times[:1], "nlc")
        if options.axes == "ncl" or (channels and not times and not options.axes):
            return _joined(
                table, series[0] if len(series) == 1 else numeric, keys, channels[:1], "ncl"
            )
        raise InputError(
            f"{table.path}: give --axes nlc if a row is an instant, or --axes ncl if it is a "
            "channel."
        )

    stem = NUMBER.sub("", table.headings[series[0][0]]) if series else ""
    has_instants = _CHANNEL_HEADING.fullmatch(stem) or (times and not _STEP_STEM.fullmatch(stem))
    is_plain = not any(table.headings) or (series and not channels and not has_instants)
    if not (is_plain or options.axes or options.run):
        raise InputError(
            f"{table.path}: a row may be a whole signal, or one instant or channel of it. For the "
            "first, give --axes nl. Otherwise name the column that the rows of one example share, "
            "with --example-column and --axes nlc or --axes ncl. If a column names files, give "
            "--path-column."
        )
    if options.axes in ("nl", "nhw") and len(series) > 1:
        series = [[*itertools.chain(*series)]]
    if len({*map(len, series)}) > 1:
        starts = listed([table.name(x[0]) for x in series])
        raise InputError(
            f"{table.path}: the series that start with {starts} have different lengths. To join "
            "them end to end, give --axes nl."
        )
    series = series or [numeric]
    values = [_numbers(table, channel) for channel in series]
    examples = [without_padding(np.stack(x, -1)) for x in zip(*values, strict=True)]
    axes = _axes(table, series, examples, options)
    if axes == "nhw":
        examples = _squares(table, examples)
    return Steps(examples, [[k] for k in range(len(examples))], axes, [*itertools.chain(*series)])


def _numbers(table: Table, columns: Sequence[int]) -> np.ndarray:
    """`[rows, steps]`. One cell may hold them all."""
    if len(columns) == 1 and PACKED.fullmatch(table.rows[0][columns[0]]):
        rows = [cell.strip("[]").replace(",", " ").split() for cell in table.column(columns[0])]
        columns = range(max(map(len, rows)))
        rows = [cells + [""] * (len(columns) - len(cells)) for cells in rows]
        table = dataclasses.replace(table, rows=rows, delimiter=",")
    return table.numbers(columns, np.float32)


def _axes(
    table: Table, series: list[list[int]], examples: list[np.ndarray], options: Options
) -> str:
    """Whether the rows are signals or square pictures."""
    if options.axes and rank_of(options.axes) == 1 and "c" in options.axes and len(series) == 1:
        raise InputError(f"--axes {options.axes} needs --example-column for {table.path}.")
    signals = "nl" if len(series) == 1 else "nlc"
    if options.axes:
        return signals if rank_of(options.axes) == 1 else "nhw"
    if options.run:
        return signals if options.run.preprocessing.is_array else "nhw"
    length = len(examples[0])
    is_square = length >= LEAST_PIXELS and math.isqrt(length) ** 2 == length
    if length >= LEAST_PIXELS and PIXEL_HEADING.fullmatch(table.headings[series[0][0]]):
        return "nhw"
    if is_square and all(
        x.shape == (length, 1) and (x.min() >= 0 or not (x % 1).any()) for x in examples
    ):
        side = math.isqrt(length)
        raise InputError(
            f"{table.path}: a row of {length:,} numbers may be a signal or a {side}x{side} "
            "picture. Give --axes nl or --axes nhw."
        )
    return signals


def _squares(table: Table, rows: list[np.ndarray]) -> list[np.ndarray]:
    for k, row in enumerate(rows):
        if row.shape != rows[0].shape or math.isqrt(len(row)) ** 2 != len(row):
            raise InputError(
                f"{table.where(k)} has {len(row)} pixels. Every row needs as many, and they must "
                "make a square. For signals, give --axes nl."
            )
    images = arranged(np.stack(rows)[..., 0], "nhw", str(table.path))
    is_bytes = np.array_equal(images, images.round().clip(0, 255))
    return list(images.astype(np.uint8) if is_bytes else images)


def _joined(
    table: Table,
    columns: list[int],
    keys: Sequence[tuple[str, ...]],
    order: Sequence[int],
    axes: str,
) -> Steps:
    """One example from the rows that share a key, in the order of a column if there is one."""
    members = collections.defaultdict(list)
    for row, key in enumerate(keys):
        members[key].append(row)
    places = np.arange(len(table.rows))
    if order and table.is_numeric(order[0]):
        places = table.numbers(order)[:, 0]
    elif order and axes == "ncl":
        places = np.unique(table.column(order[0]), return_inverse=True)[1]
    values = _numbers(table, columns)
    examples = []
    for key, rows in members.items():
        if len(np.unique(places[rows])) < len(rows) and (np.diff(places[rows]) < 0).any():
            raise InputError(
                f"{table.path}: the rows of {', '.join(key)} repeat their {table.name(order[0])}, "
                "so they are several examples. Name more columns in --example-column."
            )
        block = values[np.take(rows, places[rows].argsort(kind="stable"))]
        examples.append(without_padding(block if axes == "nlc" else block.T))
    return Steps(examples, list(members.values()), axes, [*columns, *order])
