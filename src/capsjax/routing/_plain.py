"""Runs a rule on votes that the caller has made: one window, no chunks."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._checks import at_least_float32, check_mask, check_rank, check_shape
from capsjax.routing._primitives import fence
from capsjax.routing._votes import Votes

Result = TypeVar("Result")


def route_votes(
    route: Callable[[Votes], Result],
    votes: Array,
    activations: Array | None = None,
    mask: Array | None = None,
    child_poses: Array | None = None,
) -> Result:
    """Check a public function's arguments and map `route` over their leading axes.

    `route` returns a named tuple whose `couplings` are `[J, I]`; they come back as `[..., I, J]`.
    """
    check_votes(votes)
    children = votes.shape[:-2]
    every = jnp.ones_like(votes[..., 0, 0], bool)  # Sharded like the votes, as vmap requires.
    mask = every if mask is None else every & check_mask(mask, children, "..., children")
    activations = every if activations is None else activations
    check_shape("activations", activations, children, "..., children")

    def route_position(
        votes: Array, activations: Array, mask: Array, poses: Array | None
    ) -> Result:
        values = jnp.where(mask, at_least_float32(votes).transpose(1, 2, 0), 0)
        activations = activations.astype(values.dtype)
        poses = None if poses is None else jnp.where(mask, poses.T, 0).astype(values.dtype)
        result = route(Votes(fence(values), activations[None], mask[None], poses))
        return result._replace(couplings=result.couplings.T)  # type: ignore[attr-defined]

    mapped = route_position
    for _ in children[:-1]:
        mapped = jax.vmap(mapped)
    return mapped(votes, jnp.where(mask, activations, 0), mask, child_poses)


def check_votes(votes: Array) -> tuple[int, ...]:
    """Check the rank of a public function's votes, and return `(I, J, D)`."""
    check_rank("votes", votes, ("children", "parents", "dim"))
    return votes.shape[-3:]
