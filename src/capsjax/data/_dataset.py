"""A data set as `load` returns it, and what it says of itself."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from rich.cells import cell_len

from capsjax._text import printable
from capsjax.data._found import SPLITS, Options
from capsjax.data._preprocessing import Preprocessing
from capsjax.data._source import Source
from capsjax.data._targets import Targets
from capsjax.data._wholes import Wholes


class Entry(NamedTuple):
    """One example, as a run's manifest lists it."""

    part: str  # The split that the source itself has it in.
    row: int  # Its place there.
    file: str | None
    target: tuple[str, ...]  # Its labels, or its mask's files.
    group: str | None
    identity: str  # A digest of the image, or of its file if the pixels depend on the decoder.
    decoded: str | None = None  # In that case, one of the pixels: a copy may be saved differently.

    @property
    def digests(self) -> set[str]:
        """A copy of this example has one of these too."""
        return {self.identity, self.decoded or self.identity}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Split:
    """Labelled images that are read on demand. `len` counts them.

    Attributes:
        labels: Class ids `[n]`; 0/1 `[n, classes]` if an image can have several labels; or, with
            masks, class ids `[n, height, width]`, where the number of classes marks an ignored
            pixel. Of images that keep their own resolution, these and `images` are one crop each.
            For regression, numbers `[n, targets]`.
        sources: Each example's file or, for arrays, its index in the split that it came from.
        origin: Where the split came from, in words.
    """

    labels: np.ndarray
    _read: Callable[[np.ndarray], np.ndarray]
    # For overlaid images: each class's own image, `[n, parts, ...]`, in order of class id.
    _read_parts: Callable[[np.ndarray], np.ndarray] | None = None
    sources: Sequence[Path | int] = ()
    origin: str = "generated"
    _entries: Sequence[Entry] = ()
    _wholes: Wholes | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "sources", self.sources or range(len(self.labels)))

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Split({len(self):,} examples, {self.origin})"

    def images(self, indices: ArrayLike) -> np.ndarray:
        """The examples at some indices, as float32 `[n, *grid, channels]`.

        Pictures are from 0 to 1. Anything else has its own values, and NaN where it is padded.
        """
        return self._read(np.asarray(indices))


class Batch(NamedTuple):
    """Examples. `parts` holds each label's own image, if the images are overlays."""

    images: Any
    labels: Any
    parts: Any = None


def batch_of(split: Split, indices: np.ndarray) -> Batch:
    """Some of a split's examples."""
    parts = split._read_parts and split._read_parts(indices)
    return Batch(split.images(indices), split.labels[indices], parts)


def drawn_batch(split: Split, indices: np.ndarray, seeds: Iterable[Sequence[int]]) -> Batch:
    """The same for training, with a random crop of each image that keeps its own resolution."""
    wholes = split._wholes
    if wholes is None or not wholes.crops.images.preprocessing.tiles:
        return batch_of(split, indices)
    randoms = map(np.random.RandomState, seeds)
    crops = map(wholes.crops.drawn, wholes.rows[indices].tolist(), randoms)
    return Batch(*map(np.stack, zip(*crops, strict=True)))


def wholes_of(split: Split) -> Wholes:
    """The images and masks of a split that has masks, at their own resolution."""
    assert split._wholes is not None
    return split._wholes


def tallies_of(split: Split) -> np.ndarray:
    """What each example holds of each class: its labels, or its counts of pixels."""
    return split.labels if split._wholes is None else split._wholes.counts


def entries_of(split: Split) -> Sequence[Entry]:
    """What the manifest says of each example; nothing for generated ones."""
    return split._entries


def subset(split: Split, rows: np.ndarray, origin: str) -> Split:
    """Some rows of a split, as a split."""
    sources, entries = [split.sources[k] for k in rows], [split._entries[k] for k in rows]
    wholes = split._wholes and split._wholes.subset(rows)
    return Split(
        split.labels[rows], lambda k: split.images(rows[k]), None, sources, origin, entries, wholes
    )


def converted(split: Split, convert: Callable[[np.ndarray], np.ndarray]) -> Split:
    """The same examples, with their images and their parts converted."""
    parts = split._read_parts
    return Split(
        split.labels, lambda k: convert(split.images(k)), parts and (lambda k: convert(parts(k)))
    )


def with_reader(split: Split, read: Callable[[np.ndarray], np.ndarray]) -> Split:
    """The same examples, with something else in place of their images."""
    return dataclasses.replace(split, _read=read)


@dataclasses.dataclass(frozen=True, eq=False)
class About:
    """Where a data set came from, and how it was read."""

    targets: Targets
    fingerprint: str
    options: Options
    source: Source = dataclasses.field(default_factory=lambda: Source(None))
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)  # Of the source's splits.
    divide: Callable[..., "Dataset"] | None = None  # Splits it anew, with no decoding.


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
    _about: About

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}={len(getattr(self, name)):,}" for name in SPLITS)
        return f"Dataset({len(self.class_names):,} classes, {self._shape}, {sizes})"

    @property
    def multi_label(self) -> bool:
        """Whether an image can have several labels."""
        return getattr(self._about.targets, "multi_label", False)

    @property
    def _shape(self) -> str:
        return "x".join(map(str, (*self.preprocessing.size, self.preprocessing.channels)))

    def _examples(self) -> str:
        stored = self.preprocessing
        sides = ("length", "height, width", "depth, height, width")[len(stored.size) - 1]
        noun = "Crops" if stored.tiles else "Examples" if stored.is_array else "Images"
        text = f"{noun} are {self._shape} ({sides}, channels)"
        if stored.sample_rate:
            text += f" at {stored.sample_rate:,} Hz"
        if stored.scale_each:
            return f"{text}, each scaled by its own statistics"
        if stored.pixel_range:
            return f"{text}, pixel range {stored.pixel_range[0]:g} to {stored.pixel_range[1]:g}"
        return text

    def describe(self, max_classes: int | None = None) -> str:
        """What was understood, as text: the classes and their counts, the splits and the notes."""
        splits = [getattr(self, name) for name in SPLITS]
        count = len(self.class_names)
        targets = self._about.targets
        counts = [targets.cells(tallies_of(x))[:max_classes] for x in splits]
        rows = [
            (targets.noun, *SPLITS),
            *zip(map(printable, self.class_names), *counts, strict=False),
        ]
        if len(rows) <= count:
            rows.append((f"and {count + 1 - len(rows):,} more", "", "", ""))
        rows.append(
            (
                "examples" if self.preprocessing.is_array else "images",
                *(f"{len(x):,}" for x in splits),
            )
        )
        width = max(cell_len(row[0]) for row in rows)
        room = max(12, *(len(cell) + 3 for row in rows for cell in row[1:]))
        table = (
            f"  {name}{' ' * (width - cell_len(name))}" + "".join(f"{x:>{room}}" for x in cells)
            for name, *cells in rows
        )
        origins = (f"{name.title()}: {x.origin}." for name, x in zip(SPLITS, splits, strict=True))
        plural = {"class": "classes"}.get(targets.noun, f"{targets.noun}(s)")
        head = f"{count:,} {plural}, {targets.summary()}. {self._examples()}."
        return "\n".join([head, *table, *map(printable, (*origins, *self.notes))])


def about(dataset: Dataset) -> About:
    """Where a data set came from."""
    return dataset._about


def with_about(dataset: Dataset, **changes: Any) -> Dataset:
    """The same data set, with some of that changed."""
    return dataclasses.replace(dataset, _about=dataclasses.replace(dataset._about, **changes))
