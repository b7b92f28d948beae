"""Layers that sum each window before routing, which leaves many positions with few children."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from capsjax._kernels._chunks import Chunking, map_in_chunks
from capsjax._kernels._contract import contract, expand, fence
from capsjax._kernels._convolution import convolve
from capsjax._kernels._native import Options, Parents
from capsjax._kernels._rows import Sliding

_POSITIONS = 256  # Routed side by side, as the lanes of one array.


def convolve_planes(x: Array, kernel: Array, sliding: Sliding, in_loop: bool) -> Array:
    """Convolve `[E, *grid, B, P, Q]` with one kernel for all types and rows.

    Returns:
        `[E, *out, B, P, features]`.
    """
    examples, *grid, types, rows, columns = x.shape
    planes = jnp.moveaxis(x, (-3, -2), (1, 2)).reshape(examples * types * rows, *grid, columns)
    y = (_by_phase if sliding.transposed else _forward)(planes, kernel, sliding, in_loop)
    y = y.reshape(examples, types, rows, *sliding.out, kernel.shape[-1])
    return jnp.moveaxis(y, (1, 2), (-3, -2))


def _forward(x: Array, kernel: Array, sliding: Sliding, in_loop: bool) -> Array:
    letters = "HWD"[: len(sliding.grid)]
    return convolve(
        jnp.pad(x, [(0, 0), *sliding.pads, (0, 0)]),
        kernel,
        sliding.strides,
        "VALID",
        in_loop=in_loop,
        rhs_dilation=sliding.dilation,
        dimension_numbers=(f"N{letters}C", f"{letters}IO", f"N{letters}C"),
    )


def _by_phase(x: Array, kernel: Array, sliding: Sliding, in_loop: bool) -> Array:
    """A transposed convolution is a plain one for each remainder of a position by the strides."""
    rank, strides = len(sliding.grid), sliding.strides
    gaps = [(0, 0, step - 1) for step in sliding.dilation or (1,) * rank]
    kernel = lax.pad(kernel, jnp.zeros((), kernel.dtype), [*gaps, (0, 0, 0), (0, 0, 0)])
    sizes = [-(-n // s) for n, s in zip(sliding.out, strides, strict=True)]
    phases = []
    for phase in itertools.product(*map(range, strides)):
        shifts = np.array(phase) - [before for before, _ in sliding.pads]
        firsts = -shifts % strides  # The first slot that holds a cell.
        taps = kernel[tuple(map(slice, firsts, kernel.shape, strides))]
        if not taps.size:
            phases.append(jnp.zeros((x.shape[0], *sizes, kernel.shape[-1]), x.dtype))
            continue
        before = -((shifts + firsts) // strides)
        after = np.add(sizes, taps.shape[:rank]) - 1 - sliding.grid - before
        pads = [(int(a), int(b), 0) for a, b in zip(before, after, strict=True)]
        padded = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *pads, (0, 0, 0)])
        plain = Sliding(padded.shape[1:-1], taps.shape[:rank], (1,) * rank, "VALID")
        phases.append(_forward(padded, taps, plain, in_loop))
    y = jnp.stack(phases, -2).reshape(x.shape[0], *sizes, *strides, kernel.shape[-1])
    y = jnp.moveaxis(y, range(rank + 1, 2 * rank + 1), range(2, 2 * rank + 1, 2))
    y = y.reshape(x.shape[0], *np.multiply(sizes, strides).tolist(), kernel.shape[-1])
    return y[:, *map(slice, sliding.out)]


def window_sums(x: Array, sliding: Sliding) -> Array:
    """Sum `[E, *grid, ...]` over each window: `[E * positions, ...]`."""
    x = x.astype(jnp.float32) if x.dtype == bool else x
    zero = jnp.zeros((), x.dtype)
    for k, pads in enumerate(sliding.pads):
        stride, count = sliding.strides[k], sliding.out[k]
        spread, stride = (stride, 1) if sliding.transposed else (1, stride)
        x = lax.pad(
            x, zero, [(*pads, spread - 1) if a == k + 1 else (0, 0, 0) for a in range(x.ndim)]
        )
        starts = range(0, sliding.spans[k], sliding.dilation[k] if sliding.dilation else 1)
        slices = (
            lax.slice_in_dim(x, n, n + (count - 1) * stride + 1, stride, k + 1) for n in starts
        )
        x = functools.reduce(jnp.add, slices)
    return x.reshape(x.shape[0] * math.prod(sliding.out), *x.shape[len(sliding.grid) + 1 :])


def route_across(
    options: Options, biases: Array, votes: Array, mask: Array, settings: Chunking
) -> Parents:
    """Dynamic routing of votes `[E, I, J, D]`, with E as the axis that is vectorised.

    `biases` is `[iterations, J, D]`. The results are `[E, 1, J, ...]`.
    """
    count = votes.shape[0]
    groups = (count + _POSITIONS - 1) // _POSITIONS

    def grouped(x: Array) -> Array:
        spare = [(0, groups * _POSITIONS - count, 0)] + [(0, 0, 0)] * (x.ndim - 1)
        x = lax.pad(x, jnp.zeros((), x.dtype), spare)
        return x.reshape(groups, _POSITIONS, *x.shape[1:])

    def joined(x: Array) -> Array:
        x = x.reshape(groups * _POSITIONS, 1, *x.shape[2:])
        return x[:count] if isinstance(count, int) else x.take(jnp.arange(count), 0, mode="clip")

    size = _POSITIONS * math.prod(votes.shape[1:]) * votes.dtype.itemsize
    group = functools.partial(_route_group, options)
    found = map_in_chunks(group, biases, (grouped(votes), grouped(mask)), size, settings)
    return jax.tree.map(joined, found)


def _route_group(options: Options, biases: Array, group: tuple[Array, Array]) -> Parents:
    votes, mask = (fence(jnp.moveaxis(x, 0, -1)) for x in group)  # [I, J, D, N] and [I, N]
    logits = jnp.zeros_like(votes[:, :, 0])
    for iteration, bias in enumerate(biases.astype(votes.dtype), 1):
        top = lax.stop_gradient(fence(logits).max(1, keepdims=True))
        top = jnp.maximum(top, 0) if options.leaky else top
        weights = fence(jnp.exp(logits - top))
        total = contract(weights, axis=1)[:, None] + (jnp.exp(-top) if options.leaky else 0)
        couplings = fence(weights * expand(jnp.where(mask[:, None], 1 / total, 0), weights.shape))
        couplings = lax.stop_gradient(couplings) if options.stop_gradient else couplings
        sums = contract(couplings[:, :, None], votes, axis=0)
        sums = fence(sums + expand(bias[..., None], sums.shape))
        is_zero = (squared := contract(sums, sums, axis=1)) == 0
        factors = jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, squared)) / (1 + squared))
        poses = fence(sums * expand(fence(factors)[:, None], sums.shape))
        if iteration < len(biases):
            logits += contract(poses[None], votes, axis=2)
    return Parents(jnp.moveaxis(poses, -1, 0), None, None, couplings.transpose(2, 1, 0))
