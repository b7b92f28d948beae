"""Ordinary convolutions that are fast on a CPU.

XLA's CPU gradient of a large strided convolution, such as CapsNet's second, is many times
slower than it need be, and that of a 3x3 one about three times. Every other platform
keeps XLA's own convolution.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from capsjax._kernels._chunks import Chunking
from capsjax._kernels._contract import fence
from capsjax._kernels._looped import convolve_in_loop
from capsjax._kernels._rows import Sliding, patches
from capsjax._kernels._winograd import convolve_3x3

# The transform's matrices are dense in the number of cells, so it suits small grids only.
_MAX_FOURIER_CELLS = 400
# Winograd's transforms cost the same per channel, so they pay only when there are many.
_MIN_WINOGRAD_CHANNELS = 32
# XLA's own convolution allocates about 3 KB for each pixel of the batch, outside its memory plan.
_MANY_PIXELS, _PARTS = 2**18, 8


def convolve(
    x: Array,
    kernel: Array,
    strides: Sequence[int],
    padding: str,
    *,
    in_loop: bool = False,
    **options: Any,
) -> Array:
    """`lax.conv_general_dilated` for channels last, as `nnx.Conv` calls it.

    With `in_loop`, the gradient is fast inside a loop too, but there is no forward mode.
    """
    dilations = (*(options.get("lhs_dilation") or ()), *(options.get("rhs_dilation") or ()))
    is_plain = padding in ("VALID", "SAME") and math.prod(dilations) == 1
    is_plain = is_plain and options.get("feature_group_count", 1) == 1

    def as_xla(x: Array, kernel: Array) -> Array:
        return lax.conv_general_dilated(x, kernel, strides, padding, **options)

    def on_cpu(x: Array, kernel: Array) -> Array:
        whole = convolve_in_loop if in_loop else lax.conv_general_dilated
        direct = functools.partial(_in_parts, functools.partial(whole, **options))
        return _on_cpu(x, kernel, tuple(strides), padding, direct)

    platform = Chunking.current().platform
    if not is_plain or platform not in (None, "cpu"):
        return as_xla(x, kernel)
    if platform == "cpu":
        return on_cpu(x, kernel)
    return lax.platform_dependent(x, kernel, cpu=on_cpu, default=as_xla)


def _in_parts(whole: Callable[..., Array], x: Array, *rest: Any) -> Array:
    if not isinstance(pixels := math.prod(x.shape[:-1]), int) or pixels < _MANY_PIXELS:
        return whole(x, *rest)
    return jnp.concatenate([whole(part, *rest) for part in jnp.array_split(x, min(len(x), _PARTS))])


def _on_cpu(
    x: Array, kernel: Array, strides: tuple[int, ...], padding: str, direct: Callable[..., Array]
) -> Array:
    window = kernel.shape[:-2]
    if math.prod((*window, *strides)) == 1:
        return x @ kernel.reshape(kernel.shape[-2:])
    # Patches are cheap if they are no larger than the output, or than three inputs.
    sliding = Sliding(x.shape[1:-1], window, strides, padding)
    cells = math.prod(sliding.grid)
    copied = math.prod(window) * min(math.prod(sliding.out), cells / math.prod(strides))
    if math.prod(kernel.shape[:-1]) <= kernel.shape[-1] or copied <= 3 * cells:
        flat = x.reshape(x.shape[0], cells, x.shape[-1])
        y = fence(patches(flat, sliding)) @ kernel.reshape(-1, kernel.shape[-1])
        return y.reshape(x.shape[0], *sliding.out, kernel.shape[-1])
    if max(strides) > 1 and x.shape[0] != 0:
        return _by_phases(x, kernel, sliding, direct)
    is_wide = min(kernel.shape[-2:]) >= _MIN_WINOGRAD_CHANNELS and x.dtype.itemsize >= 4
    if window == (3, 3) and is_wide and x.shape[0] != 0:
        border = int(padding == "SAME")
        return convolve_3x3(jnp.pad(x, [(0, 0), *[(border, border)] * 2, (0, 0)]), kernel)
    return direct(x, kernel, strides, padding)


def _by_phases(x: Array, kernel: Array, sliding: Sliding, direct: Callable[..., Array]) -> Array:
    """A strided convolution is a plain one on a coarser grid whose channels hold the phases."""
    rank, strides = len(sliding.grid), sliding.strides
    x = jnp.pad(x, [(0, 0), *sliding.pads, (0, 0)])
    taps = tuple(-(-w // s) for w, s in zip(sliding.window, strides, strict=True))
    cells = tuple(n + k - 1 for n, k in zip(sliding.out, taps, strict=True))
    # The direct gradient slides the kernel over every cell, however few the outputs are.
    direct_cost = math.prod(cells) * kernel.size
    x = _fold_strides(jnp.moveaxis(x, 0, rank), cells, strides).swapaxes(1, 2)
    kernel = _fold_strides(kernel, taps, strides)
    size, inputs, outputs = math.prod(cells), math.prod(kernel.shape[1:3]), kernel.shape[-1]
    x, kernel = x.reshape(*cells, x.shape[1], inputs), kernel.reshape(*taps, inputs, outputs)
    fourier_cost = size * inputs * (2 * outputs + size)
    if size <= _MAX_FOURIER_CELLS and x.dtype.itemsize >= 4 and 2 * fourier_cost < direct_cost:
        return jnp.moveaxis(_by_fourier(x, kernel), rank, 0)
    return direct(jnp.moveaxis(x, rank, 0), kernel, (1,) * rank, "VALID")


def _by_fourier(x: Array, kernel: Array) -> Array:
    """Convolve `[*cells, batch, inputs]` with no stride or padding, frequency by frequency."""
    *cells, batch, inputs = x.shape
    *taps, _, outputs = kernel.shape
    to_spectrum, kernel_to_spectrum, from_spectrum = (
        matrix.astype(x.dtype) for matrix in _fourier_matrices(tuple(cells), tuple(taps))
    )
    frequencies = len(to_spectrum)
    x = to_spectrum.reshape(2 * frequencies, -1) @ fence(x).reshape(math.prod(cells), -1)
    x = x.reshape(frequencies, 2 * batch, inputs)
    kernel = fence(kernel).reshape(math.prod(taps), -1)

    def with_part(part: int) -> Array:
        products = x @ (kernel_to_spectrum[part] @ kernel).reshape(frequencies, inputs, outputs)
        return from_spectrum[part] @ products.reshape(2 * frequencies, -1)

    out = (n - k + 1 for n, k in zip(cells, taps, strict=True))
    return (with_part(0) + with_part(1)).reshape(*out, batch, outputs)


def _fold_strides(x: Array, sizes: Sequence[int], strides: Sequence[int]) -> Array:
    """Pad or crop `[*grid, a, b]` to sizes * strides, and make it `[cells, phases, a, b]`."""
    rank = len(sizes)
    ends = [(0, n * s - g, 0) for n, s, g in zip(sizes, strides, x.shape[:rank], strict=True)]
    x = lax.pad(x, jnp.zeros((), x.dtype), [*ends, (0, 0, 0), (0, 0, 0)])
    x = x.reshape(*itertools.chain(*zip(sizes, strides, strict=True)), *x.shape[rank:])
    x = x.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2), 2 * rank, 2 * rank + 1)
    return x.reshape(math.prod(sizes), math.prod(strides), *x.shape[-2:])


@functools.cache
def _fourier_matrices(
    cells: tuple[int, ...], taps: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The discrete Fourier transform in real arithmetic, on half of the spectrum.

    Returns:
        The input's transform `[frequencies, 2, cells]`; the kernel's `[2, frequencies, taps]`;
        and the inverse `[2, outputs, frequencies * 2]`, which also recombines the products of
        real and imaginary parts.
    """

    def points(shape: Sequence[int]) -> np.ndarray:
        return np.indices(shape).reshape(len(shape), -1).T

    every = points(cells)
    index, mirror = np.arange(len(every)), np.ravel_multi_index(tuple((-every % cells).T), cells)
    kept = index <= mirror
    weights = np.where(index == mirror, 1, 2)[kept] / len(every)

    def waves(shape: Sequence[int]) -> np.ndarray:
        return np.exp(2j * np.pi * (every[kept] / cells) @ points(shape).T)

    signal, kernel = waves(cells).conj(), waves(taps)
    inverse = waves([n - k + 1 for n, k in zip(cells, taps, strict=True)]).T * weights
    # The real part of inverse * (x_re + i x_im) * (k_re + i k_im), term by term.
    with_real = np.stack([inverse.real, -inverse.imag], -1)
    with_imaginary = np.stack([-inverse.imag, -inverse.real], -1)
    return (
        np.stack([signal.real, signal.imag], 1),
        np.stack([kernel.real, kernel.imag]),
        np.stack([with_real, with_imaginary]).reshape(2, len(inverse), -1),
    )
