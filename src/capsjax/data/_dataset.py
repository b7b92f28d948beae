"""A data set as `load` returns it, and what it says of itself."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from capsjax.data._crops import WholeMasks
from capsjax.data._description import describe
from capsjax.data._listing import SPLITS, Listing
from capsjax.data._options import Options
from capsjax.data._preprocessing import Preprocessing
from capsjax.data._source import Source
from capsjax.data._targets import Targets
from capsjax.data._windows import Windows


class Entry(NamedTuple):
    """One example, as a run's manifest lists it."""

    part: str  # The split that the source itself has it in.
    row: int  # Its place there.
    file: str | None
    target: tuple[str, ...]  # Its labels, or its mask's files.
    group: str | None
    identity: str  # A digest of its values, or of its files if the values depend on a decoder.
    decoded: str | None = None  # In that case, one of the values: a copy may be saved differently.
    channels: tuple[str, ...] = ()  # Its files after the first.

    @property
    def digests(self) -> set[str]:
        """A copy of this example has one of these too."""
        return {self.identity, self.decoded or self.identity}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Split:
    """Labelled examples that are read on demand. `len` counts them.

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
    _masks: WholeMasks | None = None
    _windows: Windows | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "sources", self.sources or range(len(self.labels)))

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Split({len(self):,} examples, {self.origin})"

    def images(self, indices: ArrayLike) -> np.ndarray:
        """The examples at some indices, as float32 `[n, *grid, channels]`.

        Pictures are from 0 to 1. Anything else has its own values, and NaN where it is padded. Of
        an example that is answered from windows, this is the middle one.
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
    """A training batch, with a random crop or random windows of each large example."""
    masks, windows = split._masks, split._windows
    randoms = map(np.random.RandomState, seeds)
    if windows is not None and windows.loader.recipe.windows > 1:
        drawn = map(windows.drawn, indices.tolist(), randoms)
        return Batch(np.stack([*drawn]), split.labels[indices])
    if masks is None or not masks.crops.loader.recipe.tiles:
        return batch_of(split, indices)
    crops = map(masks.crops.drawn, masks.rows[indices].tolist(), randoms)
    return Batch(*map(np.stack, zip(*crops, strict=True)))


def whole_masks_of(split: Split) -> WholeMasks:
    """The examples and masks of a split that has masks, at their own resolution."""
    assert split._masks is not None
    return split._masks


def windows_of(split: Split) -> Windows | None:
    """A split's windows, if some of its examples are larger than the network's input."""
    return split._windows


def tallies_of(split: Split) -> np.ndarray:
    """What each example holds of each class: its labels, or its counts of pixels."""
    return split.labels if split._masks is None else split._masks.counts


def entries_of(split: Split) -> Sequence[Entry]:
    """What the manifest says of each example; nothing for generated ones."""
    return split._entries


def groups_of(*splits: Split) -> np.ndarray:
    """A number from 0 for each example of some splits, which those of one group share."""
    names = [name for x in splits for name in [y.group for y in x._entries] or [None] * len(x)]
    numbers: dict[str | int, int] = {}
    return np.array([numbers.setdefault(x or k, len(numbers)) for k, x in enumerate(names)])


def subset(split: Split, rows: np.ndarray, origin: str) -> Split:
    """Some rows of a split, as a split."""
    return Split(
        split.labels[rows],
        lambda k: split.images(rows[k]),
        sources=[split.sources[k] for k in rows],
        origin=origin,
        _entries=[split._entries[k] for k in rows],
        _masks=split._masks and split._masks.subset(rows),
        _windows=split._windows and split._windows.subset(rows),
    )


def converted(split: Split, convert: Callable[[np.ndarray], np.ndarray]) -> Split:
    """The same examples, with their images and their parts converted."""
    parts = split._read_parts
    return Split(
        split.labels, lambda k: convert(split.images(k)), parts and (lambda k: convert(parts(k)))
    )


def with_reader(split: Split, read: Callable[[np.ndarray], np.ndarray]) -> Split:
    """The same examples, with something else in place of their images."""
    return dataclasses.replace(split, _read=read, _windows=None)


@dataclasses.dataclass(frozen=True, eq=False)
class Metadata:
    """Where a data set came from, and how it was read."""

    targets: Targets
    fingerprint: str
    options: Options
    listing: Listing
    source: Source = dataclasses.field(default_factory=lambda: Source(None))
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)  # Of the source's splits.
    divide: Callable[..., "Dataset"] | None = None  # Splits it anew, with no decoding.


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Dataset:
    """A data set's splits, classes and preprocessing, as `load` returns them.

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
    metadata: Metadata  # For the trainer; its fields are not public.

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}={len(getattr(self, name)):,}" for name in SPLITS)
        shape = "x".join(map(str, (*self.preprocessing.size, self.preprocessing.channels)))
        return f"Dataset({len(self.class_names):,} classes, {shape}, {sizes})"

    @property
    def multi_label(self) -> bool:
        """Whether an image can have several labels."""
        return getattr(self.metadata.targets, "multi_label", False)

    def describe(self, max_classes: int | None = None) -> str:
        """What was understood, as text: the classes, the splits, the options and the notes."""
        tallies = (tallies_of(getattr(self, name)) for name in SPLITS)
        cells = [self.metadata.targets.cells(x)[:max_classes] for x in tallies]
        return describe(self, cells)


def with_metadata(dataset: Dataset, **changes: Any) -> Dataset:
    """A copy of a data set with some fields of its metadata changed."""
    return dataclasses.replace(dataset, metadata=dataclasses.replace(dataset.metadata, **changes))
