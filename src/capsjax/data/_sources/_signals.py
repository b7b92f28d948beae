"""A table with a row for each signal."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from capsjax._errors import InputError
from capsjax.data._found import Options
from capsjax.data._images import is_example_name
from capsjax.data._sources._columns import Columns, named_column
from capsjax.data._sources._rows import Row

_LEAST_STEPS = 8
_GAPS = ("", "nan", "na")
_NO_STEP = re.compile(r"(\w+[ _-])?(id|index)|unnamed.*|split|set", re.IGNORECASE)
_LABEL = re.compile(r"y|(label|class|target)s?", re.IGNORECASE)


def _number(cell: str) -> float | None:
    try:
        return np.nan if cell.lower() in _GAPS else float(cell.replace(",", "."))
    except ValueError:
        return None


def signal_columns(
    table: Path, rows: list[Row], options: Options, steps: int | None = None
) -> Columns | None:
    """The steps and the labels, if the rows are mostly numbers. Given `steps`, labels may lack."""
    first, last = rows[0][1], rows[-1][1]
    numeric = [k for k, cell in enumerate(last) if _number(cell) is not None]
    if len(numeric) < _LEAST_STEPS or any(map(is_example_name, last)):
        return None
    values = np.array([_number(first[k]) for k in numeric], float)
    counts_up = bool((np.diff(values) == 1).sum() >= len(values) - 3)
    if counts_up or any(_number(first[k]) is None for k in numeric):
        found = Columns(table, first, rows[1:], [], holds="signals")
    else:
        found = Columns(table, [""] * len(first), rows, [], holds="signals")
    named = (options.split_column, options.group_column, *(options.label_column or ()))
    taken = {named_column(table, found.headings, x) for x in named if x not in (None, "none")}
    found.images = _steps(found, [k for k in numeric if k not in taken])
    if options.label_column is None and len(found.images) != steps:
        found.labels = _labels(found, taken, options.task == "regression", steps is None)
        found.images = [k for k in found.images if k not in found.labels]
    return found


def _steps(found: Columns, numeric: Sequence[int]) -> list[int]:
    """Those that are headed alike but for their numbers, or else all but the ids."""
    kinds = {k: re.sub(r"-?[\d.]+", "0", found.headings[k]) for k in numeric}
    commonest, count = collections.Counter(kinds.values()).most_common(1)[0]
    if count >= _LEAST_STEPS:
        return [k for k in numeric if kinds[k] == commonest]
    return [k for k in numeric if not _NO_STEP.fullmatch(found.headings[k])]


def _labels(found: Columns, taken: set[int], are_numbers: bool, are_needed: bool) -> list[int]:
    headed = [k for k, heading in enumerate(found.headings) if _LABEL.fullmatch(heading)]
    if headed or (any(found.headings) and set(found.others()) - taken):
        return headed[:1]  # Or else the table's other columns decide, as beside images.

    def is_label(column: int) -> bool:
        cells = found.values(column)
        are_names = all(x is None or x.is_integer() for x in map(_number, cells))
        return are_names and 1 < len(set(cells)) <= max(2, len(cells) / 2)

    free = [k for k in range(len(found.headings)) if k not in taken and any(found.values(k))]
    ends = [k for k in (free[0], free[-1]) if k not in found.images]
    ends = ends or [k for k in (free[0], free[-1]) if is_label(k) and not are_numbers]
    if len(ends) != 1 and are_needed:
        raise InputError(
            f"{found.table}: cannot tell whether each row's label is first or last. Give "
            f"--label-column {free[0] + 1} or --label-column {free[-1] + 1}; for numbers to "
            "predict, --task regression too."
        )
    return ends if len(ends) == 1 else []


def signals_of(found: Columns) -> np.ndarray:
    """The steps `[rows, length]`, with NaN after the end of a shorter row."""
    signals = np.empty((len(found.body), len(found.images)), np.float32)
    for signal, (line, cells) in zip(signals, found.body, strict=True):
        numbers = [_number(cells[k]) for k in found.images]
        if None in numbers:
            cell = cells[found.images[numbers.index(None)]]
            raise InputError(f"{found.table}, line {line}: {cell!r} is not a number.")
        signal[:] = numbers
    return signals
