"""Copies a grid's cells into overlapping windows, and sums them back.

The gradient of a gather is a scatter with repeated indices, which a GPU adds up in no fixed order.
Here it is another gather, so that a run repeats exactly.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array


@dataclasses.dataclass(frozen=True)
class Sliding:
    """A window sliding over a grid. A *slot* is one place in the window."""

    grid: tuple[int, ...]
    window: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str
    dilation: tuple[int, ...] | None = None
    transposed: bool = False  # The strides spread the grid out, as in `lax.conv_transpose`.

    @property
    def spans(self) -> tuple[int, ...]:
        """The window's extent along each axis, gaps included."""
        steps = self.dilation or (1,) * len(self.window)
        return tuple((w - 1) * d + 1 for w, d in zip(self.window, steps, strict=True))

    @property
    def pads(self) -> Sequence[tuple[int, int]]:
        """The padding before and after each axis, as in XLA's convolutions."""
        if self.transposed:
            return [*map(self._transposed_pads, self.spans, self.strides)]
        if self.padding == "CAUSAL":
            return [(span - 1, 0) for span in self.spans]
        return lax.padtype_to_pads(self.grid, self.spans, self.strides, self.padding)

    def _transposed_pads(self, span: int, stride: int) -> tuple[int, int]:
        both = span + stride - 2 + (max(span - stride, 0) if self.padding == "VALID" else 0)
        before = span - 1 if self.padding == "VALID" or stride >= span else -(-both // 2)
        return before, both - before

    @property
    def out(self) -> tuple[int, ...]:
        """The grid of the window's positions."""
        axes = zip(self.grid, self.spans, self.strides, self.pads, strict=True)
        if self.transposed:
            return tuple((g - 1) * s + sum(pad) - w + 2 for g, w, s, pad in axes)
        return tuple((g + sum(pad) - w) // s + 1 for g, w, s, pad in axes)

    def cells(self) -> np.ndarray:
        """[positions, slots]: the flat grid cell in each slot; one past the end for padding."""
        size, ones = math.prod(self.grid), (1,) * len(self.grid)
        spread, strides = (self.strides, ones) if self.transposed else (ones, self.strides)
        cells = np.full((np.array(self.grid) - 1) * spread + 1, size, np.int32)
        cells[_every(spread)] = np.arange(size).reshape(self.grid)
        padded = np.pad(cells, self.pads, constant_values=size)
        views = np.lib.stride_tricks.sliding_window_view(padded, self.spans)
        return views[_every((*strides, *(self.dilation or ones)))].reshape(
            -1, math.prod(self.window)
        )

    def positions(self) -> np.ndarray:
        """[cells, slots]: the position that has a cell in a slot; one past the end for none."""
        cells = self.cells()
        positions = np.full((math.prod(self.grid) + 1, cells.shape[1]), len(cells), np.int32)
        positions[cells, np.arange(cells.shape[1])] = np.arange(len(cells))[:, None]
        return positions[:-1]


def _every(steps: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(None, None, step) for step in steps)


def patches(x: Array, sliding: Sliding, fill: float = 0) -> Array:
    """Turn `[..., cells, types]` into `[..., positions, slots * types]`.

    `fill` stands in the slots that are padding.
    """
    if fill == 0 and jnp.issubdtype(x.dtype, jnp.inexact):
        x = _primitive.bind(x, sliding=sliding, sums=False)
    else:
        x = _take_rows(x, sliding.cells(), fill)
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def per_cell(x: Array, sliding: Sliding, *, largest: bool) -> Array:
    """Sum `[positions, slots * types]` into `[cells, types]`, or take each cell's largest value."""
    x = x.reshape(len(x), math.prod(sliding.window), -1)
    if largest:
        return _by_cell(x, sliding, -jnp.inf).max(-2)
    return _primitive.bind(x, sliding=sliding, sums=True)


def _take_rows(x: Array, rows: np.ndarray, fill: float) -> Array:
    """Index the second-last axis, where one past the end stands for `fill`."""
    if rows.max() == x.shape[-2]:
        x = jnp.concatenate([x, jnp.full_like(x[..., :1, :], fill)], axis=-2)
    return x.at[..., rows, :].get(mode="promise_in_bounds")


def _by_cell(x: Array, sliding: Sliding, fill: float) -> Array:
    """Turn `[..., positions, slots, types]` into `[..., cells, slots, types]`."""
    *lead, positions, slots, types = x.shape
    rows = np.minimum(sliding.positions() * slots + np.arange(slots), positions * slots)
    return _take_rows(x.reshape(*lead, positions * slots, types), rows.astype(np.int32), fill)


def _gathered(x: Array, *, sliding: Sliding, sums: bool) -> Array:
    return _by_cell(x, sliding, 0).sum(-2) if sums else _take_rows(x, sliding.cells(), 0)


def _on_cpu(x: Array, *, sliding: Sliding, sums: bool) -> Array:
    """A CPU scatters in order, and faster than it gathers and sums."""
    if not sums:
        return _take_rows(x, sliding.cells(), 0)
    cells = math.prod(sliding.grid)
    zeros = lax.full_like(x, 0, shape=(*x.shape[:-3], cells + 1, x.shape[-1]))
    return zeros.at[..., sliding.cells(), :].add(x, mode="promise_in_bounds")[..., :cells, :]


def _abstract(x: Any, **options: Any) -> Any:
    return jax.make_jaxpr(lambda x: _gathered(x, **options))(x).out_avals[0]


def _transpose(cotangent: Array, _: Any, *, sliding: Sliding, sums: bool) -> list[Array]:
    return [_primitive.bind(cotangent, sliding=sliding, sums=not sums)]


def _batch(args: Sequence[Array], axes: Sequence[int], **options: Any) -> tuple[Array, int]:
    return _primitive.bind(jnp.moveaxis(args[0], axes[0], 0), **options), 0


_primitive = Primitive("capsjax_patches")
_primitive.def_impl(_gathered)
_primitive.def_abstract_eval(_abstract)
ad.deflinear2(_primitive, _transpose)
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, mlir.lower_fun(_gathered, False))
mlir.register_lowering(_primitive, mlir.lower_fun(_on_cpu, False), platform="cpu")
