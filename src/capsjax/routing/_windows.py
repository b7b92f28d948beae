"""Which children each parent of a convolutional layer sees, on a grid of 1 to 3 axes."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Array

from capsjax._checks import per_axis
from capsjax._kernels import Sliding, fence, patches, per_cell


def check_window(window: Sequence[int], padding: str) -> None:
    """Check the part of a geometry that does not depend on the grid."""
    if not 1 <= len(window) <= 3:
        raise ValueError(f"A window must have 1, 2 or 3 axes, but {tuple(window)} does not.")
    per_axis("The window size", window, len(window))
    if padding not in ("VALID", "SAME"):
        raise ValueError(f'padding must be "VALID" or "SAME", but is {padding!r}.')


class Windows(Sliding):
    """The windows of a layer's parents."""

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
