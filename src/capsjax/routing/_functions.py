"""Runs a rule for a public function, on votes that the caller has made."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._checks import at_least_float32, check_mask, check_rank, check_shape
from capsjax.routing._flat import route_given
from capsjax.routing._problem import Children, Request, Rule, Unfused
from capsjax.routing._votes import Votes

Result = TypeVar("Result")


def route_votes(
    equations: Callable[[Votes], Result],
    votes: Array,
    activations: Array | None = None,
    mask: Array | None = None,
    child_poses: Array | None = None,
) -> Result:
    """`route_arrays` for equations that the native kernel does not know."""
    reason = "it does not know this rule"
    rule = Unfused(lambda votes, _: equations(votes), reason)
    return route_arrays(rule, None, votes, activations, mask, child_poses)


def route_arrays(
    rule: Rule,
    params: Any,
    votes: Array,
    activations: Array | None = None,
    mask: Array | None = None,
    child_poses: Array | None = None,
) -> Any:
    """Check a public function's arguments and route over their leading axes.

    The rule's couplings are `[J, I]`; they come back as `[..., I, J]`.
    """
    check_votes(votes)
    votes, shape = at_least_float32(votes), votes.shape[:-2]
    if activations is None:
        activations = jnp.ones_like(votes[..., 0, 0])  # Sharded like the votes.
    check_shape("activations", activations, shape, "..., children")
    poses = None if child_poses is None else child_poses[..., None, :].astype(votes.dtype)
    if mask is not None:
        mask = jnp.ones_like(votes[..., 0, 0], bool) & check_mask(mask, shape, "..., children")
    children = Children(poses, activations, mask).masked()
    request = Request(variances=True, couplings=True)

    def route(votes: Array, children: Children) -> Any:
        lead = votes.shape[:-3]
        if any(axis is not None for axis in jax.typeof(votes).sharding.spec[1 : len(lead)]):
            return jax.vmap(route)(
                votes, children
            )  # A sharded axis must be the first to be merged.

        def flatten(x: Array) -> Array:
            return x.reshape(math.prod(lead), *x.shape[len(lead) :])

        found = route_given(rule, request, params, *jax.tree.map(flatten, (votes, children)))
        return jax.tree.map(lambda x: x.reshape((*lead, *x.shape[2:])), found)

    result = route(votes, children)
    return result._replace(couplings=result.couplings.swapaxes(-1, -2))


def check_votes(votes: Array) -> tuple[int, ...]:
    """Check the rank of a public function's votes, and return `(I, J, D)`."""
    check_rank("votes", votes, ("children", "parents", "dim"))
    return votes.shape[-3:]
