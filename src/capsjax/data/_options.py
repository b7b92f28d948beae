"""How a source is to be read and split."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from capsjax._errors import InputError, check_count, per_axis
from capsjax.data._axes import checked_axes
from capsjax.data._decoder import FileDecoder
from capsjax.data._labels import Labels
from capsjax.data._listing import Layout
from capsjax.data._mask_values import as_mask_value
from capsjax.data._masks import Masks
from capsjax.data._preprocessing import MAX_LENGTH, Preprocessing
from capsjax.data._readers import Reader, ReadOptions
from capsjax.data._targets import Targets
from capsjax.data._values import Values

KINDS: dict[str, type[Targets]] = {
    "classification": Labels,
    "regression": Values,
    "segmentation": Masks,
}
_EXCLUSIVE = (
    ("crop_size", "image_size"),
    ("group_pattern", "group_column"),
    ("label_pattern", "label_column"),
    ("path_column", "example_column"),
)


@dataclasses.dataclass(frozen=True)
class RunTerms:
    """A stored run's preprocessing, targets and layout, which new data is read with.

    Attributes:
        stand_ins: For any reader that the run's files were not read with, the one that they were.
        read_signals: Likewise, what gives the signals of a table.
    """

    preprocessing: Preprocessing
    targets: Targets
    layout: Layout
    stand_ins: Mapping[Reader, Reader] = dataclasses.field(default_factory=dict)
    read_signals: Callable[[Path], list[np.ndarray]] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The options that read and split a source. `load` describes most of them."""

    task: str | None = None
    axes: str | None = None
    scale_each: bool | None = None
    image_size: tuple[int, ...] | None = None
    pixel_range: tuple[float, ...] | None = None
    path_column: tuple[str, ...] | None = None
    example_column: tuple[str, ...] | None = None
    label_column: tuple[str, ...] | None = None
    label_pattern: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    group_pattern: str | None = None
    ignore_label: int | str | None = None
    background: int | str | None = None
    unmasked: str | None = None
    crop_size: int | None = None
    validation_share: float | None = None
    test_share: float | None = None
    holdout: str | None = None
    fold: tuple[int, ...] | None = None  # Its number from 0, and how many there are.
    pads: bool = False  # Whether images are padded to squares.
    run: RunTerms | None = None
    progress: bool = True

    @property
    def names_columns(self) -> bool:
        """Whether an option that only a table has was given."""
        named = (self.path_column, self.example_column, self.split_column, self.group_column)
        return any(x not in (None, "none") for x in named)

    @property
    def kind(self) -> type[Targets]:
        """What parses the targets. Data that turns out to have masks needs no `task`."""
        return type(self.run.targets) if self.run else KINDS[self.task or "classification"]

    @functools.cached_property
    def decoder(self) -> FileDecoder:
        """What reads the files."""
        axes = self.axes or (self.run.preprocessing.axes if self.run else None)
        wanted = ReadOptions(axes, variable=self.label_column[0] if self.label_column else None)
        return FileDecoder(wanted, self.run.stand_ins if self.run else {})


def make_options(**given: Any) -> Options:
    """Check `load`'s options before anything is read, and give each its one form."""
    given = {name: _checked(name, value) for name, value in given.items() if value is not None}
    for pair in _EXCLUSIVE:
        if given.keys() >= set(pair):
            raise InputError(f"Give {' or '.join(pair)}, not both.")
    if given.get("scale_each") and "pixel_range" in given:
        raise InputError("Give scale_each or pixel_range, not both.")
    shares = [given.get(name, 0.1) for name in ("validation_share", "test_share")]
    if not (all(isinstance(x, Real) for x in shares) and min(shares) >= 0 and 0 < sum(shares) < 1):
        raise InputError(
            "validation_share and test_share must be 0 or more, and their sum above 0 and below 1, "
            f"but they are {shares[0]!r} and {shares[1]!r}."
        )
    return Options(**given)


def _checked(name: str, value: Any) -> Any:
    values = list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
    match name:
        case "image_size":
            size = per_axis(name, values[0] if len(values) == 1 else values, 2)
            return Preprocessing(size=size, channels=1).size
        case "path_column" | "example_column" | "label_column":
            return tuple(map(str, values))
        case "split_column" | "group_column":
            return str(value)
        case "pixel_range":
            are_numbers = all(isinstance(x, Real) and abs(float(x)) < 1e30 for x in values)
            if len(values) != 2 or not are_numbers or not values[0] < values[1]:
                raise InputError(
                    f"{name} must be two numbers, black and then a higher white, but is {value!r}."
                )
            return tuple(map(float, values))
        case "ignore_label" | "background":
            return as_mask_value(name, value)
        case "axes":
            return checked_axes(value)
        case "crop_size":
            check_count(name, value, 16, MAX_LENGTH)
        case "group_pattern" | "label_pattern":
            _check_pattern(name, value)
        case "unmasked" if value not in ("skip", "background"):
            raise InputError(f"unmasked must be skip or background, but is {value!r}.")
        case "holdout" if value not in ("runs", "random"):
            raise InputError(f"holdout must be runs or random, but is {value!r}.")
        case "scale_each" if not isinstance(value, bool):
            raise InputError(f"scale_each must be true or false, but is {value!r}.")
        case "task" if value not in KINDS:
            raise InputError(f"task must be one of {', '.join(KINDS)}, but is {value!r}.")
    return value


def _check_pattern(name: str, pattern: str) -> None:
    try:
        groups = re.compile(pattern).groups
    except (re.error, TypeError) as error:
        raise InputError(f"{name} is no regular expression: {error}.") from None
    if not groups and (name, pattern) != ("group_pattern", "none"):
        raise InputError(rf"{name} needs brackets around what it finds, as in 'patient(\d+)'.")
