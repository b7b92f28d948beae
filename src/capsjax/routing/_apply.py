"""Runs any rule from its description: as a layer, or on given votes."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._checks import at_least_float32, check_shape
from capsjax._draws import for_each_key
from capsjax._errors import InputError
from capsjax._kernels import Geometry, unsharded
from capsjax.routing._dynamic import RoutingResult
from capsjax.routing._functions import Given, route_arrays
from capsjax.routing._layer import layer_inputs, route_layer
from capsjax.routing._paths import reads
from capsjax.routing._problem import Batch, Children, Outset, Request, Rule, Unfused, Weights
from capsjax.routing._rule import Fused, Iterative, LayerShape, Params, Routing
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
    kernels = for_each_key(lambda key: routing.init_kernel(key, sizes), keys)[:, 0]
    cells = max(len(keys) / (math.prod(geometry.strides) if geometry.transposed else 1), 1)
    common = kernels.mean(0, keepdims=True)
    kernels = common / cells + (kernels - common) / math.sqrt(cells)
    return jax.device_put(kernels.reshape(*window, 1, *sizes.kernel[1:]))


@dataclasses.dataclass(frozen=True)
class _Checked:
    """Any rule's equations, with the shapes of their results checked."""

    routing: Routing

    def __call__(self, votes: Votes, params: Params) -> RoutingResult:
        name = type(self.routing).__name__
        if votes.start is not None and not self._reads_start(votes, params):
            raise InputError(f"{name} does not read votes.start, so start would have no effect.")
        poses, activations, couplings = self.routing.route(votes, params)
        rule = f"from {name}.route"
        check_shape(f"poses {rule}", poses, votes.values.shape[:-1], "positions, parents, dim")
        check_shape(f"activations {rule}", activations, poses.shape[:-1], "positions, parents")
        return RoutingResult(poses, activations, couplings)

    def _reads_start(self, votes: Votes, params: Params) -> bool:
        def route_from(start: Array) -> Any:
            return self.routing.route(dataclasses.replace(votes, start=start), params)

        return reads(route_from, votes.start)


def _rule_of(routing: Routing, params: Params, outset: Outset) -> tuple[Rule, Any]:
    # A subclass keeps the kernel unless it has equations of its own.
    if not isinstance(routing, Fused) or type(routing).route is not Fused.route:
        reason = f"it does not know the equations of {type(routing).__name__}"
        return Unfused(_Checked(routing), reason), params
    if outset.start is not None and not isinstance(routing, Iterative):
        raise InputError(f"{type(routing).__name__} does not iterate, so it takes no start.")
    return routing._fusable(params)


def _finished(rule: Rule, parents: Any, outset: Outset) -> RoutingResult:
    if isinstance(rule, Unfused):
        return parents
    poses, activations = outset.applied_to(rule.finish(parents))
    return RoutingResult(poses, activations, parents.couplings)


# Inlined, because XLA's CPU gradient of a convolution is ten times slower inside a call.
@functools.partial(jax.jit, static_argnames=("routing", "geometry", "request"), inline=True)
def apply_rule(
    routing: Routing,
    geometry: Geometry,
    request: Request,
    weights: Weights,
    children: Children,
    parent_mask: Array | None = None,
    start: Array | None = None,
) -> RoutingResult:
    """A layer's parents. The couplings are None unless they were requested."""
    poses, activations = map(at_least_float32, children[:2])
    children = children._replace(poses=poses, activations=activations)
    # Masked before `prepare`, whose gradient a NaN would spoil, and after it.
    weights, (children, outset) = layer_inputs(geometry, weights, children, parent_mask, start)
    children = children._replace(poses=routing.prepare(*children[:2])).masked()
    rule, params = _rule_of(routing, weights.params, outset)
    weights = weights._replace(params=params)
    batch = Batch(children, outset)
    parents = _finished(rule, route_layer(rule, geometry, request, weights, batch), outset)
    shape = (*parents.activations.shape, poses.shape[-2], weights.kernel.shape[-1])
    return parents._replace(poses=parents.poses.reshape(shape))


def route(
    rule: Routing,
    votes: Array,
    activations: Array | None = None,
    *,
    params: Any = None,
    mask: Array | None = None,
    parent_mask: Array | None = None,
    start: Array | None = None,
) -> RoutingResult:
    """Run any rule, your own too, on votes that you have made.

    The rule's `prepare` is not called, since it acts before the votes are cast. A rule that reads
    the children's poses, as self-routing does, gets each child's mean vote in their place.

    Args:
        rule: Such as `nn.EMRouting()`.
        votes: `[..., I, J, D]`. If `parent_mask` or `start` says what J is, `[..., I, 1, D]` is
            one vote for all parents.
        activations: `[..., I]`, the children's; 1 by default.
        params: The rule's parameters. By default they are the first values that `rule.init` gives
            for `jax.random.key(0)` and `nn.LayerShape(own_weights=I, parents=J, rows=1,
            in_columns=D, out_columns=D, shared=False)`.
        mask: `[..., I]`, True for a real child.
        parent_mask: `[..., J]`, True for a real parent. The others take no share, and are zeros.
        start: `[..., J, D]`, the parents' first poses, for a rule that iterates.

    Returns:
        The poses, activations and couplings.

    Examples:
        >>> from capsjax import nn
        >>> votes = jnp.ones((3, 2, 1))
        >>> route(nn.EMRouting(), votes, parent_mask=jnp.array([True, False])).couplings[0].tolist()
        [1.0, 0.0]
    """
    check_rule(rule)
    return _route(rule, params, Given(votes, activations, mask, parent_mask, start))


@functools.partial(jax.jit, static_argnames="routing")
def _route(routing: Routing, params: Any, given: Given) -> RoutingResult:
    children, parents, dim = given.sizes
    outset = given.outset()
    if params is None:
        shape = LayerShape(
            own_weights=children,
            parents=parents,
            rows=1,
            in_columns=dim,
            out_columns=dim,
            shared=False,
        )
        params = routing.init(jax.random.key(0), shape)
    rule, params = _rule_of(routing, params, outset)
    if isinstance(rule, Unfused):
        given = given._replace(child_poses=_mean_votes(given.votes, outset.mask))
    return _finished(rule, route_arrays(rule, params, given), outset)


def _mean_votes(votes: Array, parent_mask: Array | None) -> Array:
    votes = unsharded(at_least_float32(votes), votes.ndim - 3)
    if parent_mask is None or votes.shape[-2] == 1:
        return votes.mean(-2)
    is_real = parent_mask[..., None, :, None]
    count = jnp.maximum(is_real.sum(-2), 1).astype(votes.dtype)
    return jnp.where(is_real, votes, 0.0).sum(-2) / count
