"""Any rule's description as a layer: its first weights, and its call."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._checks import at_least_float32, check_shape
from capsjax._kernels import Parents
from capsjax.routing._layer import route_all, route_summed, route_windows
from capsjax.routing._problem import Children, Request, Rule, Unfused, Weights
from capsjax.routing._rule import Fused, LayerShape, Params, Routing
from capsjax.routing._votes import Votes
from capsjax.routing._windows import Window


class Shape(NamedTuple):
    """A layer's geometry. Without a window, every parent sees the whole grid."""

    grid_rank: int
    window: Window | None = None
    sum_window: bool = False
    in_loop: bool = False  # Whether a summed window's gradient must be fast inside a loop.


def check_rule(routing: object) -> None:
    """Require a rule, and not its class or its function."""
    if not isinstance(routing, Routing):
        raise TypeError(f"routing must be a rule, such as nn.EMRouting(), but is {routing!r}.")


def init_layer(routing: Routing, key: Array, sizes: LayerShape, shape: Shape) -> Array:
    """The rule's first kernel for a layer, `[*window, child types or 1, J, Q, R]`."""
    size = shape.window.size if shape.window else ()
    if shape.window is None or not shape.sum_window:
        return routing.init_kernel(key, sizes).reshape(*size, -1, *sizes.kernel[1:])
    # A window's sum should be as large as one vote: what its cells' matrices have in common adds
    # up as their number, and the rest as its root.
    keys = jax.random.split(key, math.prod(size))
    kernels = jax.vmap(lambda key: routing.init_kernel(key, sizes)[0])(keys)
    cells = max(len(keys) / (math.prod(shape.window.strides) if shape.window.transposed else 1), 1)
    common = kernels.mean(0, keepdims=True)
    kernels = common / cells + (kernels - common) / math.sqrt(cells)
    return kernels.reshape(*size, 1, *sizes.kernel[1:])


@dataclasses.dataclass(frozen=True)
class _Checked:
    """Any rule's equations. The activations travel in the place of EM's logits."""

    routing: Routing

    def __call__(self, votes: Votes, params: Params) -> Parents:
        poses, activations, couplings = self.routing.route(votes, params)
        rule = f"from {type(self.routing).__name__}.route"
        check_shape(f"poses {rule}", poses, votes.values.shape[:-1], "positions, parents, dim")
        check_shape(f"activations {rule}", activations, poses.shape[:-1], "positions, parents")
        return Parents(poses, activations, None, couplings)


def _rule_of(routing: Routing, params: Params) -> tuple[Rule, Any]:
    # A subclass keeps the kernel unless it has equations of its own.
    if isinstance(routing, Fused) and type(routing).route is Fused.route:
        return routing._fusable(params)
    reason = f"it does not know the equations of {type(routing).__name__}"
    return Unfused(_Checked(routing), reason), params


# Inlined, because XLA's CPU gradient of a convolution is ten times slower inside a call.
@functools.partial(jax.jit, static_argnames=("routing", "shape", "request"), inline=True)
def apply_rule(
    routing: Routing, shape: Shape, request: Request, weights: Weights, children: Children
) -> tuple[Array, Array, Array | None]:
    """The parents' poses and activations, and the couplings if they were requested."""
    poses, activations = map(at_least_float32, children[:2])
    if (mask := children.mask) is not None:  # Before `prepare`, whose gradient a NaN would spoil.
        poses = jnp.where(mask[..., None, None], poses, 0)
        activations = jnp.where(mask, activations, 0)
    children = Children(routing.prepare(poses, activations), activations, mask)
    rule, params = _rule_of(routing, weights.params)
    layer = (rule, weights._replace(params=params), children, request)
    if shape.window is None:
        parents = route_all(*layer, grid_rank=shape.grid_rank)
    elif shape.sum_window:
        parents = route_summed(*layer, shape.window, shape.in_loop)
    else:
        parents = route_windows(*layer, shape.window)
    activations = parents.logits if isinstance(rule, Unfused) else rule.activations(parents)
    poses = parents.poses.reshape(*activations.shape, poses.shape[-2], weights.kernel.shape[-1])
    return poses, activations, parents.couplings
