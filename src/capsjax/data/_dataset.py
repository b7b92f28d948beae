"""A data set as `load` returns it, and what it says of itself."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from rich.cells import cell_len

from capsjax._text import printable
from capsjax.data._found import SPLITS, Options
from capsjax.data._preprocessing import Preprocessing


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Split:
    """Labelled images that are read on demand. `len` counts them.

    Attributes:
        labels: Class ids `[n]`; 0/1 `[n, classes]` if an image can have several labels; or, with
            masks, class ids `[n, height, width]`.
        sources: Each example's file or, for arrays, its index in the split that it came from.
        origin: Where the split came from, in words.
    """

    labels: np.ndarray
    _read: Callable[[np.ndarray], np.ndarray]
    # For overlaid images: each class's own image, `[n, parts, ...]`, in order of class id.
    _read_parts: Callable[[np.ndarray], np.ndarray] | None = None
    sources: Sequence[Path | int] = ()
    origin: str = "generated"

    def __post_init__(self) -> None:
        object.__setattr__(self, "sources", self.sources or range(len(self.labels)))

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Split({len(self):,} examples, {self.origin})"

    def images(self, indices: ArrayLike) -> np.ndarray:
        """The images at some indices, as float32 `[n, height, width, channels]` from 0 to 1."""
        return self._read(np.asarray(indices))

    def _subset(self, rows: np.ndarray, origin: str) -> "Split":
        sources = [self.sources[row] for row in rows]
        return Split(self.labels[rows], lambda k: self._read(rows[k]), None, sources, origin)

    def _counts(self, classes: int) -> np.ndarray:
        """Each class's examples or, with masks, its pixels."""
        if self.labels.ndim == 2:
            return self.labels.sum(0, dtype=int)
        parts = self.labels if self.labels.ndim == 3 else [self.labels]
        return sum(
            (np.bincount(x.ravel(), minlength=classes) for x in parts), np.zeros(classes, int)
        )


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Dataset:
    """What `load` returns.

    Attributes:
        class_names: The name of each class id.
        preprocessing: The images' size, channels and pixel range, and what training does to them.
        train: The examples to learn from.
        validation: The examples to choose settings and checkpoints by.
        test: The examples to report on; empty with `test_share=0`.
        notes: All that was left out or is duplicated, and any reading that could surprise.
    """

    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    train: Split
    validation: Split
    test: Split
    notes: tuple[str, ...] = ()
    _fingerprint: str
    _options: Options = dataclasses.field(default_factory=Options)
    _name: str | None = None  # Of a named set.
    _masks: dict[str, Any] | None = None  # How the masks' values map to the classes.
    _reload: Callable[[Options], "Dataset"] | None = None
    _resplit: Callable[[Options], "Dataset"] | None = None  # The same, with no decoding.

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}={len(getattr(self, name)):,}" for name in SPLITS)
        return f"Dataset({len(self.class_names):,} classes, {self._shape}, {sizes})"

    @property
    def multi_label(self) -> bool:
        """Whether an image can have several labels."""
        return self.train.labels.ndim == 2

    @property
    def _shape(self) -> str:
        return "x".join(map(str, (*self.preprocessing.size, self.preprocessing.channels)))

    def describe(self, max_classes: int | None = None) -> str:
        """What was understood, as text: the classes and their counts, the splits and the notes."""
        splits, count = [getattr(self, name) for name in SPLITS], len(self.class_names)
        kind = "several labels per image" if self.multi_label else "one label per image"
        counts = [[f"{n:,}" for n in x._counts(count)[:max_classes].tolist()] for x in splits]
        if self._masks is not None:
            kind = "a mask per image; the first class is the background"
            counts = [
                [f"{n / max(x.labels.size, 1):.1%}" for n in x._counts(count)] for x in splits
            ]
        rows = [("class", *SPLITS), *zip(map(printable, self.class_names), *counts, strict=False)]
        if len(rows) <= count:
            rows.append((f"and {count + 1 - len(rows):,} more", "", "", ""))
        rows.append(("images", *(f"{len(x):,}" for x in splits)))
        width = max(cell_len(row[0]) for row in rows)
        table = (
            f"  {name}{' ' * (width - cell_len(name))}" + "".join(f"{x:>12}" for x in cells)
            for name, *cells in rows
        )
        pixels = self.preprocessing.pixel_range
        scale = f", pixel range {pixels[0]:g} to {pixels[1]:g}" if pixels else ""
        origins = (f"{name.title()}: {x.origin}." for name, x in zip(SPLITS, splits, strict=True))
        head = (
            f"{count:,} classes, {kind}. Images are {self._shape} (height, width, channels){scale}."
        )
        return "\n".join([head, *table, *map(printable, (*origins, *self.notes))])
