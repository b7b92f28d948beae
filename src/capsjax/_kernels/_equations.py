"""Runs a rule's own equations on each example, with its votes in one of several forms."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from capsjax._core import (
    HeldVotes,
    Parents,
    Problem,
    RoutingInputs,
    Weights,
    fence,
    patches,
    zero_unless,
)
from capsjax._kernels._casting import cast_children_last, with_coordinates
from capsjax._kernels._choice import library_of
from capsjax._kernels._chunks import map_in_chunks
from capsjax._kernels._factored import Factored, Shared
from capsjax._kernels._operation import Library
from capsjax._kernels._sweep import Swept

# Without votes to hold, a chunk's budget covers about this many values for each pair.
_VALUES_PER_PAIR = 4

Form = Callable[[Problem, Weights, RoutingInputs], HeldVotes]


def in_chunks(form: Form, problem: Problem, *, holds_votes: bool = True) -> Parents:
    """Route a few examples at a time."""
    pairs = problem.positions * problem.children * problem.parents
    size = pairs * (problem.dim if holds_votes else _VALUES_PER_PAIR) * problem.wide_dtype.itemsize
    route = functools.partial(_route_example, form, problem)
    return map_in_chunks(route, problem.weights, problem.batch, size)


def without_votes(problem: Problem) -> Parents:
    """Route all examples at once, since no votes are made."""
    route = functools.partial(_route_example, _factored_votes, problem)
    return jax.vmap(route, (None, 0))(problem.weights, problem.batch)


def _route_example(
    form: Form, problem: Problem, weights: Weights, example: RoutingInputs
) -> Parents:
    return problem.route_example(form(problem, weights, example), weights.params, example)


def held_votes(problem: Problem, weights: Weights, example: RoutingInputs) -> HeldVotes:
    """One example's votes in memory."""
    if problem.is_given:
        values = shared_votes(problem, weights, example).values
        return HeldVotes(fence(zero_unless(example.parent_mask, values)))
    values = cast_children_last(*with_coordinates(weights, example), problem.geometry)
    return HeldVotes(fence(values.astype(problem.dtype)).astype(problem.wide_dtype))


def shared_votes(problem: Problem, weights: Weights, example: RoutingInputs) -> HeldVotes:
    """Given votes, which are not copied for each parent unless the rule reads them."""
    votes = example.votes
    if example.mask is not None:
        votes = zero_unless(patches(example.mask, problem.geometry), votes)
    values = votes.transpose(0, 2, 3, 1)
    values = jnp.broadcast_to(values, (len(values), problem.parents, *values.shape[2:]))
    return Shared(values, votes[0, :, 0])


def swept_votes(problem: Problem, weights: Weights, example: RoutingInputs) -> HeldVotes:
    """Votes that native code makes again for each operation."""
    kernel, poses = with_coordinates(weights, example)
    library = library_of(problem)
    assert isinstance(library, Library)
    values = held_votes(problem, weights, example).values
    return Swept(values, kernel, poses, problem.geometry, library)


def _factored_votes(problem: Problem, weights: Weights, example: RoutingInputs) -> HeldVotes:
    kernel, poses = with_coordinates(weights, example)
    poses = poses.reshape(-1, len(kernel), *poses.shape[2:])
    return Factored(held_votes(problem, weights, example).values, kernel, poses)
