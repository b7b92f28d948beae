"""A 3x3 convolution in a quarter of the multiplications (Lavin and Gray 2016).

Each 4x4 tile of the output is a product of polynomials, evaluated at six points per axis. All
steps are matrix products, so automatic differentiation gives a gradient that is as fast.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from capsjax._kernels._chunks import map_chunks
from capsjax._kernels._contract import fence
from capsjax._kernels._rows import Sliding

_TILE, _TAPS = 4, 3
_SPAN = _TILE + _TAPS - 1
# The sixth point is infinity. These five keep float32's error near 1e-5 of the outputs' size.
_POINTS = (0, 1, -1, 2, -0.5)
# The bytes of transformed input that stay in a core's cache.
_CHUNK_BYTES = 1 << 20


def convolve_3x3(x: Array, kernel: Array) -> Array:
    """Convolve `[batch, height, width, inputs]` with no stride or padding."""
    _, height, width, inputs = x.shape
    outputs = kernel.shape[-1]
    rows, columns = (-(-(side - _TAPS + 1) // _TILE) for side in (height, width))
    padded = [tiles * _TILE + _TAPS - 1 for tiles in (rows, columns)]
    cells = Sliding(tuple(padded), (_SPAN, _SPAN), (_TILE, _TILE), "VALID").cells().T.ravel()
    from_tile, from_kernel, to_tile = (matrix.astype(x.dtype) for matrix in _transforms())

    def convolve(weights: Array, x: Array) -> Array:
        count = x.shape[0]
        x = jnp.pad(x, [(0, 0), (0, padded[0] - height), (0, padded[1] - width), (0, 0)])
        x = fence(jnp.moveaxis(x, 0, 2).reshape(-1, count * inputs))
        tiles = fence(x.at[cells].get(mode="promise_in_bounds")).reshape(_SPAN**2, -1)
        products = (from_tile @ tiles).reshape(_SPAN**2, -1, inputs) @ weights
        y = fence(to_tile @ products.reshape(_SPAN**2, -1))
        y = fence(y.reshape(_TILE, _TILE, rows, columns, count, -1).transpose(4, 2, 0, 3, 1, 5))
        y = y.reshape(count, rows * _TILE, columns * _TILE, outputs)
        return y[:, : height - _TAPS + 1, : width - _TAPS + 1]

    weights = (from_kernel @ kernel.reshape(_TAPS**2, -1)).reshape(-1, inputs, outputs)
    example_bytes = cells.size * max(inputs, outputs) * x.dtype.itemsize
    return map_chunks(convolve, weights, x, max(1, _CHUNK_BYTES // example_bytes))


@functools.cache
def _transforms() -> tuple[np.ndarray, ...]:
    """The matrices of the input tile, of the kernel and of the output tile, on flat cells."""

    def at_points(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    one_axis = np.linalg.inv(at_points(_SPAN)).T, at_points(_TAPS), at_points(_TILE).T
    return tuple(np.kron(matrix, matrix) for matrix in one_axis)
