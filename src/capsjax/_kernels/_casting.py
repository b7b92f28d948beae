"""Makes votes from poses and weights, in JAX."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from capsjax._core import (
    Geometry,
    Problem,
    RoutingInputs,
    Weights,
    contract,
    fence,
    patches,
    window_poses,
    zero_unless,
)

# With more columns than this, a matrix product is faster than a sum that XLA fuses.
MOST_SMALL_COLUMNS = 8


def with_coordinates(weights: Weights, batch: RoutingInputs) -> tuple[Array, Array]:
    """The kernel and the poses, with one more row and column whose product adds the coordinates."""
    kernel, poses, column = weights.kernel, batch.poses, batch.coordinates
    if weights.coordinates is not None:
        column = zero_unless(batch.mask, jnp.broadcast_to(weights.coordinates, poses.shape[:-1]))
    if column is None:
        return kernel, poses
    last_column = jnp.eye(kernel.shape[-1], dtype=kernel.dtype)[-1]
    row = jnp.broadcast_to(last_column, kernel[..., :1, :].shape)
    return jnp.concatenate([kernel, row], -2), jnp.concatenate([poses, column[..., None]], -1)


def with_bias(problem: Problem, bias: Array) -> Problem:
    """The problem whose votes have a bias `[J, D, own]` added."""
    weights, batch = problem.weights, problem.batch
    bias = jnp.moveaxis(bias, -1, 0).astype(problem.wide_dtype)
    if problem.is_given:
        bias = jnp.tile(bias, (problem.children // len(bias), 1, 1))
        return dataclasses.replace(
            problem, batch=batch._replace(votes=batch.votes + bias[None, None])
        )
    # A bias is the product of an identity, appended to the pose, and more rows of the kernel.
    rows = batch.poses.shape[-2]
    more_rows = bias.reshape(*bias.shape[:2], rows, -1)
    identity = jnp.broadcast_to(jnp.eye(rows, dtype=bias.dtype), (*batch.poses.shape[:-1], rows))
    return dataclasses.replace(
        problem,
        weights=weights._replace(kernel=jnp.concatenate([weights.kernel, more_rows], -2)),
        batch=batch._replace(poses=jnp.concatenate([batch.poses, identity], -1)),
    )


def cast(kernel: Array, poses: Array, geometry: Geometry) -> Array:
    """Poses `[..., cells, types, P, Q]` times a kernel `[own, J, Q, R]`: `[..., N, I, J, D]`."""
    *lead, cells, types, rows, columns = poses.shape
    own, parents, _, out_columns = kernel.shape
    windows = patches(poses.reshape(*lead, cells, types * rows * columns), geometry)
    positions, children = windows.shape[-2], windows.shape[-1] // (rows * columns)
    windows = windows.reshape(*lead, positions, children // own, own, rows, columns)
    votes = jnp.einsum("...ipq,ijqr->...ijpr", windows, kernel, precision="highest")
    return votes.reshape(*lead, positions, children, parents, rows * out_columns)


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
