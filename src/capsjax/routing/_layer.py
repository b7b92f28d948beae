"""Runs any rule as a layer: cuts the windows, makes the votes and chunks the batch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax._checks import check_mask, check_rank, check_shape
from capsjax.routing._chunks import map_in_chunks
from capsjax.routing._primitives import contract, fence
from capsjax.routing._votes import Votes
from capsjax.routing._windows import Windows

# Maps the votes and the rule's parameters to values per parent and the couplings [N, J, I].
Route = Callable[[Votes, Any], tuple[Any, Array | None]]


def route_windows(
    route: Route,
    params: Any,
    poses: Array,
    activations: Array,
    kernel: Array,
    *,
    strides: int | tuple[int, ...],
    padding: str,
    mask: Array | None,
    dtype: DTypeLike | None = None,
) -> tuple[Any, Array | None]:
    """Route `[..., *grid, B, P, Q]` through a kernel `[*window, B, C, Q, R]`.

    Returns:
        The values per parent, `[..., *out, C, ...]`, and the couplings,
        `[..., *out, *window, B, C]`, unless `route` drops them.
    """
    if not 5 <= kernel.ndim <= 7:
        raise ValueError(
            "Expected a kernel of shape [*window, child types, parent types, Q, R] with a window "
            f"of 1 to 3 axes, but received {kernel.shape}."
        )
    *window, types, parent_types, _, _ = kernel.shape
    check_children(poses, activations, len(window), (types, None, kernel.shape[-2]))
    batch, grid = poses.shape[: -3 - len(window)], poses.shape[-3 - len(window) : -3]
    windows = Windows.over(grid, window, strides, padding)
    kernel = kernel.reshape(-1, *kernel.shape[-3:])
    parents, couplings = _route(
        route, params, poses, activations, kernel, mask, None, len(batch), windows, None, dtype
    )
    parents = jax.tree.map(lambda x: x.reshape(*batch, *windows.out, *x.shape[2:]), parents)
    if couplings is not None:
        couplings = couplings.reshape(*batch, *windows.out, *window, types, parent_types)
    return parents, couplings


def route_all(
    route: Route,
    params: Any,
    poses: Array,
    activations: Array,
    kernel: Array,
    *,
    grid_rank: int,
    offsets: Array | None,
    mask: Array | None,
    dtype: DTypeLike | None = None,
) -> tuple[Any, Array | None]:
    """Route all of `[..., *grid, B, P, Q]` through a kernel `[B, C, Q, R]` that cells share.

    `offsets`, `[*grid, P, R]`, are added to the votes of each cell.

    Returns:
        The values per parent, `[..., C, ...]`, and the couplings, `[..., *grid, B, C]`, unless
        `route` drops them.
    """
    types, parent_types, columns, _ = kernel.shape
    check_children(poses, activations, grid_rank, (types, None, columns))
    batch = poses.shape[: -3 - grid_rank]
    kernel = jnp.tile(kernel, (math.prod(poses.shape[len(batch) : -3]), 1, 1, 1))
    if offsets is not None:
        offsets = jnp.repeat(offsets.reshape(-1, math.prod(offsets.shape[-2:])), types, 0).T
    shared = types if grid_rank else None
    parents, couplings = _route(
        route, params, poses, activations, kernel, mask, offsets, len(batch), None, shared, dtype
    )
    parents = jax.tree.map(lambda x: x.reshape(*batch, *x.shape[2:]), parents)
    if couplings is not None:
        couplings = couplings.reshape(*activations.shape, parent_types)
    return parents, couplings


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


def _route(
    route: Route,
    params: Any,
    poses: Array,
    activations: Array,
    kernel: Array,
    mask: Array | None,
    offsets: Array | None,
    batch_rank: int,
    windows: Windows | None,
    shared_types: int | None,
    dtype: DTypeLike | None,
) -> tuple[Any, Array | None]:
    """Route N positions of I children to J parents; results are `[examples, N, ...]`."""
    children, parents, columns, out_columns = kernel.shape
    rows = poses.shape[-2]
    vote_dtype = jnp.result_type(poses, kernel, float) if dtype is None else dtype
    wide = jnp.promote_types(vote_dtype, jnp.float32)

    mask = expand_mask(mask, activations)
    if mask is not None:
        poses = jnp.where(mask[..., None, None], poses, 0)
        activations = jnp.where(mask, activations, 0)
    cells = (1, children) if windows is None else (math.prod(windows.grid), poses.shape[-3])
    flat = (math.prod(poses.shape[:batch_rank]), *cells)
    examples = (
        jnp.moveaxis(poses.astype(vote_dtype).astype(wide).reshape(*flat, rows * columns), -1, 1),
        activations.reshape(flat).astype(wide),
        None if mask is None else mask.reshape(flat),
    )
    kernel = fence(kernel.astype(vote_dtype).astype(wide).transpose(1, 2, 3, 0))

    def patches(x: Array) -> Array:
        return x if windows is None else windows.patches(x)

    def route_example(shared: Any, example: Any) -> tuple[Any, Array | None]:
        kernel, offsets, params = shared
        poses, activations, mask = example
        mask = patches(jnp.ones(cells, bool) if mask is None else mask)[:, None]
        poses = fence(patches(poses).swapaxes(0, 1))  # [N, P * Q, I]
        matrices = poses.reshape(-1, 1, rows, columns, 1, children)
        values = contract(matrices, kernel[None, :, None], axis=3)  # [N, J, P, R, I]
        values = values.reshape(-1, parents, rows * out_columns, children)
        if offsets is not None:
            values = values + jnp.where(mask, offsets[None].astype(wide), 0)[:, None]
        values = fence(values.astype(vote_dtype)).astype(wide)
        votes = Votes(
            values, fence(patches(activations)[:, None]), mask, poses, windows, shared_types
        )
        result, couplings = route(votes, params)
        return result, None if couplings is None else votes._per_pair(couplings).swapaxes(1, 2)

    positions = 1 if windows is None else math.prod(windows.out)
    example_bytes = positions * children * parents * rows * out_columns * wide.itemsize
    return map_in_chunks(route_example, (kernel, offsets, params), examples, example_bytes)
