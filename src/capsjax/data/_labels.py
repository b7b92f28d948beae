"""Labels of any kind as class names, and class names as ids."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from capsjax._errors import InputError
from capsjax._text import normal_text
from capsjax.data._cells import Table, is_number
from capsjax.data._label_cells import labels_in
from capsjax.data._listing import Label, Listing
from capsjax.data._loader import Loader
from capsjax.data._targets import Encoded, FittedTargets, Targets

if TYPE_CHECKING:
    from capsjax.data._options import Options

_NARROW = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # Full-width letters and digits.
_MOST_GRADES = 12
_INTEGER = re.compile(r"[+-]?[0-9]{1,100}")


def class_name(value: object, where: str) -> str:
    """A string or a whole number as a class name."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str | int) or not (name := normal_text(str(value)).strip()):
        hint = " To predict numbers, give --task regression." if isinstance(value, float) else ""
        raise InputError(f"{where}: a label must be a name or a whole number, not {value!r}.{hint}")
    return name


def _as_lists(labels: Any) -> list[list[Any]]:
    if isinstance(labels, np.ndarray) and labels.dtype != object:
        return labels.reshape(len(labels), -1).tolist()
    return [np.atleast_1d(row).tolist() for row in labels]


def _renamed(rows: list[list[Any]], names: Sequence[str]) -> list[Label | None]:
    """Numbers index the names, from 0 or from 1. Anything else must be one of them."""
    values = {value for row in rows for value in row}
    texts = {value: class_name(value, "The labels") for value in values}
    by_name = {name: name for name in names}
    by_number = [{str(first + k): name for k, name in enumerate(names)} for first in (0, 1)]
    are_ids = all(isinstance(value, int | float) for value in values)
    for known in [*by_number, by_name] if are_ids else [by_name, *by_number]:
        if known.keys() >= set(texts.values()):
            return [tuple(known[texts[value]] for value in row) for row in rows]
    raise InputError(
        f"The labels {sorted(texts.values())[:12]} do not fit {len(names)} class names."
    )


def _match_names(names: Iterable[str], known: Sequence[str]) -> dict[str, str]:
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
        key = plain.casefold().removesuffix(".") if len(name) > 1 else plain
        if (twin := seen.setdefault(key, name)) != name:
            raise InputError(
                f"The classes {twin!r} and {name!r} differ only in case or width, or by a full "
                "stop. Merge or rename them."
            )
    return tuple(sorted(names, key=int) if all(map(_INTEGER.fullmatch, names)) else names)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Labels(Targets):
    """Class ids `[n]`, or 0/1 `[n, classes]` if an image can have several labels."""

    task: Literal["classification"] = "classification"
    multi_label: bool = False
    per_image: int | None = 1  # The labels of every training image, unless that varies.
    # Whether training's figures are told each example's number of labels.
    tells_count: bool = False

    @classmethod
    def from_cells(
        cls, table: Table, columns: Sequence[int], known: Sequence[str]
    ) -> list[Label | None]:
        return labels_in(table, columns, known)

    @classmethod
    def from_arrays(
        cls, arrays: Sequence[np.ndarray], names: Sequence[str] | None
    ) -> tuple[list[Label | None], Sequence[str] | None]:
        """They hold names, numbers, lists of either, or rows of 0 and 1."""
        rows = [row for array in arrays for row in _as_lists(array)]
        widths = set(map(len, rows))
        order = None
        if len(widths) == 1 and max(widths) > 1 and np.isin(rows, (0, 1)).all():
            order = [*map(str, range(max(widths)))]
            rows = [np.flatnonzero(row).tolist() for row in rows]
        if names is None:
            return [tuple(class_name(x, "The labels") for x in row) for row in rows], order
        names = [class_name(name, "class_names") for name in names]
        if len(set(names)) != len(names):
            raise InputError(f"class_names holds a name twice: {names}.")
        return _renamed(rows, names), names

    @classmethod
    def learn(
        cls, listing: Listing, loaders: Mapping[str, Loader], options: "Options"
    ) -> FittedTargets:
        train = {row.label for row in listing.rows if row.split == "train"}
        used = {name for label in train for name in label}
        named = [name for row in listing.rows for name in row.label]
        if options.task is None:
            _refuse_measurements(named)
        names = tuple(listing.class_names or sort_names(used))
        if empty := sorted({*named, *names} - used):
            raise InputError(f"The classes {empty[:12]} have no training examples.")
        if len(names) < 2:
            raise InputError(
                f"Training needs at least two classes, but the data has {list(names)}."
            )
        counts = {len(set(label)) for label in train}
        per_image = counts.pop() if len(counts) == 1 else None
        targets = cls(names=names, multi_label=_has_several(listing), per_image=per_image)
        return FittedTargets(targets, targets.encode(listing, loaders, options))

    def encode(
        self, listing: Listing, loaders: Mapping[str, Loader], options: "Options"
    ) -> Mapping[str, Encoded]:
        used = {name for row in listing.rows for name in row.label}
        ids = {name: k for k, name in enumerate(self.names)}
        ids = {name: ids[known] for name, known in _match_names(used, self.names).items()}
        is_multi_label = self.multi_label or _has_several(listing)
        encoded = {}
        for split, rows in listing.by_split().items():
            if is_multi_label:
                labels = np.zeros((len(rows), len(self.names)), np.uint8)
                for flags, row in zip(labels, rows, strict=True):
                    flags[[ids[name] for name in row.label]] = 1
            else:
                labels = np.array([ids[row.label[0]] for row in rows], np.int32)
            encoded[split] = Encoded(labels)
        return encoded

    def strata(self, tallies: np.ndarray) -> np.ndarray:
        return tallies.argmax(-1) if self.multi_label else tallies

    def counts(self, tallies: np.ndarray) -> np.ndarray:
        if self.multi_label:
            return tallies.sum(0, dtype=int)
        return np.bincount(tallies, minlength=len(self.names))

    def cells(self, tallies: np.ndarray) -> list[str]:
        return [f"{count:,}" for count in self.counts(tallies).tolist()]

    def summary(self) -> str:
        return "several labels per example" if self.multi_label else "one label per example"


def _refuse_measurements(names: Sequence[str]) -> None:
    """A few grades, such as 0.5 and 1.5, are classes. So are ids, if most have several examples."""
    distinct = set(names)
    most = min(_MOST_GRADES, len(names) / 3)
    if all(map(_INTEGER.fullmatch, distinct)):
        most = max(_MOST_GRADES, len(names) / 2)
    if len(distinct) > most and all(map(is_number, distinct)):
        raise InputError(
            f"The labels are {len(distinct):,} different numbers, such as "
            f"{max(sorted(distinct), key=len)}. "
            "To predict them, give --task regression; if each is a class, --task classification."
        )


def _has_several(listing: Listing) -> bool:
    return any(len(row.label) != 1 for row in listing.rows)
