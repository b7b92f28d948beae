"""Which children each parent of a convolutional layer sees, on a grid of 1 to 3 axes."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from capsjax._checks import per_axis


def check_window(window: Sequence[int], padding: str) -> None:
    """Check the part of a geometry that does not depend on the grid."""
    if not 1 <= len(window) <= 3:
        raise ValueError(f"A window must have 1, 2 or 3 axes, but {tuple(window)} does not.")
    per_axis("The window size", window, len(window))
    if padding not in ("VALID", "SAME"):
        raise ValueError(f'padding must be "VALID" or "SAME", but is {padding!r}.')


@dataclasses.dataclass(frozen=True)
class Windows:
    """A window sliding over a grid. A *slot* is one place in the window."""

    grid: tuple[int, ...]
    window: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str

    @classmethod
    def over(
        cls, grid: Sequence[int], window: Sequence[int], strides: int | Sequence[int], padding: str
    ) -> Self:
        """Check a geometry and build it."""
        grid, window = tuple(grid), tuple(window)
        check_window(window, padding)
        if padding == "VALID" and any(w > g for w, g in zip(window, grid, strict=True)):
            raise ValueError(
                f"The window {window} is larger than the grid {grid}. "
                'Use a smaller window, a larger input or padding="SAME".'
            )
        return cls(grid, window, per_axis("strides", strides, len(grid)), padding)

    @property
    def pads(self) -> Sequence[tuple[int, int]]:
        """The padding before and after each axis, as in XLA's convolutions."""
        return lax.padtype_to_pads(self.grid, self.window, self.strides, self.padding)

    @property
    def out(self) -> tuple[int, ...]:
        """The parents' grid."""
        axes = zip(self.grid, self.window, self.strides, self.pads, strict=True)
        return tuple((g + sum(pad) - w) // s + 1 for g, w, s, pad in axes)

    def _cells(self) -> np.ndarray:
        """[positions, slots]: the flat grid cell in each slot; one past the end for padding."""
        size = math.prod(self.grid)
        cells = np.arange(size, dtype=np.int32).reshape(self.grid)
        padded = np.pad(cells, self.pads, constant_values=size)
        views = np.lib.stride_tricks.sliding_window_view(padded, self.window)
        views = views[tuple(slice(None, None, stride) for stride in self.strides)]
        return views.reshape(-1, math.prod(self.window))

    def overlaps(self) -> np.ndarray:
        """[positions, slots]: how many windows hold the cell in each slot."""
        cells = self._cells()
        return np.bincount(cells.ravel())[cells]

    def patches(self, x: Array, fill: float = 0) -> Array:
        """Turn [..., cells, types] into [..., positions, slots * types]."""
        patches = _take_rows(x, self._cells(), fill)
        return patches.reshape(*patches.shape[:-2], patches.shape[-2] * patches.shape[-1])

    def across(self, x: Array, reduce: Callable[..., Array], fill: float) -> Array:
        """Reduce [positions, slots * types] over all the windows that hold each child.

        The result has the same shape, with a child's value in each of its slots. `fill` is the
        identity of `reduce`, and stands in the slots that are padding.
        """
        cells = self._cells()
        rows = np.full((math.prod(self.grid) + 1, cells.shape[1]), cells.size, np.int32)
        rows[cells, np.arange(cells.shape[1])] = np.arange(cells.size).reshape(cells.shape)
        per_child = reduce(_take_rows(x.reshape(cells.size, -1), rows[:-1], fill), axis=1)
        return self.patches(per_child, fill)


def _take_rows(x: Array, rows: np.ndarray, fill: float) -> Array:
    """Index the second-last axis, where one past the end stands for `fill`."""
    if rows.max() == x.shape[-2]:
        x = jnp.concatenate([x, jnp.full_like(x[..., :1, :], fill)], axis=-2)
    return x.at[..., rows, :].get(mode="promise_in_bounds")
