"""The way from a stored run back to its data, and to what its weights have learnt from."""

import contextlib
import dataclasses
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from capsjax._errors import InputError
from capsjax._runs._migrations import read_as_then
from capsjax._runs._pretrained import is_pretrained
from capsjax._spec import RunSpec
from capsjax.data import Dataset, Split, load
from capsjax.data._internal import SPLITS, Manifest, Place, Source, entries_of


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
        """Where it was last seen or, if it has moved with the run, where it is now."""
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
        if self.manifest is None:
            return read_as_then(self.spec, source)
        return self.manifest.reopen(source, self.spec.reading, self.spec.targets, splits)

    def listed(self, *sources: Source) -> Manifest | None:
        """The manifest. For a run without one, it is made from the first source that is its own."""
        if self.manifest is not None:
            return self.manifest
        if self.dataset is not None:
            return Manifest.of(self.dataset)
        place: Any = self.place
        own = Source(*place)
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


def leak_notes(trained_on: Collection[str] | None, split: Split, name: str) -> list[str]:
    """What must be said beside any figure that is measured on a split."""
    if trained_on is None:
        return [
            f"The run does not list its training examples, so some {name} examples may be among "
            "them."
        ]
    count = sum(any(x in trained_on for x in entry.digests) for entry in entries_of(split))
    note = (
        f"The weights were trained on {count:,} of the {len(split):,} {name} examples, or on "
        "copies of them, which flatters the figures."
    )
    return [note] if count else []
