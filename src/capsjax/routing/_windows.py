"""Which children each parent of a convolutional layer sees, on a grid of 1 to 3 axes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from capsjax._checks import InputError, check_rank, per_axis
from capsjax._kernels import Sliding, fence, patches, per_cell


@dataclasses.dataclass(frozen=True)
class Window:
    """The part of a layer's geometry that does not depend on the grid."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str
    dilation: tuple[int, ...]
    transposed: bool

    @classmethod
    def of(
        cls,
        size: int | Sequence[int],
        strides: int | Sequence[int],
        padding: str,
        dilation: int | Sequence[int] = 1,
        *,
        transposed: bool = False,
    ) -> Self:
        """Check a layer's arguments. As in Flax, a size of one integer means one axis."""
        size = tuple(size) if isinstance(size, Sequence) else (size,)
        if not 1 <= (rank := len(size)) <= 3:
            raise InputError(f"A window must have 1, 2 or 3 axes, but {size} does not.")
        if padding not in ("VALID", "SAME") and (padding != "CAUSAL" or rank > 1 or transposed):
            raise InputError(
                f'padding must be "VALID" or "SAME", or "CAUSAL" for a window of one axis that is '
                f"not transposed, but is {padding!r}."
            )
        size, strides = per_axis("The window size", size, rank), per_axis("strides", strides, rank)
        return cls(size, strides, padding, per_axis("kernel_dilation", dilation, rank), transposed)

    def over(self, grid: Sequence[int]) -> "Windows":
        """Slide the window over a grid."""
        windows = Windows(tuple(grid), *dataclasses.astuple(self))
        if min(windows.out) < 1:
            raise InputError(
                f"The window {windows.spans} is larger than the grid {windows.grid}. "
                'Use a smaller window, a larger input or padding="SAME".'
            )
        return windows

    def output_mask(self, mask: Array) -> Array:
        """Turn a mask `[..., *grid]` into that of the windows with a real cell."""
        check_rank("mask", mask, ("grid",) * len(self.size))
        lead, windows = mask.shape[: -len(self.size)], self.over(mask.shape[-len(self.size) :])
        cells = jnp.asarray(mask, bool).reshape(*lead, math.prod(windows.grid), 1)
        return patches(cells, windows).any(-1).reshape(*lead, *windows.out)


class Windows(Sliding):
    """The windows of a layer's parents."""

    def overlaps(self) -> np.ndarray:
        """[positions, slots]: how many windows hold the cell in each slot."""
        cells = self.cells()
        return np.bincount(cells.ravel())[cells]

    def holders(self) -> np.ndarray:
        """[cells]: how many windows hold each cell."""
        return (self.positions() < len(self.cells())).sum(-1)

    def across(self, x: Array, *, largest: bool) -> Array:
        """Sum [positions, slots * types] over each child's windows, or take the largest.

        The result has the same shape, with a child's value in each of its slots and 0 in padding.
        """
        return fence(patches(fence(per_cell(x, self, largest=largest)), self))
