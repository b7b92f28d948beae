"""Labels of any kind as class names, and class names as ids."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

import numpy as np

from capsjax._errors import InputError
from capsjax.data._found import Found, Label, Options
from capsjax.data._images import normal_text
from capsjax.data._preprocessing import Preprocessing
from capsjax.data._targets import Encoded, Targets

_NARROW = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # Full-width letters and digits.
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_MOST_GRADES = 12
_INTEGER = re.compile(r"[+-]?[0-9]{1,100}")


def class_name(value: Any, where: str) -> str:
    """A string or a whole number as a class name."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str | int) or not (name := normal_text(str(value)).strip()):
        hint = " To predict numbers, give --task regression." if isinstance(value, float) else ""
        raise InputError(f"{where}: a label must be a name or a whole number, not {value!r}.{hint}")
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
    raise InputError(
        f"{where}: the labels {sorted(used)[:12]} do not fit {len(names)} class names."
    )


def match_names(names: Iterable[str], known: Sequence[str]) -> dict[str, str]:
    """Each name's spelling among a run's classes, where `7` and `007` are one number."""
    numbers = collections.defaultdict(list)
    for name in filter(_INTEGER.fullmatch, known):
        numbers[int(name)].append(name)
    found = {}
    exact = set(known)
    for name in names:
        twins = numbers[int(name)] if name not in exact and _INTEGER.fullmatch(name) else ()
        found[name] = twins[0] if len(twins) == 1 else name
    if unknown := sorted(set(found.values()) - exact):
        raise InputError(
            f"The data has the classes {unknown[:12]}, which the run does not know. "
            f"Its classes are {list(known)[:12]}."
        )
    return found


def sort_names(names: Iterable[str]) -> tuple[str, ...]:
    """Class names in order, numerically if all are numbers. Refuses near-twins."""
    names = sorted(set(names))
    seen: dict[str, str] = {}
    for name in names:
        plain = name.translate(_NARROW)
        if (twin := seen.setdefault(plain.casefold() if len(name) > 1 else plain, name)) != name:
            raise InputError(
                f"The classes {twin!r} and {name!r} differ only in case or width. Merge or rename "
                "them."
            )
    return tuple(sorted(names, key=int) if all(map(_INTEGER.fullmatch, names)) else names)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Labels(Targets):
    """Class ids `[n]`, or 0/1 `[n, classes]` if an image can have several labels."""

    task: Literal["classification"] = "classification"
    multi_label: bool = False
    per_image: int | None = 1  # The labels of every training image, unless that varies.

    @classmethod
    def learn(
        cls, found: Found, preprocessing: Preprocessing, options: Options
    ) -> tuple[Self, Encoded]:
        used = {name for label in found.splits["train"].labels for name in label}
        if options.task is None and not options.known_classes:
            _refuse_measurements(
                [name for x in found.splits.values() for y in x.labels for name in y]
            )
        names = tuple(found.class_names or sort_names(used))
        named = {name for x in found.splits.values() for label in x.labels for name in label}
        if empty := sorted(named.union(names) - used):
            raise InputError(f"The classes {empty[:12]} have no training examples.")
        if len(names) < 2:
            raise InputError(
                f"Training needs at least two classes, but the data has {list(names)}."
            )
        counts = {len(set(label)) for label in found.splits["train"].labels}
        per_image = counts.pop() if len(counts) == 1 else None
        learnt = cls(names=names, multi_label=_has_several(found), per_image=per_image)
        return learnt, learnt.encode(found, preprocessing, options)

    def encode(self, found: Found, preprocessing: Preprocessing, options: Options) -> Encoded:
        if found.has_masks:
            raise InputError("This run classifies images, so it takes no masks.")
        used = {name for x in found.splits.values() for label in x.labels for name in label}
        ids = {name: k for k, name in enumerate(self.names)}
        ids = {name: ids[known] for name, known in match_names(used, self.names).items()}
        if not self.multi_label and not _has_several(found):
            return Encoded(
                {
                    split: np.array([ids[name] for (name,) in x.labels], np.int32)
                    for split, x in found.splits.items()
                }
            )
        tables = {}
        for split, x in found.splits.items():
            tables[split] = np.zeros((len(x.labels), len(self.names)), np.uint8)
            for row, label in zip(tables[split], x.labels, strict=True):
                row[[ids[name] for name in label]] = 1
        return Encoded(tables)

    def strata(self, tallies: np.ndarray, options: Options) -> np.ndarray:
        return tallies.argmax(-1) if self.multi_label else tallies

    def counts(self, tallies: np.ndarray) -> np.ndarray:
        if self.multi_label:
            return tallies.sum(0, dtype=int)
        return np.bincount(tallies, minlength=len(self.names))

    def cells(self, tallies: np.ndarray) -> list[str]:
        return [f"{count:,}" for count in self.counts(tallies).tolist()]

    def summary(self) -> str:
        return "several labels per image" if self.multi_label else "one label per image"


def _refuse_measurements(names: Sequence[str]) -> None:
    """A few grades, such as 0.5 and 1.5, are classes."""
    distinct = set(names)
    are_fractions = all(map(_NUMBER.fullmatch, distinct)) and not all(
        map(_INTEGER.fullmatch, distinct)
    )
    if are_fractions and len(distinct) > min(_MOST_GRADES, len(names) / 3):
        raise InputError(
            f"The labels are {len(distinct):,} different numbers, such as "
            f"{max(sorted(distinct), key=len)}. "
            "To predict them, give --task regression; if each is a class, --task classification."
        )


def _has_several(found: Found) -> bool:
    return any(len(label) != 1 for x in found.splits.values() for label in x.labels)
