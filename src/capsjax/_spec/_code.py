"""The parts of a run that a user brings as code."""

import dataclasses
from collections.abc import Callable
from typing import Any

import optax

from capsjax import nn
from capsjax._errors import InputError
from capsjax._spec._spec import RuleSpec
from capsjax.routing import RULES

# `(input_shape, num_classes, *, rngs) -> nnx.Module`, or a module to copy.
Model = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Code:
    """A user's own model, rule, optimiser and loss. Of these, a run stores only a built-in rule."""

    model: Model | None = None
    routing: nn.Routing | None = None
    optimizer: optax.GradientTransformation | None = None
    loss: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if self.model is not None and not callable(self.model):
            raise InputError(
                "model must be a function (input_shape, num_classes, *, rngs). Name a built-in "
                "network with preset=."
            )
        if not isinstance(self.routing, nn.Routing | None):
            raise InputError(
                "routing must be a name or a rule, such as nn.EMRouting(), but is "
                f"{self.routing!r}."
            )
        if self.optimizer is not None and not hasattr(self.optimizer, "update"):
            raise InputError("optimizer must be an Optax transformation, such as optax.adam(1e-3).")


def describe_rule(rule: Any) -> RuleSpec:
    """Spell out a rule's options, so that it can be rebuilt after the defaults change."""
    for name, kind in RULES.items():
        if type(rule) is kind:
            return RuleSpec(name=name, options=dataclasses.asdict(rule))
    return RuleSpec(name=None, options={}, class_name=type(rule).__name__)
