"""A network as plain data: the description in `config.json`, and its arrays by name."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from capsjax import models, nn
from capsjax.models._classifier import Classifier
from capsjax.nn._routed import _Routed
from capsjax.training._presets import PRESETS
from capsjax.training._settings import Settings

Arrays = dict[str, Array]

RULES: dict[str, Any] = {
    "uniform": nn.UniformRouting,
    "dynamic": nn.DynamicRouting,
    "em": nn.EMRouting,
    "variational-bayes": nn.VariationalBayesRouting,
    "self-attention": nn.SelfAttentionRouting,
    "inverted-attention": nn.InvertedAttentionRouting,
    "self": nn.SelfRouting,
}


def describe(settings: Settings, *, multi_label: bool) -> dict[str, Any]:
    """Spell out a network's options, so that it can be rebuilt after the defaults change."""
    network = PRESETS[str(settings.preset)][0]
    names = ("channels", "types", "head", "coordinate_addition", "dtype")
    options = {name: value for name in names if (value := getattr(settings, name)) is not None}
    if network == "CapsNet":
        (options["types"],) = options["types"]
    if settings.routing is None:
        return {"network": network, "options": options | {"multi_label": multi_label}}
    rule = RULES[settings.routing]()
    if settings.iterations is not None:
        if not hasattr(rule, "iterations"):
            raise ValueError(f"{settings.routing} routing does not iterate. Leave iterations out.")
        rule = dataclasses.replace(rule, iterations=settings.iterations)
    return {
        "network": network,
        "options": options | {"decoder": bool(settings.reconstruction_weight)},
        "routing": {"name": settings.routing, "options": dataclasses.asdict(rule)},
    }


def build(
    description: Mapping[str, Any], input_shape: tuple[int, ...], num_classes: int, seed: int = 0
) -> Classifier:
    """Make the network that `describe` spelt out."""
    options = dict(description["options"], dtype=jnp.dtype(description["options"]["dtype"]))
    if rule := description.get("routing"):
        options["routing"] = RULES[rule["name"]](**rule["options"])
    network = getattr(models, description["network"])
    return network(input_shape, num_classes, **options, rngs=nnx.Rngs(seed))


def _name(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))


def arrays_of(model: nnx.Module, kind: type = nnx.Variable) -> Arrays:
    """A network's variables of one kind, by names such as `primary/conv/kernel`."""
    state = nnx.to_flat_state(nnx.state(model, kind))
    return {_name(path): variable.get_value() for path, variable in state}


def vote_kernel_names(model: nnx.Module) -> set[str]:
    """The names, as in `arrays_of`, of the matrices that turn poses into votes."""
    layers = nnx.iter_modules(model)
    return {_name((*path, "kernel")) for path, layer in layers if isinstance(layer, _Routed)}


def with_arrays(model: Classifier, arrays: Mapping[str, Any]) -> Classifier:
    """A copy of a network, which may be abstract, with every variable taken from `arrays`."""
    graph, state = nnx.split(model)
    filled = [(path, x.replace(arrays[_name(path)])) for path, x in nnx.to_flat_state(state)]
    return nnx.merge(graph, nnx.from_flat_state(filled))
