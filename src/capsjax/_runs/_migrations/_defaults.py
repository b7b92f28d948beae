"""The routing defaults that have changed since format 4, on which a user's own model may lean."""

from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx

from capsjax.routing import EMRouting

CHANGED_DEFAULTS = (
    "Some defaults have changed since it was trained. To get the old ones: give em_routing and "
    "conv_em_routing variance_floor=1e-4; give them and EMRouting(normalize=False) "
    "inverse_temperature=[0.01 * (1 - 0.95 ** (t + 1)) for t in range(iterations)]; give "
    "inverted_attention_routing a readout of zeros; give route the params of rule.init; and drop "
    "what capsules now carry between layers with replace(mask=None, symmetry=None)."
)
_ARGUMENTS = {
    "em_routing": {"inverse_temperature", "variance_floor"},
    "conv_em_routing": {"inverse_temperature", "variance_floor"},
    "inverted_attention_routing": {"readout"},
}


def authors_lambdas(iterations: int) -> list[float]:
    """What EM routing's inverse temperatures were by default."""
    return [0.01 * (1 - 0.95 ** (t + 1)) for t in range(iterations)]


def takes_changed_default(model: nnx.Module, jaxpr: Any) -> bool:
    """Whether a model, traced as `jaxpr`, leaves one of those arguments out.

    Formats up to 3 store none of a model's outputs, which would show it.
    """
    for _, module in nnx.iter_modules(model):
        rule = getattr(module, "routing", None)
        if isinstance(rule, EMRouting) and not rule.normalize and rule.inverse_temperature is None:
            return True
    return any(_ARGUMENTS.get(name, set()) - given for name, given in _calls(jaxpr))


def _calls(program: Any) -> Iterator[tuple[str, set[str]]]:
    """The name of each jitted function that is called, and of the arguments that it is given."""
    for equation in getattr(program, "jaxpr", program).eqns:
        if equation.primitive.name == "jit":
            inner = equation.params["jaxpr"]
            names = getattr(inner, "jaxpr", inner).debug_info.arg_names or ()
            yield equation.params["name"], {name.partition("[")[0] for name in names}
        for value in jax.tree.leaves(equation.params):
            if hasattr(value, "eqns"):
                yield from _calls(value)
