"""What every source gives: a row for each example, with its target, split and group."""

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Self

from capsjax._text import listed
from capsjax.data._preprocessing import Preprocessing
from capsjax.data._readers import Header

# An example's class names, or its numbers as text.
Label = tuple[str, ...]

SPLITS = ("train", "validation", "test")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset", "trainingset", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "valset"), "validation"),
    **dict.fromkeys(("eval", "evaluation", "publictest"), "validation"),
    **dict.fromkeys(("test", "testing", "testset", "t10k", "holdout", "privatetest"), "test"),
}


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


def fold_within(name: str) -> str | None:
    """The number in a name such as `fold3` or `Fold_03`."""
    match = re.fullmatch(r"fold[ _-]?(\d+)", name, re.IGNORECASE)
    return match[1] if match else None


class Example(NamedTuple):
    """Where some values are: in files, or at an index of an array or of a stack's pages."""

    files: tuple[Path, ...] = ()
    array: Any = None  # Its items are `[*grid, channels]`.
    item: int | None = None
    headers: tuple[Header, ...] = ()  # One for each file, or the item's.

    @property
    def name(self) -> str:
        """The example, for a message."""
        return str(self.files[0]) if self.files else f"Example {self.item}"

    @property
    def grid(self) -> tuple[int, ...]:
        """The example's sides, as it is stored."""
        return self.headers[0].shape[:-1]


class Row(NamedTuple):
    """One example. The files of its `example` are channels, and those of its `mask` are united."""

    example: Example
    label: Label = ()
    split: str = "train"
    group: str | None = None
    fold: str | None = None
    mask: Example | None = None
    attributes: Mapping[str, str] = MappingProxyType({})  # Other cells and folders; perhaps groups.
    # Its split and its number there in the source, if the rows have been rearranged since.
    place: tuple[str, int] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """How the examples were stored. A run keeps this, to read new ones alike.

    Attributes:
        ending: That of their files, if they had any.
        modalities: If each had several files, the word that ended each one's name.
        width: If they were a table's rows, its number of columns.
        label_columns: Which of those held the targets, from 0.
        counts_rows: Whether the first one only numbered the rows.
    """

    ending: str | None = None
    modalities: tuple[str, ...] = ()
    width: int | None = None
    label_columns: tuple[int, ...] = ()
    counts_rows: bool = False


@dataclasses.dataclass(frozen=True)
class Listing:
    """A source's rows, and what it says of them all.

    Attributes:
        origins: Where each split came from, in words.
        class_names: Their order, if the source has one.
        preprocessing: What a named set prescribes.
        notes: What was left out, or read in a way that could surprise.
        read: The options that the source's headers, headings and names settle.
        assumed: Those that a convention settles.
        holds_out_in_order: Whether the first groups of each class by name are held out.
        holdout: The default of that option.
    """

    rows: Sequence[Row]
    origins: Mapping[str, str] = dataclasses.field(default_factory=dict)
    class_names: Sequence[str] | None = None
    preprocessing: Preprocessing | None = None
    notes: Sequence[str] = ()
    read: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    assumed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    layout: Layout = dataclasses.field(default_factory=Layout)
    holds_out_in_order: bool = False
    holdout: str = "runs"

    @property
    def has_masks(self) -> bool:
        """Whether the targets are masks."""
        return self.rows[0].mask is not None

    def by_split(self) -> dict[str, list[Row]]:
        """The rows of each split that has any."""
        splits = collections.defaultdict(list)
        for row in self.rows:
            splits[row.split].append(row)
        return dict(splits)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def noting(self, *notes: str) -> Self:
        """A copy with more notes."""
        return self.replace(notes=tuple(dict.fromkeys((*self.notes, *notes))))

    def without_unused_classes(self) -> Self:
        """Drop the classes that are declared and never used."""
        used = {name for row in self.rows for name in row.label}
        unused = [name for name in self.class_names or () if name not in used]
        if not unused:
            return self
        names = [name for name in self.class_names or () if name in used]
        note = f"Left out the classes that no example has: {listed(unused)}."
        return self.replace(class_names=names).noting(note)
