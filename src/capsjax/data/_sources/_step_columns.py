"""In a table of the examples' own numbers, which row is the header and which columns are steps."""

import collections
import itertools
import re
from collections.abc import Sequence

import numpy as np

from capsjax._errors import InputError
from capsjax.data._cells import INDEX_HEADING, TIME_HEADING, Table, is_gap, is_number
from capsjax.data._options import Options
from capsjax.data._sources._columns import LABEL_HEADING, label_columns

LEAST_PIXELS = 64
LEAST_STEPS = 8
_CELLS_SEEN = 200  # Of a row, to tell what it is.
NUMBER = re.compile(r"(?:(?<!\w)-)?\d+(?:[.,]\d+)?")  # In x-5, the hyphen is no minus.
PIXEL_HEADING = re.compile(r"(pixel|pix|px|p)[ _-]?\d+|\d+x\d+|pixels|image", re.IGNORECASE)
# One cell that holds all of an example's numbers.
PACKED = re.compile(rf"\[? *([-+\d.e]+[ ,]+){{{LEAST_STEPS - 1},}}[-+\d.e]+ *\]?")


def _holds_numbers(cell: str) -> bool:
    return is_number(cell) or bool(PACKED.fullmatch(cell))


def holds_steps(cells: Sequence[str]) -> bool:
    """Whether a row has enough numbers to be an example."""
    count = sum(map(is_number, cells[:_CELLS_SEEN]))
    return count >= LEAST_STEPS or any(map(PACKED.fullmatch, cells))


def with_header(table: Table) -> Table:
    """Find the first row of numbers. A header may hold numbers too, such as wavelengths."""
    columns = (np.flatnonzero([*map(_holds_numbers, x[:_CELLS_SEEN])]) for x in table.rows[-3:])
    numeric = max(columns, key=len)
    if not len(numeric):
        raise InputError(
            f"{table.path} has no rows with a file's path, such as cats/1.png, or with numbers."
        )

    def is_row(cells: list[str]) -> bool:
        own = [cells[k] for k in numeric if k < len(cells) and not is_gap(cells[k])]
        is_full = len(own) >= min(2, len(numeric))
        is_numeric = 2 * sum(map(_holds_numbers, own)) > len(own)
        return is_full and is_numeric and not _is_header(cells, table)

    table = table.headed(is_row)
    ends = [max(k for k, cell in enumerate(cells) if cell) for cells in table.rows]
    lasts = [cells[k] for cells, k in zip(table.rows, ends, strict=True)]
    if len(set(ends)) > 1 and not any(is_number(x) or is_gap(x) for x in lasts):
        last = max(ends)
        for cells, k in zip(table.rows, ends, strict=True):  # Each label follows its row's end.
            cells[k], cells[last] = "", cells[k]
    return table


def _is_header(cells: list[str], table: Table) -> bool:
    """Whether a row's numbers count the columns, or are in order beside words of its own."""
    numbers = [float(x.replace(",", ".")) for x in cells if NUMBER.fullmatch(x)]
    steps = np.diff(numbers)
    if len(numbers) < LEAST_STEPS or not ((steps > 0).all() or (steps < 0).all()):
        return False
    words = [x for x in cells if x and not is_number(x)]
    if not words:
        return numbers[0] in (0, 1) and bool((steps == 1).all()) and cells is table.rows[0]
    are_own = all(sum(word in x for x in table.rows) == 1 for word in words[:3])
    return (are_own and len(table.rows) > 2) or any(map(LABEL_HEADING.fullmatch, words))


def is_index(table: Table, column: int) -> bool:
    """Whether a column only tells the rows apart."""
    return bool(INDEX_HEADING.fullmatch(table.headings[column])) or table.counts_rows(column)


def series_in(table: Table, columns: Sequence[int]) -> list[list[int]]:
    """Each channel's columns in order, by headings that differ only in a number; or none."""
    if packed := [[k] for k in columns if PACKED.fullmatch(table.rows[0][k])]:
        return packed
    numbers = {k: [*NUMBER.finditer(table.headings[k])] for k in columns}
    columns = [k for k in columns if numbers[k] and not LABEL_HEADING.fullmatch(table.headings[k])]
    columns.sort(key=lambda k: [float(x[0].replace(",", ".")) for x in numbers[k]])
    pixels = [k for k in columns if PIXEL_HEADING.fullmatch(table.headings[k])]
    if len(pixels) >= LEAST_PIXELS:
        return [pixels]
    tries = []
    for place in (-1, 0):  # In ch1_t5 the step is the last number, and in t5_ch1 the first.
        by_stem = collections.defaultdict(list)
        for k in columns:
            start, end = numbers[k][place].span()
            by_stem[table.headings[k][:start], table.headings[k][end:]].append(k)
        tries.append(sorted(by_stem.values(), key=min))
    series = max(tries, key=lambda found: max(map(len, found), default=0))
    longest = max(map(len, series), default=0)
    series = [x for x in series if len(x) >= min(longest, LEAST_STEPS)]
    return series if longest > 1 and sum(map(len, series)) >= LEAST_STEPS else []


def labels_beside_steps(
    table: Table, columns: Sequence[int], options: Options, are_needed: bool
) -> list[int]:
    """The label columns, if there are any: by their headings, or else the first or the last."""
    if not table.has_names:
        return _label_at_an_end(table, columns, options, are_needed)
    steps = set(itertools.chain(*series_in(table, columns)))
    others = [k for k in columns if k not in steps and not is_index(table, k)]
    others = [k for k in others if not TIME_HEADING.fullmatch(table.headings[k])]
    headed = [k for k in others if LABEL_HEADING.fullmatch(table.headings[k])]
    if not are_needed or not others:
        return headed
    texts = [] if steps or headed else [k for k in others if not table.is_numeric(k)]
    return label_columns(table, texts or others)


def _label_at_an_end(
    table: Table, columns: Sequence[int], options: Options, is_needed: bool
) -> list[int]:
    run = options.run
    if run and run.layout.width == len(table.headings):
        return list(run.layout.label_columns)
    if run and run.layout.width == len(table.headings) + len(run.layout.label_columns):
        return []

    def holds_classes(column: int) -> bool:
        values = set(table.numbers([column])[:, 0].tolist())
        if run:
            return {f"{x:g}" for x in values} <= set(run.targets.names)
        are_few = 1 < len(values) <= max(2, len(table.rows) / 2)
        return are_few and all(x.is_integer() for x in values) and not options.kind.are_numbers

    columns = [k for k in columns if not table.counts_rows(k)]
    first, last = columns[0], columns[-1]
    texts = [
        k for k in columns if not table.is_numeric(k) and not PACKED.fullmatch(table.rows[0][k])
    ]
    classes = [k for k in texts if len(set(table.column(k))) < len(table.rows)]
    ends = (
        classes or texts or [k for k in (first, last) if table.is_numeric(k) and holds_classes(k)]
    )
    are_pixels = options.axes == "nhw" or (run and not run.preprocessing.is_array)
    if len(ends) == 1 or (are_pixels and first in ends):
        return ends[:1]
    if is_needed:
        raise InputError(
            f"{table.path}: cannot tell whether each row's label is first or last. Give "
            f"--label-column {first + 1} or --label-column {last + 1}; for numbers to predict, "
            "--task regression too."
        )
    if ends or (run and run.layout.width and options.kind.are_numbers):
        raise InputError(
            f"{table.path}: cannot tell whether its rows hold a target. Give it a header, or as "
            "many columns as the training table had."
        )
    return []
