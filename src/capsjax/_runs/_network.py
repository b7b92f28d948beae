"""The network that a `RunSpec` describes. What is code, the caller has to bring."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import PyTree

from capsjax import nn
from capsjax._errors import InputError
from capsjax._runs._arrays import Arrays, Skeleton, arrays_of
from capsjax._runs._migrations import takes_changed_default
from capsjax._runs._probes import outputs_on_made_up_input, traits_of
from capsjax._spec import Code, RuleSpec, RunSpec, describe_rule, differences
from capsjax.data._augment import apply_model
from capsjax.models._classifier import standardize_inputs
from capsjax.models._table import BLUEPRINTS
from capsjax.routing import RULES


class RunNetwork:
    """A run's network, in evaluation mode. Nothing is allocated for a built-in one until asked."""

    def __init__(self, spec: RunSpec, code: Code, where: object = "This run") -> None:
        self._spec, self._code, self._where = spec, code, where
        self.preprocessing, self.input_shape = spec.preprocessing, spec.preprocessing.input_shape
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
        return jax.device_get(arrays_of(self._built_in()))

    def with_code_noted(self) -> RunSpec:
        """The spec, with what will show that a user's model or rule is another."""
        model = self._spec.model
        if self._code.model or model.has_own_rule:
            outputs, _ = self._made_up_outputs()
            name = type(self.template).__name__ if self._code.model else None
            model = dataclasses.replace(
                model, class_name=name, traits=self._traits(), outputs=outputs
            )
        return dataclasses.replace(self._spec, model=model)

    def check_code(self) -> None:
        """Refuse a model or a rule that is not the one that the run was trained with."""
        stored = self._spec.model
        given = self._traits()
        changed = [key for key, x in stored.traits.items() if given.get(key, x) != x]
        reason = ""
        for key in changed[:1]:
            reason = f"its {key} was {stored.traits[key]}, and this one's is {given[key]}"
        if stored.outputs is not None:
            outputs, tolerance = self._made_up_outputs()
            is_same = len(outputs) == len(stored.outputs) and np.allclose(
                outputs, stored.outputs, tolerance, tolerance
            )
            if is_same:
                return
            reason = reason or "it gave other outputs for the same weights and images"
        elif self._code.routing and not self._code.model:
            reason = reason or "; ".join(
                differences(stored.routing or {}, describe_rule(self._code.routing))
            )
        elif stored.advice and takes_changed_default(self.template, self.traced().jaxpr):
            reason = reason or "this one takes a default that it did not have then"
        if reason:
            name = "model" if self._code.model else "routing"
            advice = "" if changed else stored.advice
            message = f"{self._where} was trained with another {name}=: {reason}. {advice}"
            raise InputError(message.rstrip())

    def traced(self) -> jax.stages.Traced:
        """The network's call on a batch of two, with nothing computed."""

        def apply(arrays: Arrays, images: jax.Array) -> PyTree:
            return apply_model(self.skeleton.fill(arrays), images, self.preprocessing)

        images = jax.ShapeDtypeStruct((2, *self.input_shape), jnp.float32)
        return jax.jit(apply).trace(self.shapes, images)

    def _made_up_outputs(self) -> tuple[tuple[float, ...], float]:
        return outputs_on_made_up_input(self.skeleton, self.shapes, self.preprocessing)

    def _traits(self) -> dict[str, Any]:
        return traits_of(self.template if self._code.model else self._code.routing)

    def _build(self, network: Any, **options: Any) -> Any:
        rngs = nnx.Rngs(self._spec.settings.seed)
        return network(self.input_shape, len(self._spec.targets.names), **options, rngs=rngs)

    def _own(self) -> nnx.Module:
        model: Any = self._code.model
        if not isinstance(model, nnx.Module):
            model = self._build(model)
        if not isinstance(model, nnx.Module) or not callable(model):
            raise InputError(
                "model must be a function (input_shape, num_classes, *, rngs) that returns a "
                f"callable nnx.Module, but it returned a {type(model).__name__}."
            )
        model = nnx.clone(model)
        model.eval()
        return model

    def _built_in(self) -> nnx.Module:
        stored = self._spec.model
        if stored.network is None:
            raise InputError(
                f"{self._where} was trained with a model of your own, {stored.class_name}, and "
                "a run stores no code. In Python, pass it as model= to training.load_run or train."
            )
        options = {k: jnp.dtype(x) if k == "dtype" else x for k, x in stored.options.items()}
        if stored.routing is not None:
            options["routing"] = self._rule(stored.routing)
        model = self._build(BLUEPRINTS[stored.network].network, **options)
        if stored.standardize:
            standardize_inputs(model, stored.standardize)
        return model

    def _rule(self, stored: RuleSpec) -> nn.Routing:
        if stored.name is not None:
            return RULES[stored.name](**stored.options)
        if self._code.routing is None:
            raise InputError(
                f"{self._where} was trained with a rule of your own, {stored.class_name}, and a "
                "run stores no code. In Python, pass it as routing= to training.load_run or train, "
                "or the whole network as model=."
            )
        return self._code.routing
