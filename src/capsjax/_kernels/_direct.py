"""A convolution of any geometry in native code, and the same in XLA's terms.

The input is `[E, *grid, planes, channels]`. The one kernel treats all planes alike.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from capsjax._core import Geometry
from capsjax._kernels._choice import find_library
from capsjax._kernels._operation import Arrays, Library, Operation, Shape

_MOST_FLOATS = 2**29 - 1  # Of one example's input or output, whose offsets are 32-bit integers.


def library_for(x: Array, kernel: Array, geometry: Geometry) -> Library | None:
    """The library that can convolve these, if there is one."""
    library = find_library(x.dtype, x.shape)
    if isinstance(library, str) or library.is_cuda:
        return None
    if min(*geometry.out, *x.shape[1:], *kernel.shape) < 1:
        return None
    outputs = math.prod(geometry.out) * x.shape[-2] * kernel.shape[-1]
    return library if max(math.prod(x.shape[1:]), outputs) <= _MOST_FLOATS else None


def convolve_planes(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """Convolve with a kernel `[*window, channels, features]`: `[E, *out, planes, features]`."""
    library = library_for(x, kernel, geometry)
    if library is None:
        return _by_xla(x, kernel, geometry)
    (y,) = _Convolve(library, geometry)(kernel.astype(jnp.float32), x.astype(jnp.float32))
    return y.astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class _Convolve(Operation):
    geometry: Geometry

    operands, shared, moving = 2, 1, (0, 1)

    def shapes(self, x: Arrays) -> list[Shape]:
        kernel, inputs = (y.shape for y in x)
        return [(*inputs[:2], *self.geometry.out, inputs[-2], kernel[-1])]

    def forward(self, x: Arrays, *, keep: bool) -> Arrays:
        kernel, inputs = x
        return [self._convolve(self.geometry.cells_along, inputs, kernel, self.shapes(x)[0])]

    def backward(self, x: Arrays, kept: Arrays, cotangents: Arrays) -> Arrays:
        kernel, inputs = x
        (d_outputs,) = cotangents
        tables = self._tables(self.geometry.cells_along)
        arguments = (*tables, *(y.reshape(_on_three_axes(y.shape)) for y in (inputs, d_outputs)))
        shapes = [_by_slot(kernel.shape)]
        (d_kernel,) = self.library.call("convolve", arguments, shapes, is_gradient=True)
        backwards = (self.geometry.positions_along, d_outputs, kernel.swapaxes(-1, -2))
        return [d_kernel.reshape(kernel.shape), self._convolve(*backwards, inputs.shape)]

    def in_jax(self, x: Arrays) -> Arrays:
        kernel, inputs = x
        return [_by_xla(inputs, kernel, self.geometry)]

    def _tables(self, along: Callable[[int], np.ndarray]) -> list[np.ndarray]:
        rank = self.geometry.rank
        return [np.zeros((1, 1), np.int32)] * (3 - rank) + [along(axis) for axis in range(rank)]

    def _convolve(
        self, along: Callable[[int], np.ndarray], x: Array, kernel: Array, shape: Shape
    ) -> Array:
        arrays = x.reshape(_on_three_axes(x.shape)), kernel.reshape(_by_slot(kernel.shape))
        arguments = (*self._tables(along), *arrays)
        shapes = [_on_three_axes(shape)]
        return self.library.call("convolve", arguments, shapes, is_gradient=False)[0].reshape(shape)


def _on_three_axes(shape: Shape) -> Shape:
    return (*shape[:2], *(1,) * (7 - len(shape)), *shape[2:])


def _by_slot(shape: Shape) -> Shape:
    return (shape[0], math.prod(shape[1:-2]), *shape[-2:])


def _by_xla(x: Array, kernel: Array, geometry: Geometry) -> Array:
    examples, *grid, planes, channels = x.shape
    x = jnp.moveaxis(x, -2, 1).reshape(examples * planes, *grid, channels)
    if geometry.transposed:
        y = _by_phase(x, kernel, geometry)
    else:
        y = _channels_last(x, kernel, geometry.strides, geometry.pads, geometry.dilation)
    return jnp.moveaxis(y.reshape(examples, planes, *y.shape[1:]), 1, -2)


def _channels_last(x: Array, kernel: Array, strides: Shape, pads: Arrays, dilation: Shape) -> Array:
    axes = "HWD"[: len(strides)]
    layout = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
    return lax.conv_general_dilated(x, kernel, strides, pads, None, dilation, layout)


def _by_phase(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """A transposed convolution is a plain one for each remainder of a position by the strides."""
    rank, strides, ones = geometry.rank, geometry.strides, (1,) * geometry.rank
    gaps = [(0, 0, step - 1) for step in geometry.dilation]
    kernel = lax.pad(kernel, jnp.zeros((), kernel.dtype), [*gaps, (0, 0, 0), (0, 0, 0)])
    sizes = [-(-n // s) for n, s in zip(geometry.out, strides, strict=True)]
    phases = []
    for phase in itertools.product(*map(range, strides)):
        shifts = np.array(phase) - [before for before, _ in geometry.pads]
        firsts = -shifts % strides  # The first slot that holds a cell.
        taps = kernel[tuple(map(slice, firsts, kernel.shape, strides))]
        if not taps.size:
            phases.append(jnp.zeros((x.shape[0], *sizes, kernel.shape[-1]), x.dtype))
            continue
        before = -((shifts + firsts) // strides)
        after = np.add(sizes, taps.shape[:rank]) - 1 - geometry.grid - before
        pads = [(int(a), int(b), 0) for a, b in zip(before, after, strict=True)]
        padded = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *pads, (0, 0, 0)])
        phases.append(_channels_last(padded, taps, ones, [(0, 0)] * rank, ones))
    y = jnp.stack(phases, -2).reshape(x.shape[0], *sizes, *strides, kernel.shape[-1])
    y = jnp.moveaxis(y, range(rank + 1, 2 * rank + 1), range(2, 2 * rank + 1, 2))
    y = y.reshape(x.shape[0], *np.multiply(sizes, strides).tolist(), kernel.shape[-1])
    return y[:, *map(slice, geometry.out)]
