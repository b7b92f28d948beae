"""Runs any rule as a layer: checks the shapes, and flattens the batch and the grid."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._checks import InputError, at_least_float32, check_mask, check_rank, check_shape
from capsjax._kernels import Parents, convolve_planes, patches, window_sums
from capsjax.routing._problem import Children, Geometry, Request, Rule, Weights, route, route_cast
from capsjax.routing._windows import Window, Windows


def route_windows(
    rule: Rule,
    weights: Weights,
    children: Children,
    request: Request,
    window: Window,
) -> Parents:
    """Route `[..., *grid, B, P, Q]` through a kernel `[*window, B, C, Q, R]`.

    Returns:
        The values per parent, `[..., *out, C, ...]`, and couplings `[..., *out, *window, B, C]`.
    """
    types, parent_types, columns, _ = weights.kernel.shape[-4:]
    check_children(*children[:2], rank := len(window.size), (types, None, columns))
    shape = children.activations.shape
    batch, windows = shape[: -1 - rank], window.over(shape[-1 - rank : -1])
    weights = weights._replace(kernel=weights.kernel.reshape(-1, *weights.kernel.shape[-3:]))
    flat = _flatten(children, (math.prod(batch), math.prod(windows.grid), types))
    if window.padding == "CAUSAL":  # Competing with later windows would let the future in.
        parents = route(rule, Geometry(), request, weights, _as_examples(flat, windows))
    else:
        parents = route(rule, Geometry(windows), request, weights, flat)
    return _unflatten(parents, (*batch, *windows.out), (*window.size, types, parent_types))


def _as_examples(children: Children, windows: Windows) -> Children:
    """Make each window an example of its own, with one cell that holds all of its children."""
    poses, activations, mask = children
    examples, cells, types, *pose = poses.shape
    mask = jnp.ones_like(activations, bool) if mask is None else mask
    poses = poses.reshape(examples, cells, types * math.prod(pose))
    shape = (examples * math.prod(windows.out), 1, math.prod(windows.window) * types)
    flat = (patches(x, windows).reshape(shape) for x in (activations, mask))
    return Children(patches(poses, windows).reshape(*shape, *pose), *flat)


def route_summed(
    rule: Rule,
    weights: Weights,
    children: Children,
    request: Request,
    window: Window,
    in_loop: bool,
) -> Parents:
    """`route_windows` with one vote for each child type: the sum of those of a window's cells.

    The kernel is `[*window, 1, C, Q, R]`. Each position is routed alone, and the couplings are
    `[..., *out, B, C]`.
    """
    rank, (parent_types, columns, out_columns) = len(window.size), weights.kernel.shape[-3:]
    *lead, types, rows, _ = children.poses.shape
    batch, windows = lead[:-rank], window.over(lead[-rank:])
    poses, activations, mask = _flatten(children, (math.prod(batch), *windows.grid, types))
    dtype = request.dtype or jnp.result_type(poses, weights.kernel)
    kernel = weights.kernel.swapaxes(-3, -2).reshape(*window.size, columns, -1)
    votes = convolve_planes(poses.astype(dtype), kernel.astype(dtype), windows, in_loop)
    count = poses.shape[0] * math.prod(windows.out)
    votes = votes.reshape(count, types, rows, parent_types, out_columns).swapaxes(2, 3)
    votes = at_least_float32(votes).reshape(count, types, parent_types, rows * out_columns)

    real = window_sums(jnp.ones_like(activations) if mask is None else mask, windows)

    def mean(x: Array) -> Array:
        sums = window_sums(x, windows)
        return sums / jnp.expand_dims(jnp.maximum(real, 1), range(2, sums.ndim)).astype(x.dtype)

    summed = Children(mean(poses), mean(activations), real > 0)
    parents = route_cast(rule, request, weights.params, votes, summed)
    return _unflatten(parents, (*batch, *windows.out), (types, parent_types))


def route_all(
    rule: Rule, weights: Weights, children: Children, request: Request, *, grid_rank: int
) -> Parents:
    """Route all of `[..., *grid, B, P, Q]` through a kernel `[B, C, Q, R]` that cells share.

    The offsets, `[*grid, P, R]`, are added to the votes of each cell.

    Returns:
        The values per parent, `[..., C, ...]`, and couplings `[..., *grid, B, C]`.
    """
    types, parent_types, columns, _ = weights.kernel.shape
    check_children(*children[:2], grid_rank, (types, None, columns))
    shape = children.activations.shape
    batch, each = shape[: -1 - grid_rank], shape[-1 - grid_rank :]
    if (offsets := weights.offsets) is not None:
        offsets = jnp.repeat(offsets.reshape(-1, math.prod(offsets.shape[-2:])), types, 0)
    flat = _flatten(children, (math.prod(batch), 1, math.prod(each)))
    geometry = Geometry(shared_types=types if grid_rank else None)
    parents = route(rule, geometry, request, weights._replace(offsets=offsets), flat)
    return _unflatten(parents, batch, (*each, parent_types))


def _flatten(children: Children, shape: tuple[int, ...]) -> Children:
    mask = expand_mask(children.mask, children.activations)
    return Children(
        children.poses.reshape(*shape, *children.poses.shape[-2:]),
        children.activations.reshape(shape),
        None if mask is None else mask.reshape(shape),
    )


def _unflatten(parents: Parents, lead: Sequence[int], pairs: Sequence[int]) -> Parents:
    couplings = parents.couplings
    if couplings is not None:
        couplings = couplings.swapaxes(-1, -2).reshape(*lead, *pairs)
    each = jax.tree.map(lambda x: x.reshape(*lead, *x.shape[2:]), parents._replace(couplings=None))
    return each._replace(couplings=couplings)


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
