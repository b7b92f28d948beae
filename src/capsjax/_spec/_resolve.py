"""From what `train` was asked for to a `RunSpec`."""

import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any, Self, cast

import jax.numpy as jnp
import numpy as np

import capsjax
from capsjax._errors import InputError
from capsjax._settings import OWN_MODEL, PRESETS, Resolved, given_in, settings_from
from capsjax._spec._code import Code, describe_rule
from capsjax._spec._fill import blueprint_of, inherited_from, resolve_settings
from capsjax._spec._spec import DataSpec, ModelSpec, RuleSpec, RunSpec
from capsjax._tasks import AnyTargets
from capsjax.data import Dataset
from capsjax.data._augment import network_input
from capsjax.data._dataset import tallies_of
from capsjax.data._source import Source
from capsjax.models._backbones import kind_of_backbone
from capsjax.routing import RULES

_STATISTICS_IMAGES = 1000


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments that decide a run's result. The source's data may be None or a `Dataset`."""

    given: Mapping[str, Any]
    code: Code
    source: Source

    @classmethod
    def of(cls, source: Source, settings: Mapping[str, Any], **code: Any) -> Self:
        """Check the settings, and tell those that are code from those that can be stored."""
        settings = dict(settings)
        if callable(settings.get("loss")):
            code["loss"] = settings.pop("loss")
        if not isinstance(settings.get("routing"), str | None):
            code["routing"] = settings["routing"]
            settings["routing"] = describe_rule(code["routing"]).name
            if settings.get("iterations") is not None:
                raise InputError(
                    "Give iterations to the rule itself, as in nn.EMRouting(iterations=2)."
                )
        return cls(given_in(settings_from(settings)), Code(**code), source)


def resolve(request: Request, dataset: Dataset, parent: RunSpec | None = None) -> RunSpec:
    """The run that a request describes, with nothing yet noted of a user's code."""
    given = request.given
    code = request.code
    metadata = dataset.metadata
    inherited = {} if parent is None else inherited_from(parent, given, code)
    settings = resolve_settings(given, inherited, code, dataset)
    required = _required(request, inherited, settings, dataset)
    model = _model(request, settings, dataset, parent.model if parent else None)
    if model.has_own_rule:
        settings = dataclasses.replace(settings, routing=None)
    data = metadata.source.data
    is_loaded = isinstance(request.source.data, Dataset)
    name = os.fspath(data) if isinstance(data, str | os.PathLike) and not is_loaded else None
    preprocessing = dataset.preprocessing
    if code.model and preprocessing.pixel_type == "integer":  # They may be ids, with no units.
        preprocessing = dataclasses.replace(preprocessing, levels=None)
    preset = PRESETS[settings.preset] if settings.preset else OWN_MODEL
    return RunSpec(
        capsjax_version=capsjax.__version__,
        requested=given,
        required=required,
        settings=settings,
        model=model,
        data=DataSpec(
            name=name,
            place=(request.source if is_loaded else metadata.source).place,
            options=dataclasses.replace(metadata.options, run=None, progress=True),
            layout=metadata.listing.layout,
            fingerprint=metadata.fingerprint,
        ),
        targets=cast(AnyTargets, metadata.targets),
        class_weights=_class_weights(settings, dataset),
        preprocessing=preprocessing,
        own={},
        muon_moves_convolutions=preset.muon_moves_convolutions,
    )


def _required(
    request: Request, inherited: Mapping[str, Any], settings: Resolved, dataset: Dataset
) -> tuple[str, ...]:
    """The given settings without which the run would be another."""
    names = []
    for name in request.given:
        others = {key: x for key, x in request.given.items() if key != name}
        try:
            if resolve_settings(others, inherited, request.code, dataset) == settings:
                continue
        except InputError:
            pass  # The others depend on it.
        names.append(name)
    return tuple(names)


def _model(
    request: Request, settings: Resolved, dataset: Dataset, parent: ModelSpec | None
) -> ModelSpec:
    """Spell out a network's options, so that it can be rebuilt after the defaults change."""
    if request.code.model:
        return ModelSpec(network=None)
    blueprint = blueprint_of(settings.preset)
    parent = parent or ModelSpec(network=None)
    values = vars(settings) | {
        "routing": None,
        "any_size": dataset.preprocessing.is_array,
        # On a volume, SegCaps's window of 3 has as many cells as the paper's has on a picture.
        "window": 3 if len(dataset.preprocessing.size) == 3 else None,
        "sample_rate": dataset.preprocessing.sample_rate,
        "multi_label": dataset.multi_label,
        "decoder": bool(settings.reconstruction_weight),
    }
    if settings.backbone is not None:
        is_kept = "backbone" not in request.given and "backbone" in parent.options
        values["backbone"] = (
            parent.options["backbone"] if is_kept else kind_of_backbone(settings.backbone)
        )
    statistics = parent.standardize if settings.standardize else None  # Its weights expect them.
    if settings.standardize and (
        not statistics or len(statistics[0]) != dataset.preprocessing.channels
    ):
        statistics = _statistics(dataset)
    return ModelSpec(
        network=blueprint.network.__name__,
        options=blueprint.options(values),
        routing=_rule(request, settings, parent.routing),
        standardize=statistics,
    )


def _rule(request: Request, settings: Resolved, inherited: RuleSpec | None) -> RuleSpec | None:
    if request.code.routing:
        return describe_rule(request.code.routing)
    if settings.routing is None:
        return None
    options: dict[str, Any] = {}
    if inherited and inherited.name == settings.routing and "routing" not in request.given:
        options.update(inherited.options)
    if settings.iterations is not None:
        if not hasattr(RULES[settings.routing], "iterations"):
            raise InputError(f"{settings.routing} routing does not iterate. Leave iterations out.")
        options["iterations"] = settings.iterations
    return describe_rule(RULES[settings.routing](**options))


def _statistics(dataset: Dataset) -> tuple[tuple[float, ...], ...]:
    rows = np.arange(0, len(dataset.train), len(dataset.train) // _STATISTICS_IMAGES + 1)
    parts = map(dataset.train.images, np.array_split(rows, math.ceil(len(rows) / 16)))
    preprocessing = dataset.preprocessing
    sums = np.zeros((3, preprocessing.channels))
    for part in parts:
        if preprocessing.scale_each:
            part = np.asarray(network_input(jnp.asarray(part), preprocessing))
        values = np.asarray(part, float).reshape(-1, preprocessing.channels)
        sums += np.isfinite(values).sum(0), np.nansum(values, 0), np.nansum(values**2, 0)
    mean, square = sums[1:] / sums[0]
    variance = square - mean**2
    if preprocessing.is_array:  # In any units.
        return tuple(mean.tolist()), tuple(np.sqrt(np.where(variance > 0, variance, 1)).tolist())
    return tuple(map(tuple, np.round([mean, np.sqrt(variance.clip(min=1e-4))], 4).tolist()))


def _class_weights(settings: Resolved, dataset: Dataset) -> tuple[float, ...] | None:
    weights = settings.class_weights
    classes = len(dataset.class_names)
    if isinstance(weights, str):  # "balanced", as in scikit-learn: the mean over the examples is 1.
        counts = dataset.metadata.targets.counts(tallies_of(dataset.train))
        return tuple((counts.sum() / classes / np.maximum(counts, 1)).tolist())
    if weights is not None and len(weights) != classes:
        raise InputError(
            f"class_weights has {len(weights)} numbers, but the data has the {classes} classes "
            f"{list(dataset.class_names)[:12]}."
        )
    return weights
