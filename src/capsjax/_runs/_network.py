"""The network that `config.json` describes. What is code, the caller has to bring."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from capsjax import models, nn
from capsjax._checks import InputError
from capsjax._runs._arrays import Arrays, Skeleton, arrays_of
from capsjax.data import Preprocessing
from capsjax.routing import RULES

# `(input_shape, num_classes, *, rngs) -> nnx.Module`, or a module to copy.
Model = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Code:
    """The parts of a run that are a user's own, and are never stored."""

    model: Model | None = None
    routing: nn.Routing | None = None
    optimizer: optax.GradientTransformation | None = None
    loss: Callable[..., Any] | None = None


def describe_rule(rule: nn.Routing) -> dict[str, Any]:
    """Spell out a rule's options, so that it can be rebuilt after the defaults change."""
    if name := next((name for name, kind in RULES.items() if type(rule) is kind), None):
        return {"name": name, "options": dataclasses.asdict(rule)}  # type: ignore[call-overload]
    return {"name": None, "class": type(rule).__name__, "options": _numbers(rule)}


def _numbers(holder: object) -> dict[str, Any]:
    attributes = getattr(holder, "__dict__", {}).items()
    return {k: v for k, v in attributes if type(v) in (bool, int, float) and k[0] != "_"}


def traits_of(model: nnx.Module) -> dict[str, Any]:
    """What tells apart two models whose arrays are alike: their rules, rates and own numbers."""
    traits: dict[str, Any] = {}
    for path, module in nnx.iter_modules(model):
        numbers = {}
        if isinstance(module, nn._RoutedLayer):
            rule = describe_rule(module.routing)
            numbers = _numbers(module.routing) | {"routing": rule["name"] or "a rule of your own"}
        elif isinstance(module, nnx.Dropout):
            numbers = {"rate": float(module.rate)}
        elif type(module).__module__.partition(".")[0] not in ("flax", "capsjax"):
            numbers = _numbers(module)
        traits |= {"/".join(map(str, (*path, name))): x for name, x in numbers.items()}
    return traits


class Network:
    """A run's network, in evaluation mode. Nothing is allocated for a built-in one until asked."""

    def __init__(self, config: Mapping[str, Any], code: Code, where: object = "This run") -> None:
        self._description, self._code, self._where = config["model"], code, where
        self.input_shape = Preprocessing(**config["preprocessing"]).input_shape
        self._classes, self._seed = len(config["class_names"]), config["settings"]["seed"]
        # A user's model is built for real: it may load weights, or hold modules made elsewhere.
        self.template: Any = self._own() if code.model else nnx.eval_shape(self._built_in)
        self.skeleton = Skeleton.of(self.template)

    @functools.cached_property
    def shapes(self) -> Arrays:
        """The shape and type of each array."""
        return jax.eval_shape(
            lambda state: arrays_of(nnx.merge(self.skeleton.graph, state)), nnx.state(self.template)
        )

    def first_arrays(self) -> Arrays:
        """The arrays that a run starts from."""
        if self._code.model:
            return jax.device_get(arrays_of(self.template))
        return jax.device_get(jax.jit(lambda: arrays_of(self._built_in()))())

    def _own(self) -> nnx.Module:
        model: Any = self._code.model
        if not isinstance(model, nnx.Module):
            model = model(self.input_shape, self._classes, rngs=nnx.Rngs(self._seed))
        if not isinstance(model, nnx.Module) or not callable(model):
            raise InputError(
                "model must be a function (input_shape, num_classes, *, rngs) that returns a "
                f"callable nnx.Module, but it returned a {type(model).__name__}."
            )
        (model := nnx.clone(model)).eval()
        self._check_alike("model", self._description.get("traits", {}), traits_of(model))
        return model

    def _built_in(self) -> nnx.Module:
        description = self._description
        if description["network"] is None:
            raise InputError(
                f"{self._where} was trained with a model of your own, {description['class']}, and "
                "a run stores no code. In Python, pass it as model= to training.load_run or train."
            )
        options = dict(description["options"], dtype=jnp.dtype(description["options"]["dtype"]))
        if rule := description.get("routing"):
            options["routing"] = self._rule(rule)
        network: Any = models._NETWORKS[description["network"]]
        model = network(self.input_shape, self._classes, **options, rngs=nnx.Rngs(self._seed))
        if statistics := description.get("standardize"):
            model._standardize = tuple(map(tuple, statistics))
        return model

    def _rule(self, stored: Mapping[str, Any]) -> nn.Routing:
        if stored["name"] is not None:
            return RULES[stored["name"]](**stored["options"])
        if (rule := self._code.routing) is None:
            raise InputError(
                f"{self._where} was trained with a rule of your own, {stored['class']}, and a run "
                "stores no code. In Python, pass it as routing= to training.load_run or train, or "
                "the whole network as model=."
            )
        self._check_alike("routing", stored["options"], _numbers(rule))
        return rule

    def _check_alike(self, name: str, stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        if changed := [key for key in stored if given.get(key, stored[key]) != stored[key]]:
            raise InputError(
                f"{self._where} was trained with another {name}=: its {changed[0]} was "
                f"{stored[changed[0]]}, and this one's is {given[changed[0]]}."
            )
