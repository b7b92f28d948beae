"""Copies a grid's cells into overlapping windows, and sums them back.

The gradient of a gather is a scatter with repeated indices, which a GPU adds up in no fixed order.
Here it is another gather, so that a run repeats exactly.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from capsjax._core._contract import fence
from capsjax._core._geometry import Geometry
from capsjax._core._primitives import (
    define,
    has_primitives,
    lowered,
)


def patches(x: Array, geometry: Geometry) -> Array:
    """Turn `[..., cells, types]` into `[..., positions, slots * types]`, with 0 for padding."""
    if not geometry.window:
        return x
    if jnp.issubdtype(x.dtype, jnp.inexact):
        x = _moved(x, geometry, sums=False)
    else:
        x = _take_rows(x, geometry.cells(), 0)
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def window_poses(poses: Array, geometry: Geometry) -> Array:
    """Turn one example's `[cells, types, P, Q]` into `[N, P * Q, I]`."""
    planes = jnp.moveaxis(poses.reshape(*poses.shape[:2], poses.shape[2] * poses.shape[3]), -1, 0)
    return fence(patches(fence(planes), geometry).swapaxes(0, 1))


def across_windows(x: Array, geometry: Geometry, *, largest: bool) -> Array:
    """Sum `[positions, slots * types]` over each child's windows, or take the largest.

    The result has the same shape, with a child's value in each of its slots and 0 in padding.
    """
    x = x.reshape(len(x), math.prod(geometry.window), -1)
    if largest:
        per_cell = _by_cell(x, geometry, -jnp.inf).max(-2)
    else:
        per_cell = _moved(x, geometry, sums=True)
    return fence(patches(fence(per_cell), geometry))


def window_sums(x: Array, geometry: Geometry) -> Array:
    """Sum `[E, *grid, ...]` over each window: `[E * positions, ...]`."""
    for axis, pads in enumerate(geometry.pads):
        stride, count = geometry.strides[axis], geometry.out[axis]
        spread, stride = (stride, 1) if geometry.transposed else (1, stride)
        margins = [(0, 0, 0)] * x.ndim
        margins[axis + 1] = (*pads, spread - 1)
        x = lax.pad(x, jnp.zeros((), x.dtype), margins)
        starts = range(0, geometry.spans[axis], geometry.dilation[axis])
        length = (count - 1) * stride + 1
        slices = (lax.slice_in_dim(x, n, n + length, stride, axis + 1) for n in starts)
        x = functools.reduce(jnp.add, slices)
    return x.reshape(x.shape[0] * math.prod(geometry.out), *x.shape[geometry.rank + 1 :])


def _moved(x: Array, geometry: Geometry, *, sums: bool) -> Array:
    function = _primitive.bind if has_primitives() else _gathered
    return function(x, geometry=geometry, sums=sums)


def _take_rows(x: Array, rows: np.ndarray, fill: float) -> Array:
    """Index the second-last axis, where one past the end stands for `fill`."""
    if rows.max() == x.shape[-2]:
        x = jnp.concatenate([x, jnp.full_like(x[..., :1, :], fill)], axis=-2)
    return x.at[..., rows, :].get(mode="promise_in_bounds")


def _by_cell(x: Array, geometry: Geometry, fill: float) -> Array:
    """Turn `[..., positions, slots, types]` into `[..., cells, slots, types]`."""
    *lead, positions, slots, types = x.shape
    rows = np.minimum(geometry.positions() * slots + np.arange(slots), positions * slots)
    return _take_rows(x.reshape(*lead, positions * slots, types), rows.astype(np.int32), fill)


def _gathered(x: Array, *, geometry: Geometry, sums: bool) -> Array:
    return _by_cell(x, geometry, 0).sum(-2) if sums else _take_rows(x, geometry.cells(), 0)


def _on_cpu(x: Array, *, geometry: Geometry, sums: bool) -> Array:
    """A CPU scatters in order, and faster than it gathers and sums."""
    if not sums:
        return _take_rows(x, geometry.cells(), 0)
    cells = math.prod(geometry.grid)
    zeros = lax.full_like(x, 0, shape=(*x.shape[:-3], cells + 1, x.shape[-1]))
    return zeros.at[..., geometry.cells(), :].add(x, mode="promise_in_bounds")[..., :cells, :]


def _abstract(x: Any, **options: Any) -> Any:
    return jax.make_jaxpr(lambda x: _gathered(x, **options))(x).out_avals[0]


def _transpose(cotangent: Array, _: object, *, geometry: Geometry, sums: bool) -> list[Array]:
    return [_primitive.bind(cotangent, geometry=geometry, sums=not sums)]


def _batch(args: Sequence[Array], axes: Sequence[int], **options: Any) -> tuple[Array, int]:
    return _primitive.bind(jnp.moveaxis(args[0], axes[0], 0), **options), 0


_primitive = define(
    "capsjax_patches",
    run=_gathered,
    abstract=_abstract,
    transpose=_transpose,
    batch=_batch,
    lowerings={None: lowered(_gathered), "cpu": lowered(_on_cpu)},
)
