"""Labels of any kind as class names, and class names as ids."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from capsjax.data._images import normal_text

# The names of the classes that one example shows.
Label = tuple[str, ...]

_INTEGER = re.compile(r"[+-]?[0-9]+")


def class_name(value: Any, where: str) -> str:
    """A string or a whole number as a class name."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str | int) or not (name := normal_text(str(value)).strip()):
        raise ValueError(f"{where}: a label must be a name or a whole number, not {value!r}.")
    return name


def labels_from_array(labels: Any, where: str) -> tuple[list[Label], int | None]:
    """Read names, numbers, 0/1 rows or lists of names; for 0/1 rows, also count the columns."""
    rows = [np.asarray(row).tolist() for row in labels]
    widths = {len(row) if isinstance(row, list) else 1 for row in rows}
    if len(widths) == 1 and (width := max(widths)) > 1:
        table = np.asarray(rows)
        if table.ndim == 2 and table.dtype.kind in "buif" and np.isin(table, (0, 1)).all():
            return [tuple(map(str, np.flatnonzero(row))) for row in table], width
    lists = (row if isinstance(row, list) else [row] for row in rows)
    return [
        tuple(class_name(value, f"{where}, label {k}") for value in row)
        for k, row in enumerate(lists)
    ], None


def rename(labels: Sequence[Label], names: Sequence[str], where: str) -> list[Label]:
    """Give numbered labels, counted from 0 or from 1, their names."""
    used = {name for label in labels for name in label}
    if used <= set(names):
        return list(labels)
    for first in (0, 1):
        by_number = {str(first + k): name for k, name in enumerate(names)}
        if used <= by_number.keys():
            return [tuple(by_number[name] for name in label) for label in labels]
    raise ValueError(
        f"{where}: the labels {sorted(used)[:12]} do not fit {len(names)} class names."
    )


def sort_names(names: Iterable[str]) -> tuple[str, ...]:
    """Class names in order, numerically if all are numbers. Refuses near-twins."""
    names = sorted(set(names))
    seen: dict[str, str] = {}
    for name in names:
        if (twin := seen.setdefault(name.casefold(), name)) != name and len(name) > 1:
            raise ValueError(
                f"The classes {twin!r} and {name!r} differ only in case. Merge or rename them."
            )
    return tuple(sorted(names, key=int) if all(map(_INTEGER.fullmatch, names)) else names)


def encode(labels: Sequence[Label], names: Sequence[str], multi_label: bool) -> np.ndarray:
    """Class ids `[n]`, or 0/1 `[n, classes]` with several labels per example."""
    ids = {name: k for k, name in enumerate(names)}
    if unknown := sorted({name for label in labels for name in label} - ids.keys()):
        raise ValueError(f"The classes {unknown[:12]} have no training examples.")
    if not multi_label:
        return np.array([ids[name] for (name,) in labels], np.int32)
    table = np.zeros((len(labels), len(names)), np.uint8)
    for row, label in zip(table, labels, strict=True):
        row[[ids[name] for name in label]] = 1
    return table
