"""Runs any rule as a layer: checks the shapes, and flattens the batch and the grid."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._checks import at_least_float32, broadcast, check_mask, check_rank, check_shape
from capsjax._errors import InputError
from capsjax._kernels import Geometry, convolve_planes, patches, unsharded, window_sums
from capsjax.routing._flat import route, route_given
from capsjax.routing._problem import Batch, Children, Outset, Request, Rule, Weights


def layer_inputs(
    geometry: Geometry,
    weights: Weights,
    children: Children,
    parent_mask: Array | None = None,
    start: Array | None = None,
) -> tuple[Weights, Batch]:
    """Check what is said of the parents, apply the masks, and leave only the batch sharded."""
    batch_rank = children.activations.ndim - 1 - geometry.rank
    lead = children.activations.shape[:batch_rank]
    out = geometry.over(children.activations.shape[batch_rank:-1]).out
    parents, _, columns = weights.kernel.shape[-3:]
    rows = children.poses.shape[-2]
    parent_mask = broadcast("parent_mask", parent_mask, lead, (parents,), "parents")
    start = broadcast(
        "start", start, (*lead, *out), (parents, rows, columns), "parents, rows, columns"
    )
    children, parent_mask, start = unsharded((children, parent_mask, start), batch_rank)
    if parent_mask is not None:
        parent_mask = parent_mask.astype(bool)
        children = children.without_orphans(parent_mask)
        parent_mask = parent_mask.reshape(*lead, *(1 for _ in out), parents)
        parent_mask = jnp.broadcast_to(parent_mask, (*lead, *out, parents))
    if start is not None:
        start = start.reshape(*lead, *out, parents, rows * columns)
    return unsharded(weights), Batch(children.masked(), Outset(parent_mask, start))


def route_layer(
    rule: Rule, geometry: Geometry, request: Request, weights: Weights, batch: Batch
) -> Any:
    """Route `[..., *grid, B, P, Q]` through a kernel `[*window, B or 1, C, Q, R]`.

    The batch is from `layer_inputs`, and the weights' coordinates are `[*grid, P]`.

    Returns:
        The values per parent, `[..., *out, C, ...]`. The couplings are
        `[..., *out, *window, B, C]`; for summed windows `[..., *out, B, C]`; and with no window
        `[..., *grid, B, C]`.
    """
    children, outset = batch
    *lead, types = children.activations.shape
    batch_shape = lead[: len(lead) - geometry.rank]
    geometry = geometry.over(lead[len(batch_shape) :])
    examples, cells = math.prod(batch_shape), math.prod(geometry.grid)
    out = (*batch_shape, *geometry.out)
    outset = _reshaped(outset, len(out), (examples, math.prod(geometry.out)))
    seen: tuple[int, ...] = ()  # The axes of one parent's children, before their types.
    if geometry.summed:
        children = _reshaped(children, len(lead), (examples, *geometry.grid))
        parents = _route_summed(rule, geometry, request, weights, Batch(children, outset))
    elif geometry.window:
        children = _reshaped(children, len(lead), (examples, cells))
        seen = geometry.window
        parents = _route_windows(rule, geometry, request, weights, Batch(children, outset))
    else:
        if weights.coordinates is not None:
            each_cell = weights.coordinates.reshape(cells, children.poses.shape[-2])
            weights = weights._replace(coordinates=jnp.repeat(each_cell, types, 0))
        children = _reshaped(children, len(lead) + 1, (examples, 1, cells * types))
        seen = geometry.grid
        parents = route(rule, geometry, request, weights, Batch(children, outset))

    couplings = parents.couplings
    if couplings is not None:
        couplings = couplings.swapaxes(-1, -2).reshape(*out, *seen, types, couplings.shape[-2])
    return _reshaped(parents._replace(couplings=None), 2, out)._replace(couplings=couplings)


def _reshaped(tree: Any, rank: int, shape: tuple[int, ...]) -> Any:
    """Give the first `rank` axes of each array another shape."""
    return jax.tree.map(lambda x: x.reshape((*shape, *x.shape[rank:])), tree)


def _route_windows(
    rule: Rule, geometry: Geometry, request: Request, weights: Weights, batch: Batch
) -> Any:
    weights = weights._replace(kernel=weights.kernel.reshape(-1, *weights.kernel.shape[-3:]))
    if geometry.competes:
        return route(rule, geometry, request, weights, batch)
    # Competing with later windows would let the future in, so each is an example of its own.
    poses, activations, mask, _ = batch.children
    examples, cells, types, *pose = poses.shape
    mask = jnp.ones_like(activations, bool) if mask is None else mask
    poses = poses.reshape(examples, cells, types * math.prod(pose))
    shape = (examples * math.prod(geometry.out), 1, len(weights.kernel))
    windows = Children(
        patches(poses, geometry).reshape(*shape, *pose),
        patches(activations, geometry).reshape(shape),
        patches(mask, geometry).reshape(shape),
    )
    outset = _reshaped(batch.outset, 2, shape[:2])
    return route(rule, Geometry(), request, weights, Batch(windows, outset))


def _route_summed(
    rule: Rule, geometry: Geometry, request: Request, weights: Weights, batch: Batch
) -> Any:
    """Each child type casts one vote, its window's sum, and each position is routed alone."""
    poses, activations, mask, _ = batch.children
    examples, *grid, types, rows, columns = poses.shape
    parents, _, out_columns = weights.kernel.shape[-3:]
    dtype = request.dtype or jnp.result_type(poses, weights.kernel)
    planes = poses.reshape(examples, *grid, types * rows, columns)
    kernel = weights.kernel.swapaxes(-3, -2).reshape(*geometry.window, columns, -1)
    votes = convolve_planes(planes.astype(dtype), kernel.astype(dtype), geometry)
    count = examples * math.prod(geometry.out)
    votes = votes.reshape(count, types, rows, parents, out_columns).swapaxes(2, 3)
    votes = at_least_float32(votes).reshape(count, types, parents, rows * out_columns)

    is_real = jnp.ones_like(activations) if mask is None else mask.astype(activations.dtype)
    real = window_sums(is_real, geometry)

    def mean(x: Array) -> Array:
        sums = window_sums(x, geometry)
        return sums / jnp.expand_dims(jnp.maximum(real, 1), range(2, sums.ndim)).astype(x.dtype)

    is_full = mask is None and not geometry.has_empty_windows()
    means = Children(mean(poses), mean(activations), None if is_full else real > 0)
    outset = _reshaped(batch.outset, 2, (count,))
    return route_given(rule, request, weights.params, parents, votes, Batch(means, outset))


def output_mask(geometry: Geometry, mask: Array) -> Array:
    """Turn a mask `[..., *grid]` into that of the windows with a real cell."""
    check_rank("mask", mask, ("grid",) * geometry.rank)
    lead = mask.shape[: -geometry.rank]
    geometry = geometry.over(mask.shape[-geometry.rank :])
    cells = jnp.asarray(mask, bool).reshape(*lead, math.prod(geometry.grid), 1)
    return patches(cells, geometry).any(-1).reshape(*lead, *geometry.out)


def check_kernel(kernel: Array) -> tuple[int, ...]:
    """Check the rank of a convolutional layer's kernel, and return its shape."""
    if not 5 <= kernel.ndim <= 7:
        raise InputError(
            "Expected a kernel of shape [*window, child types, parent types, Q, R] with a window "
            f"of 1 to 3 axes, but received {kernel.shape}."
        )
    return kernel.shape


def check_children(
    poses: Array, activations: Array, grid_rank: int, capsules: Sequence[int | None] = (None,) * 3
) -> None:
    """Check a layer's input; `capsules` are the types, rows and columns, where they are fixed."""
    axes = (*["grid"] * grid_rank, "types", "rows", "columns")
    check_rank("poses", poses, axes)
    sizes = (fixed or size for fixed, size in zip(capsules, poses.shape[-3:], strict=True))
    check_shape("poses", poses, (*poses.shape[:-3], *sizes), ", ".join(("...", *axes)))
    check_shape("activations", activations, poses.shape[:-2], ", ".join(("...", *axes[:-2])))


def expand_mask(mask: Array | None, activations: Array) -> Array | None:
    """Accept one flag per capsule, or one per grid cell for all of its types."""
    if mask is None:
        return None
    if mask.shape == activations.shape[:-1]:
        mask = jnp.broadcast_to(mask[..., None], activations.shape)
    return check_mask(mask, activations.shape, "..., *grid, types")
