"""What every routed layer does: checks its arguments, poses one flat problem, and has it solved."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from capsjax._checks import at_least_float32, broadcast, broadcast_mask
from capsjax._core import (
    Geometry,
    Problem,
    RoutingInputs,
    Weights,
    patches,
    sharded_like,
    window_sums,
)
from capsjax._errors import InputError
from capsjax._kernels import convolve_planes, solve
from capsjax._layers._capsules import Capsules, mask_of, output_mask
from capsjax._layers._weights import layer_shape
from capsjax.routing import Routing, alike_in_all_rows, checked_params, example_keys, for_rotations

# The couplings and the rule's extras, as far as they are wanted.
Extras = dict[str, Array]


def returned(parents: Capsules, found: Extras, return_couplings: bool, return_all: bool) -> Any:
    """What a layer's caller has asked for."""
    if return_couplings and return_all:
        raise InputError("Give return_couplings or return_all, which includes the couplings.")
    if return_couplings:
        return parents, found["couplings"]
    return (parents, found) if return_all else parents


# Inlined, because XLA's CPU gradient of a convolution is ten times slower inside a call.
@functools.partial(
    jax.jit,
    static_argnames=("rule", "geometry", "dtype", "return_couplings", "return_all"),
    inline=True,
)
def route_layer(
    rule: Routing,
    geometry: Geometry,
    capsules: Capsules,
    weights: Weights,
    given: RoutingInputs,
    *,
    dtype: DTypeLike | None = None,
    return_couplings: bool = False,
    return_all: bool = False,
    constants: Mapping[str, Array] | None = None,
) -> Any:
    """Route capsules through a kernel `[*window, B or 1, C, Q, R]`.

    `given` holds the optional arguments, with the caller's axes, and the weights' coordinates are
    `[*grid, P]`. `constants` join the rule's parameters once those are checked.
    """
    *cells, types, rows, columns = capsules.poses.shape
    lead = tuple(cells[: len(cells) - geometry.rank])
    geometry = geometry.over(cells[len(lead) :])
    parents, _, out_columns = weights.kernel.shape[-3:]
    shape = layer_shape(geometry, types, parents, (rows, columns), out_columns)
    params = checked_params(rule, weights.params, shape)
    in_space = capsules.symmetry == "rotations"
    if capsules.symmetry:
        _refuse_windows(geometry)
        symmetric = for_rotations if in_space else alike_in_all_rows
        params = symmetric(rule, params, rows)
    weights = weights._replace(params=params | constants if constants else params)
    weights = sharded_like(weights, capsules.poses)

    batch = _checked(geometry, capsules, given, lead, (parents, rows, out_columns))
    mask = _mask_of_parents(geometry, batch, parents)
    if batch.parent_mask is not None:  # With no parent, an example has no children.
        batch = batch.restricted(batch.parent_mask.any(tuple(range(-1 - len(geometry.out), 0))))
    # Masked before `prepare`, whose gradient a NaN would spoil, and after it.
    batch = batch.masked()
    batch = batch._replace(poses=rule.prepare(batch.poses, batch.activations)).masked()

    natural = jnp.result_type(batch.poses, weights.kernel, float)
    problem = Problem(
        rule=rule,
        parents=parents,
        dtype=natural if dtype is None else jax.dtypes.canonicalize_dtype(dtype),
        geometry=geometry,
        in_space=in_space,
        wants_couplings=return_couplings or return_all,
        wants_extras=return_all,
        weights=weights,
        batch=batch,
    )
    problem = _flattened(problem, lead).settled()
    problem.refuse_unread(start=given.start, key=given.key)
    result = solve(problem)

    out = (*lead, *geometry.out)
    found = _reshaped(dict(result.extras), 2, out)
    if problem.wants_couplings:
        pairs = (*out, *_seen(geometry), types, parents)
        found["couplings"] = result.couplings.mT.reshape(pairs)
    poses = result.poses.reshape(*out, parents, rows, out_columns)
    poses = poses if dtype is None else poses.astype(jax.dtypes.canonicalize_dtype(dtype))
    routed = Capsules(poses, _reshaped(result.activations, 2, out), mask, capsules.symmetry)
    return returned(routed, found, return_couplings, return_all)


def _refuse_windows(geometry: Geometry) -> None:
    if math.prod(geometry.window) > 1 or any(x > 1 for x in geometry.strides):
        raise InputError(
            "A window of capsules does not turn with the object. Route such capsules with "
            "ClassCapsules or DenseCapsules, or with a window of one cell."
        )


def _seen(geometry: Geometry) -> tuple[int, ...]:
    """The axes of one parent's children, before their types."""
    return () if geometry.summed else geometry.window or geometry.grid


def _routes_positions_alone(geometry: Geometry) -> bool:
    return bool(geometry.window) and not geometry.competes


def _checked(
    geometry: Geometry,
    capsules: Capsules,
    given: RoutingInputs,
    lead: tuple[int, ...],
    parent_shape: tuple[int, int, int],
) -> RoutingInputs:
    """Give each argument all its axes. Those of the parents come to start with `[*lead, *out]`."""
    parents, rows, columns = parent_shape
    types = capsules.activations.shape[-1]
    out = (*lead, *geometry.out)
    parent_mask = broadcast_mask("parent_mask", given.parent_mask, lead, (parents,), "parents")
    if parent_mask is not None:
        parent_mask = jnp.expand_dims(parent_mask, range(len(lead), len(out)))
        parent_mask = jnp.broadcast_to(parent_mask, (*out, parents))
    seen = _seen(geometry)
    pair_mask = broadcast_mask(
        "pair_mask", given.pair_mask, (*out, *seen), (types, parents), "children, parents"
    )
    if pair_mask is not None:
        pair_mask = pair_mask.reshape(*out, math.prod(seen) * types, parents).mT
    start = broadcast("start", given.start, out, parent_shape, "parents, rows, columns")
    batch = RoutingInputs(
        poses=at_least_float32(capsules.poses),
        activations=at_least_float32(capsules.activations),
        mask=mask_of(capsules, geometry.rank, given.mask),
        coordinates=given.coordinates,
        parent_mask=parent_mask,
        pair_mask=pair_mask,
        start=None if start is None else start.reshape(*out, parents, rows * columns),
        key=example_keys(given.key, out if _routes_positions_alone(geometry) else lead),
    )
    return sharded_like(batch, capsules.poses, len(lead))


def _mask_of_parents(geometry: Geometry, batch: RoutingInputs, parents: int) -> Array | None:
    """The mask that the output carries. A window with no real child has no real parent."""
    if batch.mask is None or not geometry.window:
        return batch.parent_mask
    windows = output_mask(geometry, batch.mask.any(-1))[..., None].repeat(parents, -1)
    return windows if batch.parent_mask is None else windows & batch.parent_mask


def _reshaped(tree: PyTree, rank: int, shape: tuple[int, ...]) -> PyTree:
    """Give the first `rank` axes of each array another shape."""
    return jax.tree.map(lambda x: x.reshape((*shape, *x.shape[rank:])), tree)


def _flattened(problem: Problem, lead: tuple[int, ...]) -> Problem:
    """Give the arrays the axes that `RoutingInputs` states, with a problem's examples first."""
    geometry, batch = problem.geometry, problem.batch
    params, kernel, coordinates = problem.weights
    examples, cells = math.prod(lead), math.prod(geometry.grid)
    types = batch.activations.shape[-1]
    children = (batch.poses, batch.activations, batch.mask, batch.coordinates)
    if geometry.window:
        children = _reshaped(children, len(lead) + geometry.rank, (examples, cells))
    else:
        children = _reshaped(children, len(lead) + geometry.rank + 1, (examples, 1, cells * types))
    is_alone = _routes_positions_alone(geometry)
    places = (examples * problem.positions, 1) if is_alone else (examples, problem.positions)
    parent_mask, pair_mask, start = _reshaped(
        (batch.parent_mask, batch.pair_mask, batch.start), len(lead) + len(geometry.out), places
    )
    key = None if batch.key is None else batch.key.reshape(places[0])
    poses, activations, mask, own_coordinates = children
    batch = RoutingInputs(
        poses=poses,
        activations=activations,
        mask=mask,
        coordinates=own_coordinates,
        parent_mask=parent_mask,
        pair_mask=pair_mask,
        start=start,
        key=key,
    )
    if coordinates is not None:
        coordinates = jnp.repeat(coordinates.reshape(cells, coordinates.shape[-1]), types, 0)
    weights = Weights(params, kernel.reshape(-1, *kernel.shape[-3:]), coordinates)
    problem = dataclasses.replace(problem, weights=weights, batch=batch)
    if geometry.summed:
        return _with_summed_windows(problem)
    return _with_windows_apart(problem) if is_alone else problem


def _with_windows_apart(problem: Problem) -> Problem:
    """Make each window an example of a dense layer, so that windows do not compete."""
    geometry, batch = problem.geometry, problem.batch
    examples, cells, types, *pose = batch.poses.shape
    mask = jnp.ones_like(batch.activations, bool) if batch.mask is None else batch.mask
    poses = batch.poses.reshape(examples, cells, types * math.prod(pose))
    shape = (examples * problem.positions, 1, problem.children)
    windows = batch._replace(
        poses=patches(poses, geometry).reshape(*shape, *pose),
        activations=patches(batch.activations, geometry).reshape(shape),
        mask=patches(mask, geometry).reshape(shape),
    )
    return dataclasses.replace(problem, geometry=Geometry(), batch=windows)


def _with_summed_windows(problem: Problem) -> Problem:
    """Have each child type cast one vote, its window's sum, and make each position an example."""
    geometry, batch, kernel = problem.geometry, problem.batch, problem.weights.kernel
    examples, _, types, rows, columns = batch.poses.shape
    poses, activations, mask = _reshaped(
        (batch.poses, batch.activations, batch.mask), 2, (examples, *geometry.grid)
    )
    planes = poses.reshape(examples, *geometry.grid, types * rows, columns)
    filters = kernel.swapaxes(-3, -2).reshape(*geometry.window, columns, -1)
    votes = convolve_planes(planes.astype(problem.dtype), filters.astype(problem.dtype), geometry)
    count = examples * problem.positions
    votes = votes.reshape(count, types, rows, problem.parents, kernel.shape[-1]).swapaxes(2, 3)
    votes = at_least_float32(votes).reshape(count, types, problem.parents, problem.dim)

    is_real = jnp.ones_like(activations) if mask is None else mask.astype(activations.dtype)
    real = window_sums(is_real, geometry)

    def mean(x: Array) -> Array:
        sums = window_sums(x, geometry)
        return sums / jnp.expand_dims(jnp.maximum(real, 1), range(2, sums.ndim)).astype(x.dtype)

    is_full = mask is None and not geometry.has_empty_windows()
    sums = batch._replace(
        votes=votes[:, None],
        poses=mean(poses)[:, None],
        activations=mean(activations)[:, None],
        mask=None if is_full else real[:, None] > 0,
    )
    weights = Weights(problem.weights.params)
    return dataclasses.replace(
        problem, geometry=Geometry(), dtype=votes.dtype, weights=weights, batch=sums
    )
