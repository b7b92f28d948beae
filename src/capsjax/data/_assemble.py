"""How what a reader found becomes a data set: checks, class ids, pixels and splits."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from capsjax._errors import InputError
from capsjax._text import listed
from capsjax.data import _holdout as holdout
from capsjax.data._dataset import About, Dataset, Entry, Split, entries_of, subset, tallies_of
from capsjax.data._found import SPLITS, Examples, Found, Options
from capsjax.data._grid_batches import reader_of
from capsjax.data._grids import with_grids
from capsjax.data._labels import Labels
from capsjax.data._masks import Masks
from capsjax.data._pixels import Survey
from capsjax.data._preprocessing import Preprocessing
from capsjax.data._surveying import survey_all
from capsjax.data._targets import Targets
from capsjax.data._values import Values

KINDS: dict[str, type[Targets]] = {
    "classification": Labels,
    "regression": Values,
    "segmentation": Masks,
}


@dataclasses.dataclass(frozen=True)
class Pool:
    """A source's own splits, checked and ready to read."""

    found: Found
    targets: Targets
    preprocessing: Preprocessing
    splits: Mapping[str, Split]
    digests: Mapping[str, Sequence[bytes]]
    fingerprint: str

    def divide(self, options: Options, learnt: Collection[str] = ()) -> Dataset:
        """Hold out the splits that the source lacks, but no example with a digest in `learnt`."""
        notes = list(self.found.notes)
        whole = self.splits["train"]
        groups = self.found.splits["train"].groups
        apart: Sequence[Any] = groups or range(len(whole))
        for name in ("validation", "test"):
            if name in self.splits and getattr(options, f"{name}_share") is not None:
                notes.append(f"{name}_share has no effect: the data has its own {name} split.")
        if options.fold and "test" in self.splits:
            notes.append("The folds are made of the training split. The test split is left out.")
        strata = self.targets.strata(tallies_of(whole), options)
        keys = [apart, self.digests["train"]] if options.links_copies else [apart]
        known = set(learnt)
        is_free = np.array([known.isdisjoint(entry.digests) for entry in entries_of(whole)])
        names = np.array(groups) if self.found.has_own_groups else None
        try:
            rows = holdout.plan(self.splits, strata, holdout.link(*keys), is_free, options, names)
        except InputError:  # Nearly every image is a copy. The note on copies will say so.
            rows = holdout.plan(self.splits, strata, holdout.link(apart), is_free, options, names)

        origins = dict.fromkeys(
            SPLITS, f"held out from training{', in whole groups' if groups else ''}"
        )
        origins["train"] = whole.origin
        if options.fold:
            origins["test"] = f"fold {options.fold[0] + 1} of {options.fold[1]}"
        held = {
            name: subset(whole, x, origins[name] if len(x) else "none") for name, x in rows.items()
        }
        return self.dataset({**self.splits, **held}, options, notes)

    def dataset(
        self, splits: Mapping[str, Split], options: Options, notes: Sequence[str]
    ) -> Dataset:
        """A data set of some splits. Any that is missing is empty."""
        empty = subset(next(iter(splits.values())), np.arange(0), "none")
        whole: Any = {name: splits.get(name, empty) for name in SPLITS}
        sizes = {name: len(x) for name, x in self.splits.items()}
        return Dataset(
            class_names=self.targets.names,
            preprocessing=self.preprocessing,
            notes=(*notes, *_copies(whole)),
            _about=About(self.targets, self.fingerprint, options, sizes=sizes, divide=self.divide),
            **whole,
        )


def _copies(splits: Mapping[str, Split]) -> list[str]:
    notes = []
    sources = {
        name: [
            (entry.decoded or entry.identity, x)
            for entry, x in zip(entries_of(split), split.sources, strict=True)
        ]
        for name, split in splits.items()
    }
    for first, second in itertools.combinations(SPLITS, 2):
        known = dict(sources[first])
        if copies := [(x, known[identity]) for identity, x in sources[second] if identity in known]:
            notes.append(
                f"{len(copies):,} {second} images are duplicates of {first} images, which "
                f"flatters the {second} score: {copies[0][0]} is a copy of {copies[0][1]}."
            )
    return notes


def assemble(found: Found, options: Options, targets: Targets | None = None) -> Dataset:
    """Check every example, and hold out the splits that the source lacks."""
    if "train" not in found.splits:
        raise InputError(f"The data has no training split, only: {', '.join(found.splits)}.")
    for (first, x), (second, y) in itertools.combinations(found.splits.items(), 2):
        if shared := sorted(set(x.groups or ()) & set(y.groups or ())):
            raise InputError(
                f"The groups {listed(shared)} are in both the {first} and the {second} split. "
                "Have new splits made, with --split-column none or from the training folder alone, "
                "or leave out --group-column, or give --group-pattern none."
            )
    return gather(found, options, targets).divide(options)


def gather(found: Found, options: Options, targets: Targets | None = None) -> Pool:
    """Read a source's own splits, in the terms of a run's targets or else in their own."""
    task = options.task or ("segmentation" if found.has_masks else "classification")
    if targets is None and found.has_masks != (task == "segmentation"):
        raise InputError(
            f"The task is {task}, but the data has {'' if found.has_masks else 'no '}--masks."
        )
    kind = KINDS[task]
    for name, x in found.splits.items():
        count = len(x.masks if found.has_masks else x.labels)
        if len(x.images) != count or not count:
            raise InputError(
                f"The {name} split has {len(x.images)} images and {count} "
                f"{'masks' if found.has_masks else 'labels'}; it needs as many of each, and at "
                "least one."
            )
    found = with_grids(found, options)
    preprocessing, surveys, notes = survey_all(found, options, kind)
    if targets is None:
        targets, encoded = kind.learn(found, preprocessing, options)
    else:
        encoded = targets.encode(found, preprocessing, options)
    found = found.noting(*notes, *encoded.notes)
    labels = encoded.labels

    # Run folders store this fingerprint: a change to it would stop them from resuming.
    digest = hashlib.sha256(json.dumps(list(targets.names)).encode())
    splits = {}
    for name, x in sorted(found.splits.items()):
        digest.update(f"{name}{surveys[name].checksum}".encode() + labels[name].tobytes())
        if x.groups and not found.has_own_groups:
            digest.update(json.dumps(x.groups).encode())
        entries = _entries(name, x, surveys[name])
        sources = getattr(x.images, "paths", None) or [entry.row for entry in entries]
        wholes = encoded.wholes.get(name)
        reader = (
            wholes.fixed_crops
            if wholes and preprocessing.tiles
            else reader_of(x.images, preprocessing, surveys[name])
        )
        splits[name] = Split(labels[name], reader, None, sources, x.origin, entries, wholes)
    digests = {name: x.digests for name, x in surveys.items()}
    return Pool(found, targets, preprocessing, splits, digests, digest.hexdigest())


def _entries(name: str, x: Examples, found: Survey) -> list[Entry]:
    identities = [digest.hex() for digest in found.identities]
    decoded = [
        None if digest == identity else digest.hex()
        for digest, identity in zip(found.digests, found.identities, strict=True)
    ]
    rows = range(len(identities))
    places = x.places or [(name, row) for row in rows]
    files: Any = [str(path) for path in getattr(x.images, "paths", ())] or [None for _ in rows]
    masks = [tuple(map(str, paths)) for paths in getattr(x.masks, "groups", ())]
    targets = x.labels or masks or [()] * len(rows)
    groups: Any = x.groups or [None] * len(rows)
    return [
        Entry(*places[k], files[k], targets[k], groups[k], identities[k], decoded[k]) for k in rows
    ]
