"""Which children each parent of a layer sees."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from jax import lax

from capsjax._errors import InputError, check_count, per_axis

Pads = tuple[tuple[int, int], ...]
Padding = str | int | Sequence[int | tuple[int, int]]


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A window that slides over a grid of `rank` axes. A *slot* is one place in the window.

    Without a window, the parents have one position and see the whole grid as a single cell. A
    layer's geometry has no grid until `over` gives it one.
    """

    rank: int = 0
    window: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    padding: str | Pads = "VALID"
    dilation: tuple[int, ...] = ()
    transposed: bool = False  # The strides spread the grid out, as in `lax.conv_transpose`.
    summed: bool = False  # Each child type casts one vote, the sum over its window.
    competes: bool = False  # The parents at several positions compete for a child.
    grid: tuple[int, ...] = ()

    @classmethod
    def sliding(
        cls,
        window: int | Sequence[int],
        strides: int | Sequence[int] = 1,
        padding: Padding = "VALID",
        dilation: int | Sequence[int] = 1,
        *,
        transposed: bool = False,
        summed: bool = False,
        compete: bool | None = None,
    ) -> Self:
        """Check a layer's arguments. As in Flax, a window of one integer has one axis."""
        window = tuple(window) if isinstance(window, Sequence) else (window,)
        rank = len(window)
        if not 1 <= rank <= 3:
            raise InputError(f"A window must have 1, 2 or 3 axes, but {window} does not.")
        names = ("VALID", "SAME", "CAUSAL") if rank == 1 and not transposed else ("VALID", "SAME")
        if not isinstance(padding, str):
            padding = _pairs(padding, rank)
        elif padding not in names:
            raise InputError(
                'padding must be numbers, "VALID" or "SAME", or "CAUSAL" for a window of one axis '
                f"that is not transposed, but is {padding!r}."
            )
        window = per_axis("The window size", window, rank)
        strides = per_axis("strides", strides, rank)
        dilation = per_axis("kernel_dilation", dilation, rank)
        can_compete = not summed and padding != "CAUSAL"
        if compete and not can_compete:
            raise InputError("Summed and causal windows cannot compete. Leave compete out.")
        competes = can_compete if compete is None else bool(compete)
        return cls(rank, window, strides, padding, dilation, transposed, summed, competes)

    def over(self, grid: Sequence[int]) -> Self:
        """This geometry, laid over a grid of some size."""
        placed = dataclasses.replace(self, grid=tuple(grid))
        if self.window and min(placed.out) < 1:
            raise InputError(
                f"The window {placed.spans} is larger than the grid {placed.grid}. "
                'Use a smaller window, a larger input or padding="SAME".'
            )
        return placed

    @property
    def is_shared(self) -> bool:
        """Whether all the cells of a grid vote through the same weights."""
        return self.rank > 0 and not self.window

    @property
    def spans(self) -> tuple[int, ...]:
        """The window's extent along each axis, gaps included."""
        return tuple((w - 1) * d + 1 for w, d in zip(self.window, self.dilation, strict=True))

    @property
    def pads(self) -> Sequence[tuple[int, int]]:
        """The padding before and after each axis, as in XLA's convolutions."""
        if not isinstance(self.padding, str):
            return self.padding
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
        """The grid of the parents' positions."""
        if not self.window:
            return ()
        axes = zip(self.grid, self.spans, self.strides, self.pads, strict=True)
        if self.transposed:
            return tuple((g - 1) * s + sum(pad) - w + 2 for g, w, s, pad in axes)
        return tuple((g + sum(pad) - w) // s + 1 for g, w, s, pad in axes)

    def cells_along(self, axis: int) -> np.ndarray:
        """[positions, slots] on one axis: the cell in each slot; -1 for none."""
        spread, step = (self.strides[axis], 1) if self.transposed else (1, self.strides[axis])
        starts = np.arange(self.out[axis]) * step - self.pads[axis][0]
        places = starts[:, None] + np.arange(self.window[axis]) * self.dilation[axis]
        cells, gaps = np.divmod(places, spread)
        is_inside = (gaps == 0) & (cells >= 0) & (cells < self.grid[axis])
        return np.where(is_inside, cells, -1).astype(np.int32)

    def positions_along(self, axis: int) -> np.ndarray:
        """[cells, slots] on one axis: the position that has a cell in a slot; -1 for none."""
        return _inverted(self.cells_along(axis), self.grid[axis], -1)

    def cells(self) -> np.ndarray:
        """[positions, slots]: the flat grid cell in each slot; one past the end for padding."""
        cells: np.ndarray = np.zeros((1, 1), np.int32)
        if not self.window:
            return cells
        for axis, size in enumerate(self.grid):
            outer = cells[:, None, :, None]
            inner = self.cells_along(axis)[None, :, None, :]
            cells = np.where((outer < 0) | (inner < 0), -1, outer * size + inner)
            cells = cells.reshape(-1, cells.shape[2] * cells.shape[3])
        return np.where(cells < 0, math.prod(self.grid), cells).astype(np.int32)

    def positions(self) -> np.ndarray:
        """[cells, slots]: the position that has a cell in a slot; one past the end for none."""
        cells = self.cells()
        return _inverted(cells, math.prod(self.grid) if self.window else 1, len(cells))

    def has_empty_windows(self) -> bool:
        """Whether some window holds nothing but padding."""
        return any((self.cells_along(axis) < 0).all(1).any() for axis in range(self.rank))

    def overlaps(self) -> np.ndarray:
        """[positions, slots]: how many windows hold the cell in each slot."""
        cells = self.cells()
        return np.bincount(cells.ravel())[cells]

    def holders(self) -> np.ndarray:
        """[cells]: how many windows hold each cell."""
        return (self.positions() < math.prod(self.out)).sum(-1)


def _pairs(padding: int | Sequence[int | tuple[int, int]], rank: int) -> Pads:
    """Read one number, or a number or a pair for each axis, as `nnx.Conv` does."""
    axes = padding if isinstance(padding, Sequence) else [padding] * rank
    pairs = tuple(tuple(x) if isinstance(x, Sequence) else (x, x) for x in axes)
    if [len(pair) for pair in pairs] != [2] * rank:
        raise InputError(
            f"padding must have a number or a pair for each of {rank} axes, but is {padding!r}."
        )
    for pair in pairs:
        for size in pair:
            check_count("padding", size, minimum=0)
    return tuple((before, after) for before, after in pairs)


def _inverted(cells: np.ndarray, count: int, none: int) -> np.ndarray:
    positions = np.full((count + 1, cells.shape[1]), none, np.int32)  # The last row is padding's.
    positions[cells, np.arange(cells.shape[1])] = np.arange(len(cells))[:, None]
    return positions[:-1]
