"""A data set, and how raw examples become one: checks, class ids and splits."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from capsjax.data._labels import Label, encode, sort_names
from capsjax.data._pixels import Reader, Survey, choose_preprocessing, likely_size, survey
from capsjax.data._preprocessing import Preprocessing

_SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing", "t10k"),
}
_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.1, 5000


def split_name(word: str) -> str | None:
    """`"train"`, `"validation"` or `"test"` for their usual spellings."""
    return next((name for name, words in _SPLIT_NAMES.items() if word.lower() in words), None)


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Labelled images that are read on demand. `len` counts them.

    Attributes:
        labels: Class ids `[n]`, or 0/1 `[n, classes]` if an image can have several labels.
    """

    labels: np.ndarray
    _read: Callable[[np.ndarray], np.ndarray]
    # For overlaid images: each class's own image, `[n, parts, ...]`, in order of class id.
    _read_parts: Callable[[np.ndarray], np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def images(self, indices: ArrayLike) -> np.ndarray:
        """The images at some indices, as float32 `[n, height, width, channels]` from 0 to 1."""
        return self._read(np.asarray(indices))

    def _subset(self, rows: np.ndarray) -> "Split":
        return Split(self.labels[rows], lambda indices: self._read(rows[indices]))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Dataset:
    """What `load` returns.

    Attributes:
        class_names: The name of each class id.
        preprocessing: The images' size and channels, and what the training loop does to them.
        train: The examples to learn from.
        validation: The examples to choose settings and checkpoints by.
        test: The examples to report on.
    """

    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    train: Split
    validation: Split
    test: Split
    _fingerprint: str


@dataclasses.dataclass(frozen=True)
class Examples:
    """One split as it was found: an image stack or a random-access source, and its labels."""

    images: Any
    labels: Sequence[Label]


@dataclasses.dataclass(frozen=True)
class Found:
    """What a source holds, with the class order and preprocessing if it prescribes them."""

    splits: Mapping[str, Examples]
    class_names: Sequence[str] | None = None
    preprocessing: Preprocessing | None = None


def assemble(found: Found, size: Sequence[int] | None) -> Dataset:
    """Check every example, and hold out the splits that the source lacks."""
    if "train" not in found.splits:
        raise ValueError(f"The data has no training split, only: {', '.join(found.splits)}.")
    used = {name for label in found.splits["train"].labels for name in label}
    names = tuple(found.class_names or sort_names(used))
    if empty := [name for name in names if name not in used]:
        raise ValueError(f"The classes {empty[:12]} have no training examples.")
    if len(names) < 2:
        raise ValueError(f"Training needs at least two classes, but the data has {list(names)}.")

    labels = _encode_all(found, names)
    surveys = _survey_all(found, size or likely_size(found.splits["train"].images))
    preprocessing = found.preprocessing or choose_preprocessing(surveys.values(), size)
    if found.preprocessing and size and tuple(size) != preprocessing.size:
        height, width = size
        preprocessing = dataclasses.replace(preprocessing, size=(height, width), crop=None)
    splits, fingerprint = _splits(found, names, labels, surveys, preprocessing)
    return Dataset(
        class_names=names,
        preprocessing=preprocessing,
        **with_held_out(splits),
        _fingerprint=fingerprint,
    )


def whole_splits(
    found: Found, names: Sequence[str], like: Preprocessing
) -> tuple[dict[str, Split], str]:
    """A source's own splits in a trained model's terms, and their fingerprint."""
    return _splits(found, names, _encode_all(found, names), _survey_all(found, like.size), like)


def with_held_out(splits: Mapping[str, Split]) -> dict[str, Split]:
    """Take the splits that are missing out of the training split."""
    splits, total = dict(splits), len(splits["train"])
    for name in ("test", "validation"):
        if name not in splits:
            splits["train"], splits[name] = _hold_out(splits["train"], total)
    return splits


def _survey_all(found: Found, size: Sequence[int] | None) -> dict[str, Survey]:
    return {name: survey(x.images, f"The {name} images", size) for name, x in found.splits.items()}


def _encode_all(found: Found, names: Sequence[str]) -> dict[str, np.ndarray]:
    for name, examples in found.splits.items():
        if len(examples.images) != len(examples.labels) or not examples.labels:
            raise ValueError(
                f"The {name} split has {len(examples.images)} images and "
                f"{len(examples.labels)} labels; it needs as many of each, and at least one."
            )
    multi_label = any(len(label) != 1 for x in found.splits.values() for label in x.labels)
    return {name: encode(x.labels, names, multi_label) for name, x in found.splits.items()}


def _splits(
    found: Found,
    names: Sequence[str],
    labels: Mapping[str, np.ndarray],
    surveys: Mapping[str, Survey],
    preprocessing: Preprocessing,
) -> tuple[dict[str, Split], str]:
    # Run folders store this fingerprint: a change to it would stop them from resuming.
    digest = hashlib.sha256(json.dumps(list(names)).encode())
    splits = {}
    for name, examples in sorted(found.splits.items()):
        digest.update(f"{name}{surveys[name].checksum}".encode() + labels[name].tobytes())
        splits[name] = Split(labels[name], Reader(examples.images, surveys[name], preprocessing))
    return splits, digest.hexdigest()


def _hold_out(split: Split, total: int) -> tuple[Split, Split]:
    """Set aside the same share of each class; always the same examples, whatever the seed."""
    share = min(_HELD_OUT_SHARE * total, _MAX_HELD_OUT) / len(split)
    classes = split.labels if split.labels.ndim == 1 else split.labels.argmax(-1)
    order = np.random.RandomState(0).permutation(len(split))  # NumPy never changes this stream.
    held = np.zeros(len(split), bool)
    for class_id in np.unique(classes):
        members = order[classes[order] == class_id]
        held[members[: min(len(members) - 1, max(1, round(share * len(members))))]] = True
    if not held.any():
        raise ValueError(
            "There are too few examples to hold some out for validation and testing. "
            "Give each class at least three, or supply those splits."
        )
    return split._subset(np.flatnonzero(~held)), split._subset(np.flatnonzero(held))
