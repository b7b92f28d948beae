"""The list of a run's examples. With it, a run's data is read again with no guessing."""

import dataclasses
import hashlib
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from capsjax._errors import InputError
from capsjax._text import warn
from capsjax.data._assemble import gather
from capsjax.data._dataset import Dataset, Entry, Split, about, entries_of, tallies_of, with_about
from capsjax.data._found import SPLITS, Examples, Found, Options
from capsjax.data._images import ImageFiles, MaskFiles, normal_text
from capsjax.data._load import find, load_with
from capsjax.data._source import Place, Source
from capsjax.data._sources._paths import listing, root_of
from capsjax.data._targets import Targets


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
    splits: Mapping[str, Sequence[Entry]]

    @classmethod
    def of(cls, dataset: Dataset, inherited: Iterable[str] = ()) -> Self:
        """List a data set's examples."""
        source = about(dataset).source
        splits = {x: getattr(dataset, x) for x in SPLITS}
        images, masks = _roots(source)

        def relative(entry: Entry) -> Entry:
            if masks is not None:
                entry = entry._replace(target=tuple(_from(masks, x) for x in entry.target))
            return (
                entry
                if images is None or entry.file is None
                else entry._replace(file=_from(images, entry.file))
            )

        return cls(
            place=source.place,
            fingerprint=about(dataset).fingerprint,
            listing=_listing(source),
            sizes=about(dataset).sizes,
            origins={name: x.origin for name, x in splits.items()},
            checksums={name: _checksum(x) for name, x in splits.items()},
            inherited=tuple(sorted(inherited)),
            splits={name: [*map(relative, entries_of(x))] for name, x in splits.items()},
        )

    @property
    def trained_on(self) -> set[str]:
        """The identities of all the examples that the run's weights have learnt from."""
        return set(self.inherited).union(*(entry.digests for entry in self.splits["train"]))

    def reopen(
        self,
        source: Source,
        options: Options,
        targets: Targets | None,
        splits: Sequence[str] = SPLITS,
        *,
        relabel: bool = False,
    ) -> Dataset:
        """Some splits of a source that holds these examples, wherever it is now.

        With `relabel`, the targets are the source's and may differ from those listed.
        """
        if source.is_generated:
            dataset = load_with(source, options)
            if about(dataset).fingerprint != self.fingerprint:
                raise ChangedError("it is another set")
            return dataset
        held_out = "validation" if self.splits["validation"] else "test"
        wanted = [name for name in splits if self.splits[name]] or [held_out]
        if relabel or not self._has_files_in(source):
            found = self._arranged(find(source, options), wanted)
        else:
            found = Found({name: self._files(name, source) for name in wanted})
        pool = gather(found, options, targets)
        for name, split in pool.splits.items():
            for new, old in zip(entries_of(split), self.splits[name], strict=True):
                if new.identity != old.identity:
                    raise ChangedError(f"{new.file or f'image {new.row}'} has changed")
            is_checked = targets is not None and not relabel
            if is_checked and _checksum(split) != self.checksums[name]:
                raise ChangedError(f"the targets of its {name} split have changed")
        dataset = pool.dataset(pool.splits, options, pool.found.notes)
        return with_about(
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

    def _files(self, name: str, source: Source) -> Examples:
        entries = self.splits[name]
        images, masks = _roots(source)
        paths = [Path(images or "", str(entry.file)) for entry in entries]
        if missing := [path for path in paths if not path.is_file()]:
            raise ChangedError(f"{missing[0]} is missing")
        mask_files = masks and MaskFiles(
            [tuple(masks / x for x in entry.target) for entry in entries]
        )
        labels = () if masks else [entry.target for entry in entries]
        return self._examples(name, ImageFiles(paths), labels, mask_files)

    def _arranged(self, found: Found, splits: Sequence[str]) -> Found:
        if {name: len(x.images) for name, x in found.splits.items()} != self.sizes:
            raise ChangedError("it has another number of examples")

        def picked(name: str, field: str) -> Any:
            parts = {part: getattr(x, field) for part, x in found.splits.items()}
            return _pick(parts, self.splits[name])

        arranged = {
            name: self._examples(name, *(picked(name, x) for x in ("images", "labels", "masks")))
            for name in splits
        }
        return dataclasses.replace(found, splits=arranged)

    def _examples(self, name: str, images: Any, labels: Any, masks: Any) -> Examples:
        entries = self.splits[name]
        groups = None if entries[0].group is None else [str(entry.group) for entry in entries]
        places = [(entry.part, entry.row) for entry in entries]
        return Examples(images, labels or (), self.origins[name], groups, masks, places)


@dataclasses.dataclass(frozen=True)
class _Rows:
    """Some rows of a source that is read on demand."""

    source: Any
    rows: Sequence[int]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.source[self.rows[index]]


def _pick(parts: Mapping[str, Any], entries: Sequence[Entry]) -> Any:
    """The items of a split's entries, which all come from one part of the source."""
    items, rows = parts[entries[0].part], [entry.row for entry in entries]
    if items is None or not len(items):
        return None
    if isinstance(items, ImageFiles):
        return ImageFiles([items.paths[row] for row in rows])
    if isinstance(items, MaskFiles):
        return MaskFiles([items.groups[row] for row in rows])
    return items[rows] if type(items) is np.ndarray else _Rows(items, rows)


def _checksum(split: Split) -> int:
    checksum = zlib.crc32(split.labels.tobytes())
    tallies = tallies_of(split)  # Masks are kept small or cropped, so their counts are added.
    return checksum if tallies is split.labels else zlib.crc32(tallies.tobytes(), checksum)


def _roots(source: Source) -> tuple[Path | None, Path | None]:
    if not source.is_path:
        return None, None
    return root_of(source.data), source.masks and root_of(source.masks)


def _from(root: Path, file: str) -> str:
    return Path(file).relative_to(root).as_posix() if Path(file).is_relative_to(root) else file


def _listing(source: Source) -> str:
    digest = hashlib.sha256()
    for spec in (source.data, source.masks) if source.is_path else ():
        for item in () if spec is None else listing(spec):
            digest.update(normal_text(item).encode(errors="replace"))
    return digest.hexdigest()
