"""What `config.json` says of a run, and whether a command continues the run that it describes."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import capsjax
from capsjax._checks import InputError
from capsjax._runs import DATA_SETTINGS, Code, Network, Settings, describe_rule, task_of, traits_of
from capsjax._tasks import Batch
from capsjax.data import Dataset
from capsjax.routing import RULES
from capsjax.training._presets import preset_of, resolve
from capsjax.training._request import Request, as_json
from capsjax.training._start import backbone_depth, trained_names
from capsjax.training._step import nested

_STATISTICS_IMAGES = 1000


def describe_run(request: Request, dataset: Dataset) -> tuple[dict[str, Any], Network]:
    """The content of `config.json`, as it will read back, and the network that it describes."""
    settings, code = resolve(request.settings, request.code, dataset), request.code
    if code.routing:
        settings = dataclasses.replace(settings, routing=None)
    options = {name: getattr(dataset._options, name) for name in (*DATA_SETTINGS, "fold")}
    labels = dataset.train.labels
    counts = set(labels.sum(-1).tolist()) if dataset.multi_label else {1}
    config = {
        "capsjax_version": capsjax.__version__,
        "requested": request.as_stored(),
        "settings": dataclasses.asdict(settings),
        "model": _describe_model(request, settings, dataset),
        "class_weights": _class_weights(settings, dataset),
        "data": request.where()
        | {
            "options": {name: x for name, x in options.items() if x is not None},
            "fingerprint": dataset._fingerprint,
            "multi_label": dataset.multi_label,
            "labels_per_image": counts.pop() if len(counts) == 1 else None,
            "mask_values": dataset._masks,
        },
        "class_names": dataset.class_names,
        "preprocessing": dataclasses.asdict(dataset.preprocessing),
    }
    network = Network(config := as_json(config), code)
    if code.model:
        config["model"] |= {
            "class": type(network.template).__name__,
            "traits": traits_of(network.template),
        }
    return config | {"own": probe(config, network, code, dataset)}, network


def choose_rule(request: Request, settings: Settings) -> Any:
    """The rule of a preset's routed layers; None if it has none."""
    if given := request.rule or request.code.routing:
        return given
    if settings.routing is None:
        return None
    before = request.parent and request.parent._config["model"].get("routing")
    is_kept = before and before["name"] == settings.routing and request.given.routing is None
    rule = RULES[settings.routing](**(before["options"] if before and is_kept else {}))
    if settings.iterations is None:
        return rule
    if not hasattr(rule, "iterations"):
        raise InputError(f"{settings.routing} routing does not iterate. Leave iterations out.")
    return dataclasses.replace(rule, iterations=settings.iterations)


def _describe_model(request: Request, settings: Settings, dataset: Dataset) -> dict[str, Any]:
    """Spell out a network's options, so that it can be rebuilt after the defaults change."""
    if request.code.model:
        return {"network": None}
    preset, before = preset_of(settings), request.parent._config["model"] if request.parent else {}
    names = ("channels", "types", "depth", "width", "head", "coordinate_addition", "dtype")
    options = {name: value for name in names if (value := getattr(settings, name)) is not None}
    found: dict[str, Any] = {"network": preset.network, "options": options}
    if preset.network == "CapsNet":
        (options["types"],) = options["types"]
    elif preset.network == "CNN":
        options["multi_label"] = dataset.multi_label
    elif settings.backbone is not None:
        is_kept = "backbone" in request.inherited and request.given.backbone is None
        options["depth"] = (
            before["options"]["depth"] if is_kept else backbone_depth(settings.backbone)
        )
    if (rule := choose_rule(request, settings)) is not None:
        found["routing"] = describe_rule(rule)
        options |= {} if preset.segments else {"decoder": bool(settings.reconstruction_weight)}
    if settings.standardize:
        statistics = before.get("standardize")  # Its weights expect them.
        if not statistics or len(statistics[0]) != dataset.preprocessing.channels:
            statistics = _statistics(dataset)
        found["standardize"] = statistics
    return found


def _statistics(dataset: Dataset) -> list[list[float]]:
    rows = np.arange(0, len(dataset.train), len(dataset.train) // _STATISTICS_IMAGES + 1)
    parts = map(dataset.train.images, np.array_split(rows, math.ceil(len(rows) / 16)))
    sums = sum(np.stack([x, x**2]).mean((2, 3), dtype=float).sum(1) for x in parts)
    mean, square = np.asarray(sums) / len(rows)
    return np.round([mean, np.sqrt(np.maximum(square - mean**2, 1e-4))], 4).tolist()


def _class_weights(settings: Settings, dataset: Dataset) -> Any:
    weights, classes = settings.class_weights, len(dataset.class_names)
    if weights == "balanced":  # As in scikit-learn: the mean over the examples is 1.
        counts = dataset.train._counts(classes)
        return (counts.sum() / classes / np.maximum(counts, 1)).tolist()
    if weights is not None and len(weights) != classes:
        raise InputError(
            f"class_weights has {len(weights)} numbers, but the data has the {classes} classes "
            f"{list(dataset.class_names)[:12]}."
        )
    return weights


def probe(
    config: Mapping[str, Any], network: Network, code: Code, dataset: Dataset
) -> dict[str, float]:
    """Check that a run's parts fit, and return a number for each that is code.

    Code is not stored, so these numbers are what shows that a run is resumed with other code.
    """
    task, settings, found = task_of(config, code.loss), config["settings"], {}
    for name, known in (("loss", task.losses), ("select_by", task.selectable)):
        if settings[name] not in (None, *known):
            raise InputError(
                f"For this data, {name} must be one of {', '.join(known)}, but is {settings[name]}."
            )
    labels = dataset.train.labels[[0, -1]]
    if code.model or code.loss:
        images = jax.ShapeDtypeStruct((2, *network.input_shape), jnp.float32)
        output = jax.eval_shape(lambda x, y: network.skeleton.fill(x)(y), network.shapes, images)
        axes = ("batch", "height", "width") if labels.ndim == 3 else ("batch",)
        task.check_output(output, dict(zip(axes, labels.shape, strict=False)))
        if settings["reconstruction_weight"] and not isinstance(
            getattr(network.template, "decoder", None), nnx.Module
        ):
            raise InputError(
                "reconstruction_weight needs a model whose attribute decoder is an nn.Decoder."
            )
    if code.loss:
        output = jax.tree.map(
            lambda x: np.linspace(0.1, 0.9, x.size, dtype=x.dtype).reshape(x.shape), output
        )
        plain = task_of({**config, "settings": settings | {"reconstruction_weight": 0}}, code.loss)
        found["loss"] = jax.jit(plain.loss)(None, output, Batch(None, labels), 0.0).sum()
    if code.optimizer:
        names = trained_names(network.template, settings["freeze"])
        shapes = {name: x for name, x in network.shapes.items() if name in names}
        found["optimizer"] = jax.jit(lambda: _first_moves(code.optimizer, shapes))()
    return {name: float(np.nan_to_num(x)) for name, x in found.items()}


def _first_moves(optimizer: Any, shapes: Mapping[str, Any]) -> jax.Array:
    """How far an optimiser moves the weights in its first steps, on made-up gradients."""
    params = nested({name: jnp.ones(x.shape, x.dtype) for name, x in shapes.items()})

    def step(state: Any, size: jax.Array) -> tuple[Any, Any]:
        grads = jax.tree.map(lambda x: x * size.astype(x.dtype), params)
        updates, state = optax.with_extra_args_support(optimizer).update(
            grads, state, params, value=size
        )
        return state, sum(jnp.abs(x).mean(dtype=jnp.float32) for x in jax.tree.leaves(updates))

    return jax.lax.scan(step, optimizer.init(params), 1 / jnp.arange(1.0, 9.0))[1].sum()


def refuse(changes: list[str], path: Path) -> None:
    """Refuse to continue a run in which something has changed."""
    if changes:
        longer = f" To train it for longer, add --init-from {path} too." * any(
            x.startswith("steps ") for x in changes
        )
        raise InputError(
            f"{path} holds another run: {'; '.join(changes)}. "
            f"Repeat its command to continue it, or choose another --out.{longer}"
        )


def changed_code(stored: Mapping[str, Any], code: Code) -> list[str]:
    """The parts that are a user's own in one run and not in the other."""
    rule = stored["model"].get("routing", {"name": ""})
    there = {"model": stored["model"]["network"] is None, "routing": rule["name"] is None}
    there |= {name: name in stored["own"] for name in ("optimizer", "loss")}
    return [
        f"it needs the {name}= that it was trained with, since a run stores no code"
        if was_own
        else f"it was trained without {name}="
        for name, was_own in there.items()
        if was_own != (getattr(code, name) is not None)
    ]


def changed_settings(
    stored: Mapping[str, Any], request: Request, dataset: Dataset | None
) -> list[str]:
    """The settings that differ; without a data set, those that say how to read one."""
    # The very same command continues with what was stored, even if a preset has changed since.
    if (asked := request.as_stored()) == stored["requested"]:
        return []
    settings = (
        request.filled if dataset is None else resolve(request.settings, request.code, dataset)
    )
    here, there = as_json(dataclasses.asdict(settings)), dict(stored["settings"])
    names = {*asked, *stored["requested"]}
    if dataset is None:
        names &= {*DATA_SETTINGS, "folds", "init_from"}
        if here["image_size"] in (None, stored["preprocessing"]["size"]) and (
            here["image_size"] or isinstance(request.data, Dataset)
        ):
            names -= {"image_size"}
    else:
        names = (names - set(DATA_SETTINGS)) | ({"steps"} if "epochs" in names else set())
        if "routing_options" in names and (rule := choose_rule(request, settings)):
            here["routing_options"] = as_json(describe_rule(rule)["options"])
            there["routing_options"] = stored["model"].get("routing", {}).get("options")
    changed = [name for name in here if name in names and there.get(name) != here[name]]
    return [f"{name} is {there.get(name)} there and {here[name]} here" for name in changed]


def changed_data(stored: Mapping[str, Any], dataset: Dataset) -> list[str]:
    """How a data set differs from a stored run's."""
    if stored["data"]["fingerprint"] != dataset._fingerprint:
        return [f"the data differs from the {stored['data']['name'] or 'arrays'} it had"]
    there, here = stored["preprocessing"], as_json(dataclasses.asdict(dataset.preprocessing))
    if any(there[name] != here[name] for name in there):
        return ["the preprocessing differs"]
    names, options = ("validation_share", "test_share", "fold"), stored["data"]["options"]
    return [
        f"{x} differs" for x in names if options.get(x) != as_json(getattr(dataset._options, x))
    ]


def changed_probes(stored: Mapping[str, Any], found: Mapping[str, float]) -> list[str]:
    """The parts that are code, and act otherwise than they did."""
    changed = (x for x in found if not math.isclose(found[x], stored["own"][x], rel_tol=0.01))
    return [f"its {name}= acted otherwise than this one" for name in changed]
