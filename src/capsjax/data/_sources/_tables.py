"""A CSV or TSV file of labels, with the images' paths or their pixels."""

import collections
import dataclasses
import math
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from capsjax._errors import InputError
from capsjax._text import listed
from capsjax.data._axes import are_flat_pictures
from capsjax.data._found import Examples, Found, Label, Options
from capsjax.data._images import ImageFiles, is_example_name, normal_text
from capsjax.data._sources._columns import Columns, flag, pixel_columns, read_columns, split_of
from capsjax.data._sources._outlines import refuse_run_lengths
from capsjax.data._sources._rows import SAMPLE, Locator, Row, read_rows
from capsjax.data._sources._signals import signal_columns, signals_of

_WHOLE = re.compile(r"([+-]?\d+)\.0+")
_EXPONENT = re.compile(r"-?\d\.\d{6,}e\+0\d")  # As NumPy saves a whole number.
_WHOLE_WITH_COMMA = re.compile(r"([+-]?\d+),0+")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])|NaN|nan|N/A|n/a|NULL")
_MISSING = ("NA", "<NA>", "null", "\\N")
_LIST = re.compile(r"""[\[({]\s*((['"].*['"]|[\d\s,.]*)\s*,?)\s*[\])}]""")
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([\d.]+)""")
# What other scripts turn into when they are read as Western European text.
_GARBLED = re.compile(
    "[\u0192\u201a\u2020\u2021\u02c6\u2030\u2039\u02dc\u203a\xa2\xa4\xa6\xa8\xac\xaf\xb6\xb8\ufffd]|[^\0-\x7f]{4}"
)


class _Entry(NamedTuple):
    line: int
    split: str | None
    label: Label
    group: str | None


def read_table(table: Path, options: Options) -> Found:
    """List the images of each split. Files are in path order, whatever the order of the rows."""
    rows, encoding = read_rows(table)
    if not options.known_classes and options.label_column is None:
        refuse_run_lengths(table, [cells for _, cells in rows[:SAMPLE]])
    locator = Locator(table)
    columns = read_columns(table, rows, locator, options, _value_columns(table, rows, options))
    if not columns.body:
        raise InputError(f"{table} has a header but no rows.")
    notes = columns.notes()
    images = list[Path | int]()
    is_by_name = any(is_example_name(cell) for cell in columns.values(columns.images[0]))
    for k, (line, cells) in enumerate(columns.body):
        cell, where = cells[columns.images[0]], f"{table}, line {line}"
        if is_by_name and not is_example_name(cell) and not locator.candidates(cell):
            raise InputError(f"{where}: {cell!r} is not the path of an image.")
        images.append(
            k
            if columns.holds != "paths"
            else locator.locate(cell, _split(columns, cells, where), where)
        )
    entries = _merged(table, images, _entries(columns, "1252" in encoding, options), notes)
    _refuse_missing(table, entries.values(), options.known_classes)

    by_split = collections.defaultdict(list)
    for key in sorted(
        entries, key=lambda x: x if isinstance(x, int) else [*map(normal_text, x.parts)]
    ):
        by_split[entries[key].split or "train"].append(key)
    are_signals = columns.holds == "signals"
    pixels = (
        signals_of(columns)
        if are_signals
        else _pixels(columns)
        if columns.holds == "pixels"
        else None
    )
    origin = f"the table {table}" + (
        "" if columns.split is None else f", by its column {columns.name(columns.split)}"
    )
    splits = {
        split: Examples(
            ImageFiles(keys) if pixels is None else pixels[keys],  # type: ignore[arg-type,index]
            [entries[key].label for key in keys],
            origin,
            None if columns.group is None else [str(entries[key].group) for key in keys],
        )
        for split, keys in by_split.items()
    }
    used = {name for entry in entries.values() for name in entry.label}
    if columns.are_flags and (
        empty := [x for x in map(columns.name, columns.labels) if _tidy(x) not in used]
    ):
        notes.append(f"Left out the classes that no example has: {listed(empty)}.")
    names = [*map(columns.name, columns.labels)] if options.task == "regression" else None
    return Found(splits, names, notes=notes, axes="nl" if are_signals else None)


def _value_columns(table: Path, rows: list[Row], options: Options) -> Columns | None:
    """The columns that hold the examples themselves, if there are any."""
    if options.path_column is not None:
        return None
    are_signals = options.axes == "nl" or (options.like is not None and options.like.is_array)
    pixels = None if are_signals else pixel_columns(table, rows)
    if pixels is None:
        return signal_columns(table, rows, options)
    if options.like or len(pixels.images) == 1 or any(pixels.headings):
        return pixels
    sample = _pixels(dataclasses.replace(pixels, body=pixels.body[:SAMPLE]))
    return (
        pixels
        if are_flat_pictures(sample.reshape(len(sample), -1))
        else signal_columns(table, rows, options)
    )


def _refuse_missing(table: Path, entries: Collection[_Entry], known: Sequence[str]) -> None:
    """Among codes such as EU and AS, NA is a code too. Elsewhere it stands for no label."""
    used = {name for entry in entries for name in entry.label}
    are_codes = all(re.fullmatch("[A-Z]{2}", name) for name in used)
    missing = set() if are_codes else used.intersection(_MISSING).difference(known)
    if lines := [entry.line for entry in entries if missing.intersection(entry.label)]:
        raise InputError(
            f"{table}, line {listed(lines)}: {min(missing)} stands for a missing label. Label or "
            "delete those rows; if it is a class, give it another name."
        )


def _merged(
    table: Path, images: Sequence[Path | int], rows: Iterator[_Entry], notes: list[str]
) -> dict[Path | int, _Entry]:
    """One entry for each image, with the labels of all of its rows."""
    entries: dict[Path | int, _Entry] = {}
    repeats = []
    for image, row in zip(images, rows, strict=True):
        first = entries.setdefault(image, row)
        if (first.split, first.group) != (row.split, row.group):
            place = f"{first.split} split" if first.split != row.split else f"group {first.group}"
            raise InputError(f"{table}, line {row.line}: {image} is already in the {place}.")
        if not set(row.label) <= set(first.label):
            repeats.append(f"line {row.line} (as on line {first.line})")
            entries[image] = first._replace(label=tuple(dict.fromkeys(first.label + row.label)))
    if repeats:
        notes.append(
            f"{table.name} lists an image again with another label on {listed(repeats)}. It gets "
            "both, which makes the data multi-label."
        )
    return entries


def _split(columns: Columns, cells: list[str], where: str) -> str | None:
    if columns.split is None:
        return None
    if (split := split_of(columns, cells[columns.split])) is None:
        raise InputError(
            f"{where}: the split is {cells[columns.split]!r}, not train, val or test. If the "
            "column "
            f"{columns.name(columns.split)} holds no splits, give --split-column none."
        )
    return split


def _entries(columns: Columns, is_western: bool, options: Options) -> Iterator[_Entry]:
    are_numbers = options.task == "regression"
    if options.task is None and options.like is None:
        _refuse_fractions(columns)
    has_decimal_commas = not (columns.are_flags or are_numbers) and _has_decimal_commas(columns)
    for line, cells in columns.body:
        where, own = f"{columns.table}, line {line}", [cells[k] for k in columns.labels]
        if columns.are_flags:
            names = [_tidy(columns.name(k)) for k in columns.labels if flag(cells[k])]
        elif are_numbers:
            names = [_number(cell, where) for cell in own]
        elif not any(own):
            raise InputError(f"{where} has no label.")
        else:
            names = [name for cell in own for name in _names(cell, has_decimal_commas, where)]
        text = " ".join(names if columns.are_flags else own)
        if is_western and _GARBLED.search(text):
            raise InputError(
                f"{where}: the label {text!r} is garbled, because the file's encoding is not "
                'Unicode or Western European. Save it as UTF-8 ("CSV UTF-8" in Excel).'
            )
        group = None if columns.group is None else _tidy(cells[columns.group])
        if group == "":
            raise InputError(f"{where} has no group. Give it one of its own if it is unknown.")
        label = tuple(names if are_numbers else dict.fromkeys(names))
        yield _Entry(line, _split(columns, cells, where), label, group)


def _number(cell: str, where: str) -> str:
    text = cell.replace(",", ".").replace("\u2212", "-")
    if not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", text):
        raise InputError(f"{where}: {cell!r} is not a number.")
    return repr(float(text))


def _refuse_fractions(columns: Columns) -> None:
    """With a decimal comma, 0,41 would be the labels 0 and 41."""
    cells = columns.values(columns.labels[0])
    pairs = [cell.split(",") for cell in cells if re.fullmatch(r"-?\d+,\d+", cell)]
    wholes, fractions = ({pair[k] for pair in pairs} for k in (0, 1))
    if len(pairs) > 0.8 * len(cells) and len(fractions) > 3 * len(wholes):
        raise InputError(
            f"{columns.table}: labels such as {','.join(pairs[0])} seem to be numbers. To predict "
            "them, give --task regression; if each is two classes, --task classification."
        )


def _has_decimal_commas(columns: Columns) -> bool:
    """Whether `3,0` is the number 3, and not the labels 3 and 0."""
    cells = [(line, row[k]) for line, row in columns.body for k in columns.labels if row[k]]
    wholes = [(line, cell) for line, cell in cells if _WHOLE_WITH_COMMA.fullmatch(cell)]
    if not wholes or sum("," in cell for _, cell in cells) > len(wholes):
        return False
    if len(wholes) < len(cells):
        line, cell = wholes[0]
        raise InputError(
            f"{columns.table}, line {line}: {cell!r} may be one number or two labels. Write "
            f"{cell.partition(',')[0]} or {cell.replace(',', ';')}."
        )
    return True


def _tidy(name: str) -> str:
    if _EXPONENT.fullmatch(name) and float(name).is_integer():
        return str(int(float(name)))
    name = normal_text(" ".join(name.split()))
    whole = _WHOLE.fullmatch(name)
    return whole[1] if whole else name


def _names(cell: str, has_decimal_commas: bool, where: str) -> list[str]:
    if "\n" in cell or _SPREADSHEET_ERROR.fullmatch(cell) or (cell and not cell.strip(";|, ")):
        raise InputError(f"{where}: {cell!r} is not a label.")
    if _LIST.fullmatch(cell):
        parts = ["".join(groups) for groups in _ITEM.findall(cell)]
    elif has_decimal_commas:
        parts = [cell.partition(",")[0]]
    else:
        parts = cell.split() if re.fullmatch(r"[\d ]+", cell) else re.split("[;|,]", cell)
    return [_tidy(part) for part in parts if part.strip()]


def _pixels(columns: Columns) -> np.ndarray:
    images: list[np.ndarray] = []
    for line, cells in columns.body:
        texts = " ".join(cells[k] for k in columns.images).split()
        where = f"{columns.table}, line {line}"
        side = math.isqrt(len(texts))
        if side**2 != len(texts) or (images and len(texts) != images[0].size):
            raise InputError(
                f"{where} has {len(texts)} pixels. Every row needs as many, and they must make a "
                "square. Save other images as files, or as an .npz file."
            )
        try:
            images.append(np.array(texts, np.float32).reshape(side, side, 1))
        except ValueError as error:
            raise InputError(f"{where}: a pixel is not a number ({error}).") from None
    stack = np.stack(images)
    return stack.astype(np.uint8) if np.array_equal(stack, stack.round().clip(0, 255)) else stack
