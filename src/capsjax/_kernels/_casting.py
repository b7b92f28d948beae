"""Makes votes from poses and weights, in JAX."""

import jax.numpy as jnp
from jaxtyping import Array

from capsjax._kernels._contract import contract, fence
from capsjax._kernels._geometry import Geometry
from capsjax._kernels._patches import patches

# With more columns than this, a matrix product is faster than a sum that XLA fuses.
MOST_SMALL_COLUMNS = 8


def cast(kernel: Array, poses: Array, geometry: Geometry) -> Array:
    """Poses `[..., cells, types, P, Q]` times a kernel `[own, J, Q, R]`: `[..., N, I, J, D]`."""
    *lead, cells, types, rows, columns = poses.shape
    own, parents, _, out_columns = kernel.shape
    windows = patches(poses.reshape(*lead, cells, types * rows * columns), geometry)
    positions, children = windows.shape[-2], windows.shape[-1] // (rows * columns)
    windows = windows.reshape(*lead, positions, children // own, own, rows, columns)
    votes = jnp.einsum("...ipq,ijqr->...ijpr", windows, kernel, precision="highest")
    return votes.reshape(*lead, positions, children, parents, rows * out_columns)


def window_poses(poses: Array, geometry: Geometry) -> Array:
    """Turn one example's `[cells, types, P, Q]` into `[N, P * Q, I]`."""
    planes = jnp.moveaxis(poses.reshape(*poses.shape[:2], poses.shape[2] * poses.shape[3]), -1, 0)
    return fence(patches(fence(planes), geometry).swapaxes(0, 1))


def cast_children_last(kernel: Array, poses: Array, geometry: Geometry) -> Array:
    """`cast` for one example, in the layout of `Votes`: `[N, J, D, I]`."""
    own, parents, columns, _ = kernel.shape
    if columns > MOST_SMALL_COLUMNS:
        return fence(cast(kernel, poses, geometry)).transpose(0, 2, 3, 1)
    windows = window_poses(poses, geometry)
    positions, _, children = windows.shape
    kernel = fence(jnp.tile(kernel, (children // own, 1, 1, 1)).transpose(1, 2, 3, 0))
    matrices = windows.reshape(positions, 1, -1, columns, 1, children)
    votes = contract(matrices, kernel[None, :, None], axis=3)  # [N, J, P, R, I]
    return votes.reshape(positions, parents, -1, children)
