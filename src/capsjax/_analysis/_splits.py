"""The examples to measure a run on."""

import contextlib
import dataclasses
from collections.abc import Container, Mapping, Sequence
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from capsjax._errors import InputError
from capsjax._runs import Run, StoredData, data_of, reading_of, spec_of, terms_of
from capsjax._tasks import AnyTargets
from capsjax._text import warn
from capsjax.data import Dataset, Split, load
from capsjax.data._assemble import gather
from capsjax.data._cells import ColumnError
from capsjax.data._dataset import entries_of, subset
from capsjax.data._listing import SPLITS, Listing
from capsjax.data._load import find, load_with
from capsjax.data._manifest import ChangedError, Manifest
from capsjax.data._options import Options, make_options
from capsjax.data._preprocessing import check_levels, with_range
from capsjax.data._source import Source
from capsjax.data._sources._archives import removed_if_refused

SplitName = Literal["train", "validation", "test"]


class ChosenExamples(NamedTuple):
    """Examples in a run's terms, and its own list of examples, if that is known."""

    split: Split
    manifest: Manifest | None
    is_own: bool = False  # Whether they are one of the run's own splits.


def examples_for(
    run: Run,
    given: Source,
    split: SplitName,
    columns: Mapping[str, Any],
    pixel_range: Sequence[float] | None = None,
) -> ChosenExamples:
    """A split of the run's own data, or of other data."""
    if split not in SPLITS:
        raise InputError(f"split must be train, validation or test, but is {split!r}.")
    recipe = with_range(run.preprocessing, pixel_range)
    spec = dataclasses.replace(spec_of(run), preprocessing=recipe)
    stored = dataclasses.replace(data_of(run), spec=spec)
    checked = make_options(**columns)
    columns = {name: getattr(checked, name) for name, x in columns.items() if x is not None}
    relabels = bool(columns) or given.masks is not None
    if given.data is None and given.data_dir is None and stored.is_pretrained:
        # The part of MNIST that needs no download.
        given = dataclasses.replace(given, data="sample" if relabels else load())
    if given.data is None and stored.dataset is not None:
        given = dataclasses.replace(given, data=stored.dataset)
    if isinstance(given.data, Dataset):
        if relabels or given.data_dir is not None:
            raise InputError(
                "For a loaded data set, give masks, columns and data_dir to capsjax.data.load."
            )
        dataset = _in_terms_of(stored, given.data)
        manifest = stored.listed(dataset.metadata.source)
        return _chosen(dataset, split, manifest, given.data is stored.dataset)

    source = stored.source(given)
    options = dataclasses.replace(reading_of(stored.spec), **columns)
    try:
        if given.data is None and not relabels:
            return _own(stored, source, split)
        return _perhaps_own(stored, source, options, split, columns)
    except ChangedError as error:
        if given.data is None and not relabels:
            raise InputError(
                f"{source.data} has changed since {run.path} was trained on it: {error}. Name the "
                "examples to use, or the data's new place, with --data."
            ) from None
    manifest = stored.listed()
    if source.is_generated:
        return _chosen(_in_terms_of(stored, load_with(source, options)), split, manifest, False)
    with removed_if_refused(source.data):
        return ChosenExamples(_other_split(source, options, split, columns), manifest)


def only_unseen(chosen: Sequence[ChosenExamples]) -> tuple[Split, list[str]]:
    """Other data without what any of some runs has learnt from, if that leaves anything."""
    split = chosen[0].split
    marks = [x.manifest.seen_in(split) for x in chosen if x.manifest and entries_of(split)]
    is_copy = np.any([x.examples for x in marks], 0)
    is_related = np.any([x.groups for x in marks], 0) & ~is_copy
    # New data may number its patients as the training data did, so that all of them match.
    is_seen = is_copy if (is_copy | is_related).all() else is_copy | is_related
    if is_seen.all() or not is_seen.any():
        return split, []
    note = (
        f"The figures leave out {is_seen.sum():,} of the {len(split):,} examples: the weights were "
        f"trained on {is_copy.sum():,} of them"
    )
    note += "." if (is_seen == is_copy).all() else ", and on the groups of the rest."
    return subset(split, np.flatnonzero(~is_seen), split.origin), [note]


def _chosen(
    dataset: Dataset, split: str, manifest: Manifest | None, is_own: bool
) -> ChosenExamples:
    examples = getattr(dataset, split)
    if not len(examples):
        other = "validation" if split == "test" else "test"
        raise InputError(f"The run has no {split} split. Give --split {other}, or other --data.")
    return ChosenExamples(examples, manifest, is_own)


def _own(stored: StoredData, source: Source, split: str) -> ChosenExamples:
    dataset = stored.open(source, [split])
    return _chosen(dataset, split, stored.manifest or Manifest.of(dataset), True)


def _perhaps_own(
    stored: StoredData, source: Source, options: Options, split: str, columns: Mapping[str, Any]
) -> ChosenExamples:
    """The training data keeps the run's splits, also in another place or with other targets."""
    if "split_column" in columns:
        raise ChangedError("other splits were asked for")
    relabels = bool(columns) or source.masks is not None
    if not relabels and (stored.manifest is None or stored.manifest.lists(source)):
        return _own(stored, source, split)
    manifest = stored.listed(source)
    if manifest is None:
        raise ChangedError("its examples are not known")
    try:
        dataset = manifest.reopen(source, options, [split], relabel=True)
    except ColumnError as error:
        raise ChangedError(str(error)) from None
    return _chosen(dataset, split, manifest, True)


def _in_terms_of(stored: StoredData, dataset: Dataset) -> Dataset:
    metadata = dataset.metadata
    targets = cast(AnyTargets, metadata.targets)
    ours = stored.spec.preprocessing
    theirs = dataset.preprocessing
    is_alike = (
        theirs.pixel_type == ours.pixel_type or metadata.fingerprint == stored.spec.data.fingerprint
    )
    if (
        ours.is_array
        or (theirs.pixel_range != ours.pixel_range and is_alike)
        or (theirs.scale_each, theirs.pads) != (ours.scale_each, ours.pads)
    ):
        terms = terms_of(dataclasses.replace(stored.spec, targets=targets))
        dataset = load_with(metadata.source, dataclasses.replace(metadata.options, run=terms))
    shape, expected = ((x.size, x.channels) for x in (dataset.preprocessing, ours))
    if dataset.class_names != stored.spec.targets.names or shape != expected:
        raise InputError(
            f"The data has the classes {list(dataset.class_names)[:12]} and images of {shape}, but "
            f"the run has {list(stored.spec.targets.names)[:12]} and {expected}."
        )
    return dataset


def _other_split(source: Source, options: Options, split: str, columns: Mapping[str, Any]) -> Split:
    source_splits = gather(_find_with_own_columns(source, options, columns), options)
    check_levels(source_splits.extents, source_splits.preprocessing)
    for note in source_splits.listing.notes:
        warn(note)
    if len(source_splits.splits) == 1:
        return next(iter(source_splits.splits.values()))
    if split not in source_splits.splits:
        raise InputError(
            f"The data has no {split} split. Choose one of: {', '.join(source_splits.splits)}."
        )
    return source_splits.splits[split]


def _find_with_own_columns(source: Source, options: Options, given: Container[str]) -> Listing:
    """List other data with the run's own columns and patterns, as far as it has them."""
    of_splits = ("split_column", "group_column", "group_pattern")
    for names in (of_splits, ("path_column", "label_column", "label_pattern")):
        with contextlib.suppress(ColumnError):
            return find(source, options)
        dropped: dict[str, Any] = {name: None for name in names if name not in given}
        options = dataclasses.replace(options, **dropped)
    return find(source, options)
