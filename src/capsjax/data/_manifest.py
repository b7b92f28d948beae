"""The list of a run's examples. With it, a run's data is read again with no guessing."""

import dataclasses
import hashlib
import os
import secrets
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from capsjax._errors import InputError
from capsjax._text import normal_text, warn
from capsjax.data._annotate import with_headers, with_labels_from_paths
from capsjax.data._assemble import gather
from capsjax.data._dataset import (
    Dataset,
    Entry,
    Split,
    entries_of,
    tallies_of,
    with_metadata,
)
from capsjax.data._listing import SPLITS, Example, Listing, Row
from capsjax.data._load import find, load_with, roots_of
from capsjax.data._options import Options
from capsjax.data._source import Place, Source
from capsjax.data._sources._paths import contents

_SALTED = "salted:"


class SeenExamples(NamedTuple):
    """Marks the examples that were trained on, and the others whose groups were."""

    examples: np.ndarray
    groups: np.ndarray


class ChangedError(InputError):
    """Some data is not what a run was trained on."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    """Each example's source, target, group and split.

    Attributes:
        place: Where the data was last seen.
        seen_from: Where the run folder then was.
        fingerprint: Of all of the source's images and targets.
        listing: A digest of the names of its files, and of its tables.
        sizes: The examples in each of the source's own splits.
        origins: Where each split came from, in words.
        checksums: Of each split's encoded targets.
        inherited: The identities of the examples that the first weights had been trained on.
        salt: What the groups' names are digested with. Older runs stored the names themselves.
        splits: The examples. Their files count from the data's folder, and the masks'.
    """

    place: Place
    seen_from: str = ""
    fingerprint: str
    listing: str
    sizes: Mapping[str, int]
    origins: Mapping[str, str]
    checksums: Mapping[str, int]
    inherited: tuple[str, ...] = ()
    salt: str = ""
    splits: Mapping[str, Sequence[Entry]]

    @classmethod
    def of(cls, dataset: Dataset, inherited: Iterable[str] = (), salt: str = "") -> Self:
        """List a data set's examples. A run takes over the salt of the one that it starts from."""
        salt = salt or secrets.token_hex(16)
        source = dataset.metadata.source
        splits = {x: getattr(dataset, x) for x in SPLITS}
        images, masks = roots_of(source)
        has_masks = dataset.metadata.targets.are_masks

        def relative(entry: Entry) -> Entry:
            if entry.group is not None:
                entry = entry._replace(group=_salted(entry.group, salt))
            if entry.file is None:
                return entry
            return entry._replace(
                file=_from(images, entry.file),
                channels=tuple(_from(images, x) for x in entry.channels),
                target=tuple(_from(masks, x) for x in entry.target) if has_masks else entry.target,
            )

        return cls(
            place=source.place,
            fingerprint=dataset.metadata.fingerprint,
            listing=_listing(source),
            sizes=dataset.metadata.sizes,
            origins={name: x.origin for name, x in splits.items()},
            checksums={name: _checksum(x) for name, x in splits.items()},
            inherited=tuple(sorted(inherited)),
            salt=salt,
            splits={name: [*map(relative, entries_of(x))] for name, x in splits.items()},
        )

    @property
    def trained_on(self) -> set[str]:
        """The digests of all the examples, and of their groups, that the weights learnt from."""
        entries = self.splits["train"]
        groups = {_salted(entry.group, self.salt) for entry in entries if entry.group}
        return groups.union(self.inherited, *(entry.digests for entry in entries))

    def seen_in(self, split: Split) -> SeenExamples:
        """Which of some examples the weights have learnt from, themselves or by their groups."""
        learnt = self.trained_on
        entries = entries_of(split)
        examples = [not learnt.isdisjoint(entry.digests) for entry in entries]
        groups = [bool(x.group) and _salted(str(x.group), self.salt) in learnt for x in entries]
        return SeenExamples(
            np.array(examples, bool), np.array(groups, bool) & ~np.array(examples, bool)
        )

    def reopen(
        self,
        source: Source,
        options: Options,
        splits: Sequence[str] = SPLITS,
        *,
        relabel: bool = False,
    ) -> Dataset:
        """Some splits of a source that holds these examples, wherever it is now.

        With `relabel`, the targets are the source's and may differ from those listed.
        """
        if source.is_generated:
            dataset = load_with(source, options)
            if dataset.metadata.fingerprint != self.fingerprint:
                raise ChangedError("it is another set")
            return dataset
        if relabel or not self._has_files_in(source):
            listing = self.picked_from(find(source, options), splits)
        else:
            listing = self._files(source, options, splits)
        return self.checked(listing, source, options, relabel=relabel)

    def entries(self, splits: Sequence[str]) -> list[tuple[str, Entry]]:
        """Some splits' entries, each with its split. If all are empty, a held-out split's."""
        held_out = "validation" if self.splits["validation"] else "test"
        wanted = [name for name in splits if self.splits[name]] or [held_out]
        return [(name, entry) for name in wanted for entry in self.splits[name]]

    def picked_from(self, listing: Listing, splits: Sequence[str]) -> Listing:
        """A source's rows, in some of these splits."""
        parts = listing.by_split()
        if {name: len(rows) for name, rows in parts.items()} != self.sizes:
            raise ChangedError("it has another number of examples")
        rows = [placed(parts[x.part][x.row], name, x) for name, x in self.entries(splits)]
        return listing.replace(rows=rows)

    def checked(
        self, listing: Listing, source: Source, options: Options, *, relabel: bool = False
    ) -> Dataset:
        """The data set of rows that are in these splits, if they hold what they held."""
        source_splits = gather(listing.replace(origins=self.origins), options)
        for name, split in source_splits.splits.items():
            for new, old in zip(entries_of(split), self.splits[name], strict=True):
                if new.digests.isdisjoint(old.digests):
                    raise ChangedError(f"{new.file or f'example {new.row}'} has changed")
            if options.run and not relabel and _checksum(split) != self.checksums[name]:
                raise ChangedError(f"the targets of its {name} split have changed")
        dataset = source_splits.dataset(source_splits.splits, options, source_splits.listing.notes)
        return with_metadata(
            dataset, source=source, fingerprint=self.fingerprint, sizes=self.sizes, divide=None
        )

    def lists(self, source: Source) -> bool:
        """Whether a source has the files and the tables that it had."""
        return _listing(source) == self.listing

    def _has_files_in(self, source: Source) -> bool:
        """Whether the list alone says what to read."""
        if not source.is_path or not any(entry.file for entry in self.splits["train"]):
            return False
        is_unchanged = self.lists(source)
        if not is_unchanged and source.place != self.place:
            return False
        if not is_unchanged:
            warn(
                f"The files or the table of {source.data} have changed. The run keeps to the "
                "examples and labels that it began with; for the new ones, start another."
            )
        return True

    def _files(self, source: Source, options: Options, splits: Sequence[str]) -> Listing:
        images, masks = roots_of(source)
        has_masks = options.kind.are_masks or (source.task == "segmentation" and not options.run)
        rows = []
        for name, entry in self.entries(splits):
            files = tuple(images / str(x) for x in (entry.file, *entry.channels))
            if missing := [path for path in files if not path.is_file()]:
                raise ChangedError(f"{missing[0]} is missing")
            row = Row(Example(files), entry.target)
            if has_masks:
                row = Row(Example(files), mask=Example(tuple(masks / x for x in entry.target)))
            rows.append(placed(row, name, entry))
        listing = Listing(rows)
        if has_masks and options.label_pattern:
            listing = with_labels_from_paths(listing, masks, options.label_pattern)
        return with_headers(listing, options)


def placed(row: Row, split: str, entry: Entry) -> Row:
    """A row in the split and the group that a run gave it."""
    return row._replace(split=split, group=entry.group, fold=None, place=(entry.part, entry.row))


def _salted(group: str, salt: str) -> str:
    """A digest that stands for a patient's id."""
    if group.startswith(_SALTED):  # It has come from a manifest.
        return group
    content = group.encode(errors="backslashreplace")
    return _SALTED + hashlib.blake2b(content, digest_size=12, key=salt.encode()).hexdigest()


def _checksum(split: Split) -> int:
    checksum = zlib.crc32(split.labels.tobytes())
    tallies = tallies_of(split)  # Masks are kept small or cropped, so their counts are added.
    return checksum if tallies is split.labels else zlib.crc32(tallies.tobytes(), checksum)


def _from(root: Path, file: str) -> str:
    """A file's path from the data's folder or from beside it. One further away is absolute."""
    is_near = Path(file).is_absolute() == root.is_absolute()
    inner = Path(os.path.relpath(file, root)) if is_near else Path(file)
    return Path(file).absolute().as_posix() if inner.parts[:2] == ("..", "..") else inner.as_posix()


def _listing(source: Source) -> str:
    digest = hashlib.sha256()
    for spec in (source.data, source.masks) if source.is_path else ():
        for item in () if spec is None else contents(spec):
            digest.update(normal_text(item).encode(errors="replace"))
    return digest.hexdigest()
