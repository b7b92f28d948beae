"""Any rule's description as a layer: its first weights, and its call."""

import dataclasses
import functools
import math
from typing import Any

import jax
from jaxtyping import Array

from capsjax._checks import at_least_float32, check_shape
from capsjax._kernels import Geometry
from capsjax.routing._dynamic import RoutingResult
from capsjax.routing._layer import route_layer
from capsjax.routing._problem import Children, Request, Rule, Unfused, Weights
from capsjax.routing._rule import Fused, LayerShape, Params, Routing
from capsjax.routing._votes import Votes


def check_rule(routing: object) -> None:
    """Require a rule, and not its class or its function."""
    if not isinstance(routing, Routing):
        raise TypeError(f"routing must be a rule, such as nn.EMRouting(), but is {routing!r}.")


def init_layer(routing: Routing, key: Array, sizes: LayerShape, geometry: Geometry) -> Array:
    """The rule's first kernel for a layer, `[*window, child types or 1, J, Q, R]`."""
    window = geometry.window
    if not geometry.summed:
        return routing.init_kernel(key, sizes).reshape(*window, -1, *sizes.kernel[1:])
    # A window's sum should be as large as one vote: what its cells' matrices have in common adds
    # up as their number, and the rest as its root.
    keys = jax.random.split(key, math.prod(window))
    kernels = jax.vmap(lambda key: routing.init_kernel(key, sizes)[0])(keys)
    cells = max(len(keys) / (math.prod(geometry.strides) if geometry.transposed else 1), 1)
    common = kernels.mean(0, keepdims=True)
    kernels = common / cells + (kernels - common) / math.sqrt(cells)
    return kernels.reshape(*window, 1, *sizes.kernel[1:])


@dataclasses.dataclass(frozen=True)
class _Checked:
    """Any rule's equations, with the shapes of their results checked."""

    routing: Routing

    def __call__(self, votes: Votes, params: Params) -> RoutingResult:
        poses, activations, couplings = self.routing.route(votes, params)
        rule = f"from {type(self.routing).__name__}.route"
        check_shape(f"poses {rule}", poses, votes.values.shape[:-1], "positions, parents, dim")
        check_shape(f"activations {rule}", activations, poses.shape[:-1], "positions, parents")
        return RoutingResult(poses, activations, couplings)


def _rule_of(routing: Routing, params: Params) -> tuple[Rule, Any]:
    # A subclass keeps the kernel unless it has equations of its own.
    if isinstance(routing, Fused) and type(routing).route is Fused.route:
        return routing._fusable(params)
    reason = f"it does not know the equations of {type(routing).__name__}"
    return Unfused(_Checked(routing), reason), params


# Inlined, because XLA's CPU gradient of a convolution is ten times slower inside a call.
@functools.partial(jax.jit, static_argnames=("routing", "geometry", "request"), inline=True)
def apply_rule(
    routing: Routing, geometry: Geometry, request: Request, weights: Weights, children: Children
) -> tuple[Array, Array, Array | None]:
    """The parents' poses and activations, and the couplings if they were requested."""
    poses, activations = map(at_least_float32, children[:2])
    # Masked before `prepare`, whose gradient a NaN would spoil, and after it.
    children = Children(poses, activations, children.mask).masked()
    children = children._replace(poses=routing.prepare(*children[:2])).masked()
    rule, params = _rule_of(routing, weights.params)
    parents = route_layer(rule, geometry, request, weights._replace(params=params), children)
    flat, activations = parents[:2] if isinstance(rule, Unfused) else rule.finish(parents)
    poses = flat.reshape(*activations.shape, poses.shape[-2], weights.kernel.shape[-1])
    return poses, activations, parents.couplings
