"""Runs a rule on votes that the caller has made: one window, no chunks."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._checks import at_least_float32, check_mask, check_rank, check_shape
from capsjax._kernels import Parents, decline, fence
from capsjax.routing._problem import (
    Children,
    Geometry,
    Request,
    Rule,
    Weights,
    choose_library,
    route,
)
from capsjax.routing._votes import Votes

Result = TypeVar("Result")


def route_given(
    rule: Rule, params: Any, votes: Array, activations: Array | None, mask: Array | None
) -> Parents:
    """`route_votes` for a rule that the native kernel may know."""
    children, _, dim = check_votes(votes)
    votes = at_least_float32(votes)
    if choose_library(rule, votes.dtype, (1, 1, dim), children, votes.shape) is None:
        return _by_equations(lambda x: rule(x, params), votes, activations, mask, None)

    def as_layer(votes: Array, activations: Array, mask: Array, _: None) -> Parents:
        # The votes are the weights of a layer whose children's poses are all 1.
        weights = Weights(jnp.where(mask[:, None, None], votes, 0)[:, :, None], params)
        poses = jnp.ones((children, 1, 1), votes.dtype)
        layer = Children(*(x[None, None] for x in (poses, activations, mask)))
        request = Request(variances=rule.options.is_em, couplings=True)  # type: ignore[union-attr]
        return jax.tree.map(lambda x: x[0, 0], route(rule, Geometry(), request, weights, layer))

    return _map_positions(as_layer, votes, activations, mask, None)


def route_votes(
    equations: Callable[[Votes], Result],
    votes: Array,
    activations: Array | None = None,
    mask: Array | None = None,
    child_poses: Array | None = None,
) -> Result:
    """Check a public function's arguments and map `equations` over their leading axes.

    They return a named tuple whose `couplings` are `[J, I]`; these come back as `[..., I, J]`.
    """
    decline("it knows only EM, dynamic and uniform routing")
    return _by_equations(equations, votes, activations, mask, child_poses)


def _by_equations(equations: Callable[[Votes], Result], *arrays: Any) -> Result:
    def route_position(
        votes: Array, activations: Array, mask: Array, poses: Array | None
    ) -> Result:
        values = jnp.where(mask, at_least_float32(votes).transpose(1, 2, 0), 0)
        activations = activations.astype(values.dtype)
        poses = None if poses is None else jnp.where(mask, poses.T, 0).astype(values.dtype)
        held = Votes(fence(values), activations[None], mask[None], poses)
        result: Any = equations(held)
        return result._replace(couplings=held._per_pair(result.couplings))

    return _map_positions(route_position, *arrays)


def _map_positions(
    function: Callable[..., Any],
    votes: Array,
    activations: Array | None,
    mask: Array | None,
    child_poses: Array | None,
) -> Any:
    check_votes(votes)
    children = votes.shape[:-2]
    every = jnp.ones_like(votes[..., 0, 0], bool)  # Sharded like the votes, as vmap requires.
    mask = every if mask is None else every & check_mask(mask, children, "..., children")
    activations = every.astype(jnp.float32) if activations is None else activations
    check_shape("activations", activations, children, "..., children")
    for _ in children[:-1]:
        function = jax.vmap(function)
    result = function(votes, jnp.where(mask, activations, 0), mask, child_poses)
    return result._replace(couplings=result.couplings.swapaxes(-1, -2))


def check_votes(votes: Array) -> tuple[int, ...]:
    """Check the rank of a public function's votes, and return `(I, J, D)`."""
    check_rank("votes", votes, ("children", "parents", "dim"))
    return votes.shape[-3:]
