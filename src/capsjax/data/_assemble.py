"""The one path from a listing to a data set: survey, choose, encode, split and serve."""

import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any

import numpy as np

from capsjax._errors import InputError
from capsjax._text import listed
from capsjax.data import _holdout as holdout
from capsjax.data._choose import choose_scale, choose_size, choose_windows, notes_on
from capsjax.data._dataset import Dataset, Entry, Metadata, Split, entries_of, subset, tallies_of
from capsjax.data._listing import SPLITS, Listing, Row
from capsjax.data._loader import Loader
from capsjax.data._options import KINDS, Options
from capsjax.data._preprocessing import Extent, Preprocessing
from capsjax.data._survey import Survey, survey
from capsjax.data._targets import FittedTargets, Targets
from capsjax.data._windows import Windows

_GROUPS_PER_BAND = 5


@dataclasses.dataclass(frozen=True)
class SourceSplits:
    """A source's own splits, checked and ready to read."""

    listing: Listing
    targets: Targets
    preprocessing: Preprocessing
    splits: Mapping[str, Split]
    fingerprint: str
    extents: Sequence[Extent]

    def divide(self, options: Options, learnt: Collection[str] = ()) -> Dataset:
        """Hold out the splits that the source lacks, but no example with a digest in `learnt`."""
        return self.divided(self.candidates(options, set(learnt)), options)

    def candidates(self, options: Options, learnt: Set[str] = frozenset()) -> holdout.Candidates:
        """What decides where each training example may go."""
        whole = self.splits["train"]
        entries = entries_of(whole)
        rows = self.listing.by_split()["train"]
        groups = [row.group or k for k, row in enumerate(rows)]
        strata = self.targets.strata(tallies_of(whole))
        if self.targets.are_numbers and len(set(groups)) < _GROUPS_PER_BAND * (strata.max() + 1):
            strata = np.zeros_like(strata)  # A band of a few patients' ages could spare none.
        return holdout.Candidates(
            strata=strata,
            groups=groups,
            copies=[entry.decoded or entry.identity for entry in entries],
            folds=[row.fold for row in rows],
            is_free=np.array([not learnt or learnt.isdisjoint(x.digests) for x in entries]),
            places=_natural_places(rows) if self._holds_out_runs(options) else None,
            in_order=self.listing.holds_out_in_order,
        )

    def divided(self, candidates: holdout.Candidates, options: Options) -> Dataset:
        """Hold out the splits that the source lacks, from some candidates."""
        notes = list(self.listing.notes)
        whole = self.splits["train"]
        for name in ("validation", "test"):
            if name in self.splits and getattr(options, f"{name}_share") is not None:
                notes.append(f"{name}_share has no effect: the data has its own {name} split.")
        if options.fold and "test" in self.splits:
            notes.append("The folds are made of the training split. The test split is left out.")
        held = {
            name: subset(whole, part.rows, part.origin or whole.origin)
            for name, part in holdout.plan(self.splits, candidates, options).items()
        }
        splits = {**self.splits, **held}
        if self._holds_out_runs(options):
            splits["train"] = _without_copies(splits, self.targets, notes)
        return self.dataset(splits, options, notes)

    def _holds_out_runs(self, options: Options) -> bool:
        return (options.holdout or self.listing.holdout) == "runs"

    def dataset(
        self, splits: Mapping[str, Split], options: Options, notes: Sequence[str]
    ) -> Dataset:
        """A data set of some splits. Any that is missing is empty."""
        empty = subset(next(iter(splits.values())), np.arange(0), "none")
        whole: Any = {name: splits.get(name, empty) for name in SPLITS}
        sizes = {name: len(x) for name, x in self.splits.items()}
        targets = self.targets if options.run else self.targets.fitted_to(whole["train"].labels)
        metadata = Metadata(
            targets, self.fingerprint, options, self.listing, sizes=sizes, divide=self.divide
        )
        return Dataset(
            class_names=self.targets.names,
            preprocessing=self.preprocessing,
            notes=(*notes, *_copies(whole)),
            metadata=metadata,
            **whole,
        )


def _natural_places(rows: Sequence[Row]) -> np.ndarray:
    """Each row's place, if files are sorted so that frame_9 comes before frame_10."""

    def key(k: int) -> list[str | int]:
        files = rows[k].example.files
        parts = re.split(r"(\d+)", str(files[0]) if files else "")
        return [int(x) if n % 2 else x for n, x in enumerate(parts)]

    return np.argsort(sorted(range(len(rows)), key=key))


def _without_copies(splits: Mapping[str, Split], targets: Targets, notes: list[str]) -> Split:
    """The training split without what is held out too, unless a class would have nothing left."""
    train = splits["train"]
    held = (entries_of(x) for name, x in splits.items() if name != "train")
    digests = {digest for entries in held for entry in entries for digest in entry.digests}
    kept = np.flatnonzero([digests.isdisjoint(entry.digests) for entry in entries_of(train)])
    before, after = (targets.counts(tallies_of(train)[rows]) for rows in (slice(None), kept))
    if len(kept) == len(train) or (after[before > 0] == 0).any():
        return train
    notes.append(
        f"Left out {len(train) - len(kept):,} training examples that are copies of held-out ones."
    )
    return subset(train, kept, train.origin)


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
                f"{len(copies):,} {second} examples are duplicates of {first} examples, which "
                f"flatters the {second} score: {copies[0][0]} is a copy of {copies[0][1]}."
            )
    return notes


def assemble(listing: Listing, options: Options) -> Dataset:
    """Check every example, and hold out the splits that the source lacks."""
    groups = {name: {row.group for row in rows} for name, rows in listing.by_split().items()}
    if "train" not in groups:
        raise InputError(f"The data has no training split, only: {', '.join(groups)}.")
    are_given = options.group_column or options.group_pattern
    for first, second in itertools.combinations(groups, 2):
        shared = sorted(filter(None, groups[first] & groups[second]))
        text = f"The groups {listed(shared)} are in both the {first} and the {second} split."
        if shared and are_given:
            raise InputError(
                f"{text} Have new splits made, with --split-column none or from the training "
                "folder alone, or give --group-column none."
            )
        listing = listing.noting(text) if shared else listing
    return gather(listing, options).divide(options)


def gather(listing: Listing, options: Options) -> SourceSplits:
    """Read a source's own splits, in the terms of a run or else in their own."""
    run = options.run
    task = options.task or listing.read.get("task", "segmentation" if listing.has_masks else None)
    kind = KINDS[task] if task and not run else options.kind
    if kind.are_masks != listing.has_masks:
        needs = "needs masks. Name them with --masks" if kind.are_masks else "takes no masks"
        raise InputError(f"This task {needs}.")
    rows = listing.by_split()
    examples = {name: [row.example for row in each] for name, each in rows.items()}
    recipe = run.preprocessing if run else choose_size(listing, options, kind)
    surveys = {
        name: survey(each, recipe, options.decoder, f"Reading the {name} split" * options.progress)
        for name, each in examples.items()
    }

    def loaders_for(recipe: Preprocessing) -> dict[str, Loader]:
        return {x: Loader(examples[x], recipe, options.decoder, surveys[x].decoded) for x in rows}

    if run is None:
        recipe = choose_scale(recipe, listing, surveys, options)
        learnt = kind.learn(listing, loaders_for(recipe), options)
        recipe = choose_windows(loaders_for(recipe)["train"], learnt, options)
    else:
        learnt = FittedTargets(
            run.targets, run.targets.encode(listing, loaders_for(recipe), options)
        )
    loaders = loaders_for(recipe)

    notes = notes_on([*itertools.chain(*examples.values())], surveys.values(), recipe)
    if run or options.image_size:
        notes.pop("resized", None)
    if run or options.pixel_range or recipe.scale_each:
        notes.pop("outlier", None)
    # Run folders store this fingerprint: a change to it would stop them from resuming.
    digest = hashlib.sha256(json.dumps(list(learnt.targets.names)).encode())
    splits = {}
    for name in sorted(rows):
        labels, masks = learnt.encoded[name]
        digest.update(f"{name}{surveys[name].checksum}".encode() + labels.tobytes())
        if rows[name][0].group and not listing.holds_out_in_order:
            digest.update(json.dumps([row.group for row in rows[name]]).encode())
        entries = _entries(rows[name], surveys[name])
        sources = [
            x.files[0] if x.item is None else y.row
            for x, y in zip(examples[name], entries, strict=True)
        ]
        read = masks.fixed_crops if masks and recipe.tiles else loaders[name]
        origin = listing.origins.get(name, "as given")
        windows = Windows.of(loaders[name])
        splits[name] = Split(labels, read, None, sources, origin, entries, masks, windows)
    listing = listing.noting(*notes.values(), *learnt.notes)
    extents = [extent for x in surveys.values() for extent in x.extents]
    return SourceSplits(listing, learnt.targets, recipe, splits, digest.hexdigest(), extents)


def _entries(rows: Sequence[Row], found: Survey) -> list[Entry]:
    entries = []
    for k, (row, identity, digest) in enumerate(
        zip(rows, found.identities, found.digests, strict=True)
    ):
        file, *others = map(str, row.example.files) if row.example.item is None else [None]
        target = tuple(map(str, row.mask.files)) if row.mask and file else row.label
        decoded = None if digest == identity else digest
        place = row.place or (row.split, k)
        entries.append(Entry(*place, file, target, row.group, identity, decoded, (*others,)))
    return entries
