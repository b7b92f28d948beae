"""A convolution with a large window, such as CapsNet's second, through a Fourier transform.

A strided convolution is a plain one on a coarser grid whose channels hold the phases. Its
transform is written as matrix products, so automatic differentiation gives a gradient as fast.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from capsjax._core import Geometry, fence

# The transform's matrices are dense in the number of cells, so it suits small grids only.
_MOST_CELLS = 400
# Beside the native convolution, it takes this many examples to pay for the kernel's transform.
_LEAST_EXAMPLES = 16


def _coarse(geometry: Geometry) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The coarser grid's cells, and the window's taps on it."""
    taps = tuple(-(-w // s) for w, s in zip(geometry.window, geometry.strides, strict=True))
    return tuple(n + k - 1 for n, k in zip(geometry.out, taps, strict=True)), taps


def pays(x: Array, kernel: Array, geometry: Geometry, *, has_kernel: bool) -> bool:
    """Whether it is faster than sliding the window, forward and backward."""
    size = math.prod(_coarse(geometry)[0])
    if x.dtype.itemsize < 4 or max(geometry.dilation) > 1 or size > _MOST_CELLS or x.shape[0] == 0:
        return False
    if has_kernel and len(x) < _LEAST_EXAMPLES:
        return False
    inputs = math.prod(geometry.strides) * kernel.shape[-2]
    cost = size * inputs * (2 * kernel.shape[-1] + size)
    return (4 if has_kernel else 2) * cost < size * kernel.size


def convolve(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """Convolve `[batch, *grid, channels]`."""
    cells, taps = _coarse(geometry)
    x = jnp.pad(x, [(0, 0), *geometry.pads, (0, 0)])
    x = _fold_strides(jnp.moveaxis(x, 0, geometry.rank), cells, geometry.strides).swapaxes(1, 2)
    kernel = _fold_strides(kernel, taps, geometry.strides)
    inputs = math.prod(kernel.shape[1:3])
    outputs = kernel.shape[-1]
    x, kernel = x.reshape(*cells, x.shape[1], inputs), kernel.reshape(*taps, inputs, outputs)
    return jnp.moveaxis(_by_fourier(x, kernel), geometry.rank, 0)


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
    index = np.arange(len(every))
    mirror = np.ravel_multi_index(tuple((-every % cells).T), cells)
    kept = index <= mirror
    weights = np.where(index == mirror, 1, 2)[kept] / len(every)

    def waves(shape: Sequence[int]) -> np.ndarray:
        return np.exp(2j * np.pi * (every[kept] / cells) @ points(shape).T)

    signal = waves(cells).conj()
    kernel = waves(taps)
    inverse = waves([n - k + 1 for n, k in zip(cells, taps, strict=True)]).T * weights
    # The real part of inverse * (x_re + i x_im) * (k_re + i k_im), term by term.
    with_real = np.stack([inverse.real, -inverse.imag], -1)
    with_imaginary = np.stack([-inverse.imag, -inverse.real], -1)
    return (
        np.stack([signal.real, signal.imag], 1),
        np.stack([kernel.real, kernel.imag]),
        np.stack([with_real, with_imaginary]).reshape(2, len(inverse), -1),
    )
