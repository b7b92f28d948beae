"""The loop that every iterative rule runs in."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from capsjax._core import Votes, is_standard, vary_alike
from capsjax._errors import check_count

Parents = TypeVar("Parents")

# Unrolled, the backward pass adds up every iteration's gradient of the votes in one pass.
_MAX_UNROLLED = 5
_MAX_ITERATIONS = 10_000


def check_iterations(iterations: int) -> None:
    """Require a count that can be run: the backward pass keeps something of each iteration."""
    check_count("iterations", iterations, maximum=_MAX_ITERATIONS)


def iterate(
    votes: Votes,
    first: Array,
    to_parents: Callable[[Any, Array], Parents],
    to_pairs: Callable[[Array, Parents], Array],
    *,
    with_poses: Callable[[Parents, Array], Parents],
    iterations: int,
    stop_gradient: bool,
) -> tuple[Parents, Array]:
    """Alternate between the parents and a value per child and parent, such as the couplings.

    Args:
        votes: The votes being routed.
        first: The first iteration's value per pair.
        to_parents: Maps the iteration's index and the value per pair to the parents.
        to_pairs: Maps the old value per pair and the parents to the next value per pair.
        with_poses: Gives parents other poses. With `votes.start`, the parents that `first` makes
            take those poses, and make the first iteration's value per pair.
        iterations: How often `to_parents` runs; `to_pairs` runs once less.
        stop_gradient: Whether the values per pair count as constants.

    Returns:
        The last parents and the value per pair that made them.
    """

    def step(index: int | Array, state: tuple[Parents, Array]) -> tuple[Parents, Array]:
        parents, pairs = state
        pairs = to_pairs(pairs, parents)
        pairs = lax.stop_gradient(pairs) if stop_gradient else pairs
        return to_parents(index, pairs), pairs

    if votes.start is not None:
        first = to_pairs(first, with_poses(to_parents(0, first), votes.start))
    first = lax.stop_gradient(first) if stop_gradient else first
    parents = to_parents(0, first)
    dtype = jnp.result_type(*jax.tree.leaves(parents))
    state = vary_alike((parents, votes._per_pair(first).astype(dtype)))
    if iterations == 1 or is_standard():
        for index in range(1, iterations):
            state = step(index, state)
        return state
    return lax.fori_loop(1, iterations, step, state, unroll=iterations <= _MAX_UNROLLED)
