"""A new run's spec, data and network, made from a request."""

import contextlib
import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from capsjax._errors import InputError
from capsjax._runs import Run, RunNetwork, data_of, load_run, open_folder, spec_of
from capsjax._spec import (
    DATA_SETTINGS,
    SPLIT_SETTINGS,
    Request,
    Resolved,
    RunSpec,
    blueprint_of,
    fill,
    inherited_from,
    options_of,
    resolve,
)
from capsjax.data import Dataset
from capsjax.data._cells import ColumnError
from capsjax.data._dataset import entries_of, with_metadata
from capsjax.data._load import load_with, refuse_idle_shares
from capsjax.data._manifest import ChangedError, Manifest
from capsjax.data._options import Options
from capsjax.data._source import Source
from capsjax.training._probe import check_parts, probe

_ENLARGED_SIDE = 28
_SIZES = {"image_size", "crop_size"}


class Plan(NamedTuple):
    """A run's spec, data, network and manifest."""

    spec: RunSpec
    dataset: Dataset
    network: RunNetwork
    manifest: Manifest


def open_parent(request: Request) -> Run | None:
    """The run of `init_from`."""
    path = request.given.get("init_from")
    if path is None:
        return None
    stored = open_folder(path).read_spec().model
    model = request.code.model if stored.network is None else None
    return load_run(
        path, model=model, routing=request.code.routing if stored.has_own_rule else None
    )


def early_settings(
    request: Request, parent: Run | None, dataset: Dataset | None = None
) -> Resolved:
    """The settings as far as they are known before the data is."""
    inherited = inherited_from(spec_of(parent), request.given, request.code) if parent else {}
    loaded = dataset or request.source.data
    if isinstance(loaded, Dataset):
        task = loaded.metadata.targets.task
    else:
        task = request.given.get("task", request.source.task)
    return fill(request.given, inherited, request.code, task)


def load_data(
    request: Request, parent: Run | None, progress: bool
) -> tuple[Dataset, Collection[str]]:
    """The data set, and the identities of the examples that the first weights have learnt from."""
    settings = early_settings(request, parent)
    source = request.source
    options = dataclasses.replace(options_of(settings), progress=progress)
    if request.code.model and options.scale_each is None:
        options = dataclasses.replace(options, scale_each=False)
    if parent and options.task is None and source.masks is None:
        options = dataclasses.replace(options, task=spec_of(parent).data.options.task)
    if not request.code.model:
        blueprint = blueprint_of(settings.preset)
        options = dataclasses.replace(options, pads=blueprint.takes_squares)
        if blueprint.takes_points and not source.is_named:
            options = dataclasses.replace(options, axes=options.axes or "npc")
    source = dataclasses.replace(source, seed=settings.seed)
    learnt: Collection[str] = ()
    if isinstance(source.data, Dataset):
        dataset = _as_given(request, source.data)
        metadata = dataset.metadata
        if options.pads and not metadata.options.pads:
            dataset = load_with(metadata.source, dataclasses.replace(metadata.options, pads=True))
        manifest = parent and data_of(parent).listed(dataset.metadata.source)
        learnt = manifest.trained_on if manifest else ()
    elif parent is None:
        source = dataclasses.replace(source, data="sample") if source.data is None else source
        dataset = load_with(source, options)
    else:
        dataset, learnt = _after_parent(request, parent, source, options)
    refuse_idle_shares(dataset, request.given)
    return _large_enough(request, early_settings(request, parent, dataset), dataset), learnt


def _as_given(request: Request, dataset: Dataset) -> Dataset:
    own = dataclasses.replace(dataset.metadata.options, image_size=dataset.preprocessing.size)
    names = [x for x in DATA_SETTINGS if request.given.get(x) not in (None, getattr(own, x))]
    names += [x for x in ("data_dir", "masks") if getattr(request.source, x) is not None]
    if names:
        raise InputError(f"For a loaded data set, give {' and '.join(names)} to capsjax.data.load.")
    return dataset


def _after_parent(
    request: Request, parent: Run, source: Source, options: Options
) -> tuple[Dataset, Collection[str]]:
    """The parent's examples keep their splits. Of others, none that it has learnt is held out."""
    stored = data_of(parent)
    given = request.given
    if source.data is None and stored.is_pretrained:
        source = dataclasses.replace(source, data="sample")
    elif source.data is None:
        source = stored.source(source)
    options = _at_parents_size(request, parent, options)
    before = stored.spec.data.options
    manifest = stored.listed(source)
    unnamed = {x: getattr(before, x) for x in DATA_SETTINGS if x not in given and x not in _SIZES}
    as_parent = dataclasses.replace(options, **unnamed)
    resplits = "folds" in given or any(
        given.get(x) not in (None, getattr(before, x)) for x in SPLIT_SETTINGS
    )
    keeps_splits = not resplits and not stored.is_pretrained
    if manifest is not None and keeps_splits and not source.is_generated:
        names_data = request.source.data is not None or request.source.masks is not None
        names_labels = not given.keys().isdisjoint({"path_column", "label_column", "label_pattern"})
        same = dataclasses.replace(as_parent, fold=before.fold)
        if not same.pixel_range and not parent.preprocessing.scale_each:
            same = dataclasses.replace(same, pixel_range=parent.preprocessing.pixel_range)
        with contextlib.suppress(ChangedError, ColumnError):
            dataset = manifest.reopen(source, same, relabel=names_data or names_labels)
            return dataset, manifest.trained_on
    if stored.place.data is not None and source.place.data == stored.place.data:
        options = as_parent
    dataset = load_with(source, options)
    learnt = manifest.trained_on if manifest else set[str]()
    divide = dataset.metadata.divide
    if divide is not None and learnt and keeps_splits:
        dataset = with_metadata(divide(options, learnt), source=source)
    return dataset, learnt


def _at_parents_size(request: Request, parent: Run, options: Options) -> Options:
    """The same network keeps its size of picture, unless another is asked for."""
    stored = parent.preprocessing
    is_same_network = request.given.get("preset") in (None, parent.settings.preset)
    if request.given.keys() & _SIZES or request.code.model or not is_same_network:
        return options
    if stored.crop or stored.is_array:
        return options
    if stored.tiles:
        return dataclasses.replace(options, crop_size=stored.size[0])
    return dataclasses.replace(options, image_size=stored.size)


def _large_enough(request: Request, settings: Resolved, dataset: Dataset) -> Dataset:
    metadata = dataset.metadata
    preprocessing = dataset.preprocessing
    size = preprocessing.size
    keeps_size = metadata.options.image_size or preprocessing.is_array or preprocessing.tiles
    if request.code.model or keeps_size or min(size) >= blueprint_of(settings.preset).least_side:
        return dataset
    enlarged = tuple(min(512, round(side * _ENLARGED_SIDE / min(size))) for side in size)
    dataset = load_with(metadata.source, dataclasses.replace(metadata.options, image_size=enlarged))
    note = f"The images are enlarged from {size[0]}x{size[1]}, which is too small for the network."
    return dataclasses.replace(dataset, notes=(*dataset.notes, note))


def new_plan(
    request: Request, parent: Run | None, dataset: Dataset, learnt: Collection[str]
) -> Plan:
    """Describe a run, and check that its parts fit."""
    if parent is not None and not data_of(parent).is_pretrained:
        _refuse_leaks(parent, dataset, learnt)
    spec = resolve(request, dataset, spec_of(parent) if parent else None)
    network = RunNetwork(spec, request.code)
    check_parts(spec, network, request)
    spec = dataclasses.replace(
        network.with_code_noted(), own=probe(spec, network, request.code, dataset)
    )
    before = parent and data_of(parent).manifest
    return Plan(spec, dataset, network, Manifest.of(dataset, learnt, before.salt if before else ""))


def _refuse_leaks(parent: Run, dataset: Dataset, learnt: Collection[str]) -> None:
    # Copies of the data's own training images are its fault, and are noted with the figures.
    only_learnt = set(learnt).difference(*(entry.digests for entry in entries_of(dataset.train)))
    for name in ("test", "validation"):
        entries = entries_of(getattr(dataset, name))
        count = sum(bool(entry.digests & only_learnt) for entry in entries)
        if count:
            raise InputError(
                f"{parent.path} was trained on {count:,} of the {name} examples, so a run that "
                "starts from it would be measured on what it has learnt. Leave out --folds and "
                "any option that changes the splits, or give other data."
            )
