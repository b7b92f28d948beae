"""The way from a stored run back to its data, and to what its weights have learnt from."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from capsjax._errors import InputError
from capsjax._runs._migrations import (
    read_legacy_dataset,
    reopen_legacy_dataset,
    with_legacy_readers,
)
from capsjax._runs._pretrained import is_pretrained
from capsjax._spec import RunSpec
from capsjax.data import Dataset, Split, load
from capsjax.data._dataset import entries_of
from capsjax.data._listing import SPLITS
from capsjax.data._manifest import Manifest
from capsjax.data._options import Options, RunTerms
from capsjax.data._source import Place, Source


def terms_of(spec: RunSpec) -> RunTerms:
    """What a run has settled about its data."""
    terms = RunTerms(spec.preprocessing, spec.targets, spec.data.layout)
    version = spec.data.migrated_from
    return with_legacy_readers(terms, spec, version) if version else terms


def reading_of(spec: RunSpec) -> Options:
    """The options that read data as a run's own was read."""
    return dataclasses.replace(spec.data.options, run=terms_of(spec))


@dataclasses.dataclass(frozen=True)
class StoredData:
    """A run's data. Straight after training on objects from Python, `dataset` holds them."""

    path: Path
    spec: RunSpec
    manifest: Manifest | None
    dataset: Dataset | None = None

    @property
    def is_pretrained(self) -> bool:
        """Whether the run is one of the package's."""
        return is_pretrained(self.path)

    @property
    def place(self) -> Place:
        """Where the data was last seen or, if it has moved with the run, where it is now."""
        if self.manifest is None or self.spec.data.place.data is None:
            return self.spec.data.place
        return Place(
            *(x and self._followed(x, self.manifest.seen_from) for x in self.manifest.place)
        )

    def _followed(self, path: str, seen_from: str) -> str:
        beside = os.path.normpath(self.path.absolute() / os.path.relpath(path, seen_from))
        is_moved = Path(path).is_absolute() and _depth(beside) < _depth(path)
        return beside if is_moved else path

    def source(self, given: Source) -> Source:
        """The run's own source, under whatever was given."""
        given = dataclasses.replace(given, seed=self.spec.settings.seed)
        if given.data is not None:
            return given
        data, data_dir, masks = self.place
        if data is None:
            raise InputError(f"{self.path} was trained on data from Python. Pass that data in.")
        masks = masks if given.masks is None else given.masks
        return dataclasses.replace(
            given, data=data, data_dir=given.data_dir or data_dir, masks=masks
        )

    def open(self, source: Source, splits: Sequence[str] = SPLITS) -> Dataset:
        """The run's own splits. It raises `ChangedError` if the source holds other data."""
        options = reading_of(self.spec)
        if self.manifest is None:
            return read_legacy_dataset(self.spec, source, options)
        if self.spec.data.migrated_from:
            return reopen_legacy_dataset(self.manifest, self.spec, source, options, splits)
        return self.manifest.reopen(source, options, splits)

    def split_at_hand(self, name: str) -> Split | None:
        """One of the run's own splits, unless it is empty, gone, or might have to be downloaded."""
        if self.dataset is not None:
            return getattr(self.dataset, name) or None
        own = Source(*self.place)
        with contextlib.suppress(InputError, OSError):
            if own.is_path or own.data == "sample":
                return getattr(self.open(own, [name]), name) or None
        return None

    def listed(self, *sources: Source) -> Manifest | None:
        """The manifest. For a run without one, it is made from the first source that is its own."""
        if self.manifest is not None:
            return self.manifest
        if self.dataset is not None:
            return Manifest.of(self.dataset)
        own = Source(*self.place)
        # A named set might have to be downloaded.
        for source in (*sources, own) if own.is_path or own.data == "sample" else sources:
            with contextlib.suppress(InputError, OSError):
                return Manifest.of(self.open(source))
        if self.is_pretrained:  # The bundled digits are a part of MNIST, with its splits.
            digits = load()
            return Manifest.of(digits, (entry.identity for entry in entries_of(digits.validation)))
        return None


def _depth(path: str) -> int:
    """How many of the last parts of a path, or of a pattern, do not exist."""
    return sum(not x.exists() for x in (Path(path), *Path(path).parents))


def leak_notes(manifest: Manifest | None, split: Split, name: str) -> list[str]:
    """What must be said beside any figure that is measured on a split."""
    if manifest is None:
        return [
            f"The run does not list its training examples, so some {name} examples may be among "
            "them."
        ]
    seen = manifest.seen_in(split)
    of_all = f"of the {len(split):,} {name} examples"
    notes = []
    if seen.examples.any():
        notes.append(
            f"The weights were trained on {seen.examples.sum():,} {of_all}, or on copies of them, "
            "which flatters the figures."
        )
    if seen.groups.any():
        notes.append(
            f"{seen.groups.sum():,} {of_all} are of patients or other groups that the weights were "
            "trained on, which flatters the figures."
        )
    return notes
