"""What a reader is told, and what it finds."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from capsjax._errors import InputError
from capsjax._text import listed
from capsjax.data._preprocessing import Preprocessing

# The names of the classes that one example shows.
Label = tuple[str, ...]

SPLITS = ("train", "validation", "test")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset", "trainingset", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "valset"), "validation"),
    **dict.fromkeys(("eval", "evaluation", "publictest"), "validation"),
    **dict.fromkeys(("test", "testing", "testset", "t10k", "holdout", "privatetest"), "test"),
}


class ColumnError(InputError):
    """An option names a column that the data lacks."""


def words_of(name: str) -> list[str]:
    """A name's words in lower case, whether spaces, signs, digits or capitals part them."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def split_name(word: str) -> str | None:
    """`"train"`, `"validation"` or `"test"` for their usual spellings."""
    return _SPLIT_WORDS.get(word.lower())


def split_within(name: str) -> str | None:
    """The split that a name such as `training_set` or `seg_test` mentions, if it is only one."""
    mentioned = set(filter(None, map(split_name, words_of(name))))
    return split_name(name) or (mentioned.pop() if len(mentioned) == 1 else None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """How to read and split a source. `load` describes most of these."""

    image_size: tuple[int, ...] | None = None
    path_column: str | None = None
    label_column: tuple[str, ...] | None = None
    split_column: str | None = None
    group_column: str | None = None
    group_pattern: str | None = None
    ignore_label: int | str | None = None
    background: int | str | None = None
    unmasked: str | None = None
    crop_size: int | None = None
    axes: str | None = None
    scale_each: bool | None = None
    task: str | None = None
    pixel_range: tuple[float, ...] | None = None
    validation_share: float | None = None
    test_share: float | None = None
    fold: tuple[int, ...] | None = None  # Its number from 0, and how many there are.
    links_copies: bool = True  # Whether identical images stay in one split.
    stratifies_masks: bool = True  # Whether held-out splits get their share of each class.
    pads: bool = False  # Whether images are padded to squares.
    known_classes: tuple[str, ...] = ()  # A stored run's, which are classes whatever they spell.
    like: Preprocessing | None = None  # A stored run's, in place of choosing.
    progress: bool = True

    @property
    def names_columns(self) -> bool:
        """Whether an option that only a table has was given."""
        return any(x is not None for x in (self.path_column, self.split_column, self.group_column))


@dataclasses.dataclass(frozen=True)
class Examples:
    """One split as it was found: an image stack or a random-access source, and its targets."""

    images: Any
    labels: Sequence[Label]
    origin: str = "as given"
    groups: Sequence[str] | None = None
    masks: Any = None  # `MaskFiles` or arrays, in place of labels.
    # Each example's split and row in the source, if they have been rearranged since.
    places: Sequence[tuple[str, int]] | None = None


@dataclasses.dataclass(frozen=True)
class Found:
    """What a source holds, with the class order and preprocessing if it prescribes them."""

    splits: Mapping[str, Examples]
    class_names: Sequence[str] | None = None
    preprocessing: Preprocessing | None = None
    notes: Sequence[str] = ()  # What was left out, or read in a way that could surprise.
    axes: str | None = None  # Of the images, if the source says what they are.
    # Whether the set itself fixes its groups. The first of each class by name are then held out,
    # in whatever order the examples come.
    has_own_groups: bool = False

    @property
    def has_masks(self) -> bool:
        """Whether the targets are masks."""
        return any(x.masks is not None for x in self.splits.values())

    def noting(self, *notes: str) -> "Found":
        """A copy with more notes."""
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    def without_unused_classes(self) -> "Found":
        """Drop the classes that are declared and never used."""
        used = {name for x in self.splits.values() for label in x.labels for name in label}
        if not (unused := [name for name in self.class_names or () if name not in used]):
            return self
        names = [name for name in self.class_names or () if name in used]
        note = f"Left out the classes that no example has: {listed(unused)}."
        return dataclasses.replace(self, class_names=names).noting(note)
