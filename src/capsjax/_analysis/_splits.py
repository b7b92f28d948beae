"""The examples to measure a run on."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

from capsjax._errors import InputError
from capsjax._runs import Run, StoredData, data_of, spec_of
from capsjax._text import warn
from capsjax.data import Dataset, Split, load
from capsjax.data._internal import (
    SPLITS,
    ChangedError,
    ColumnError,
    Manifest,
    Options,
    Source,
    about,
    find,
    gather,
    load_with,
    make_options,
)

SplitName = Literal["train", "validation", "test"]


class Chosen(NamedTuple):
    """Examples in a run's terms, and the identities of those that it has learnt from, if known."""

    split: Split
    trained_on: Collection[str] | None
    is_own: bool = False  # Whether they are one of the run's own splits.


def examples_for(run: Run, given: Source, split: SplitName, columns: Mapping[str, Any]) -> Chosen:
    """A split of the run's own data, or of other data."""
    if split not in SPLITS:
        raise InputError(f"split must be train, validation or test, but is {split!r}.")
    stored = dataclasses.replace(data_of(run), spec=spec_of(run))
    columns = {
        name: x
        for name, x in vars(make_options(**columns)).items()
        if columns.get(name) is not None
    }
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
        return _chosen(
            dataset, split, stored.listed(about(dataset).source), given.data is stored.dataset
        )

    source = stored.source(given)
    options = dataclasses.replace(stored.spec.reading, **columns)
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
    trained_on = None if manifest is None else manifest.trained_on
    return Chosen(_other_split(stored, source, options, split, columns), trained_on)


def _chosen(dataset: Dataset, split: str, manifest: Manifest | None, is_own: bool) -> Chosen:
    examples = getattr(dataset, split)
    if not len(examples):
        other = "validation" if split == "test" else "test"
        raise InputError(f"The run has no {split} split. Give --split {other}, or other --data.")
    return Chosen(examples, None if manifest is None else manifest.trained_on, is_own)


def _own(stored: StoredData, source: Source, split: str) -> Chosen:
    dataset = stored.open(source, [split])
    return _chosen(dataset, split, stored.manifest or Manifest.of(dataset), True)


def _perhaps_own(
    stored: StoredData, source: Source, options: Options, split: str, columns: Mapping[str, Any]
) -> Chosen:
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
        dataset = manifest.reopen(source, options, stored.spec.targets, [split], relabel=True)
    except ColumnError as error:
        raise ChangedError(str(error)) from None
    return _chosen(dataset, split, manifest, True)


def _in_terms_of(stored: StoredData, dataset: Dataset) -> Dataset:
    read = about(dataset)
    ours = stored.spec.preprocessing
    theirs = dataset.preprocessing
    is_alike = (
        theirs.pixel_type == ours.pixel_type or read.fingerprint == stored.spec.data.fingerprint
    )
    if (
        ours.is_array
        or (theirs.pixel_range != ours.pixel_range and is_alike)
        or (theirs.scale_each, theirs.pads) != (ours.scale_each, ours.pads)
    ):
        links_copies = stored.spec.data.options.links_copies
        dataset = load_with(
            read.source, dataclasses.replace(read.options, like=ours, links_copies=links_copies)
        )
    shape, expected = ((x.size, x.channels) for x in (dataset.preprocessing, ours))
    if dataset.class_names != stored.spec.targets.names or shape != expected:
        raise InputError(
            f"The data has the classes {list(dataset.class_names)[:12]} and images of {shape}, but "
            f"the run has {list(stored.spec.targets.names)[:12]} and {expected}."
        )
    return dataset


def _other_split(
    stored: StoredData, source: Source, options: Options, split: str, columns: Mapping[str, Any]
) -> Split:
    # With the run's own columns, as far as the table has them.
    names = ("split_column", "group_column", "group_pattern", "path_column", "label_column")
    for count in (0, 3, 5):
        dropped: Any = {name: None for name in names[:count] if name not in columns}
        try:
            found = find(source, dataclasses.replace(options, **dropped))
            break
        except ColumnError:
            if count == len(names):
                raise
    pool = gather(found, options, stored.spec.targets)
    for note in pool.found.notes:
        warn(note)
    if len(pool.splits) == 1:
        return next(iter(pool.splits.values()))
    if split not in pool.splits:
        raise InputError(f"The data has no {split} split. Choose one of: {', '.join(pool.splits)}.")
    return pool.splits[split]
