"""Runs any rule as a layer: checks the shapes, and flattens the batch and the grid."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._checks import InputError, at_least_float32, check_mask, check_rank, check_shape
from capsjax._kernels import Geometry, convolve_planes, patches, window_sums
from capsjax.routing._flat import route, route_given
from capsjax.routing._problem import Children, Request, Rule, Weights


def route_layer(
    rule: Rule, geometry: Geometry, request: Request, weights: Weights, children: Children
) -> Any:
    """Route `[..., *grid, B, P, Q]` through a kernel `[*window, B or 1, C, Q, R]`.

    The children have been through `Children.masked`, and the coordinates are `[*grid, P]`.

    Returns:
        The values per parent, `[..., *out, C, ...]`. The couplings are `[..., *out, *window, B, C]`;
        for summed windows `[..., *out, B, C]`; and with no window `[..., *grid, B, C]`.
    """
    *lead, types = children.activations.shape
    batch = lead[: len(lead) - geometry.rank]
    geometry = geometry.over(lead[len(batch) :])
    examples, cells = math.prod(batch), math.prod(geometry.grid)
    if geometry.summed:
        children = _reshaped(children, (examples, *geometry.grid, types))
        parents, seen = _route_summed(rule, geometry, request, weights, children), ()
    elif geometry.window:
        children = _reshaped(children, (examples, cells, types))
        parents, seen = _route_windows(rule, geometry, request, weights, children), geometry.window
    else:
        if weights.coordinates is not None:
            each_cell = weights.coordinates.reshape(cells, children.poses.shape[-2])
            weights = weights._replace(coordinates=jnp.repeat(each_cell, types, 0))
        children = _reshaped(children, (examples, 1, cells * types))
        parents, seen = route(rule, geometry, request, weights, children), geometry.grid

    out, couplings = (*batch, *geometry.out), parents.couplings
    if couplings is not None:
        couplings = couplings.swapaxes(-1, -2).reshape(*out, *seen, types, couplings.shape[-2])
    each = jax.tree.map(lambda x: x.reshape(*out, *x.shape[2:]), parents._replace(couplings=None))
    return each._replace(couplings=couplings)


def _reshaped(children: Children, shape: tuple[int, ...]) -> Children:
    rank = children.activations.ndim
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[rank:]), children)


def _route_windows(
    rule: Rule, geometry: Geometry, request: Request, weights: Weights, children: Children
) -> Any:
    weights = weights._replace(kernel=weights.kernel.reshape(-1, *weights.kernel.shape[-3:]))
    if geometry.competes:
        return route(rule, geometry, request, weights, children)
    # Competing with later windows would let the future in, so each is an example of its own.
    poses, activations, mask = children
    examples, cells, types, *pose = poses.shape
    mask = jnp.ones_like(activations, bool) if mask is None else mask
    poses = poses.reshape(examples, cells, types * math.prod(pose))
    shape = (examples * math.prod(geometry.out), 1, len(weights.kernel))
    windows = Children(
        patches(poses, geometry).reshape(*shape, *pose),
        patches(activations, geometry).reshape(shape),
        patches(mask, geometry).reshape(shape),
    )
    return route(rule, Geometry(), request, weights, windows)


def _route_summed(
    rule: Rule, geometry: Geometry, request: Request, weights: Weights, children: Children
) -> Any:
    """Each child type casts one vote, the sum of its window's, and each position is routed alone."""
    poses, activations, mask = children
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
    return route_given(rule, request, weights.params, votes, means)


def output_mask(geometry: Geometry, mask: Array) -> Array:
    """Turn a mask `[..., *grid]` into that of the windows with a real cell."""
    check_rank("mask", mask, ("grid",) * geometry.rank)
    lead, geometry = mask.shape[: -geometry.rank], geometry.over(mask.shape[-geometry.rank :])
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
