"""The constants of the baselines."""

import numpy as np

ITERATIONS = 3
LAMBDAS = (4 / 3, 8 / 3, 4.0)


def window_cells(side: int, stride: int | None) -> np.ndarray:
    """The flat cells in each 3x3 window of a square grid; with no stride, one window of all."""
    cells = np.arange(side * side).reshape(side, side)
    if stride is None:
        return cells.reshape(1, -1)
    windows = np.lib.stride_tricks.sliding_window_view(cells, (3, 3))
    return windows[::stride, ::stride].reshape(-1, 9).copy()


def class_offsets(side: int, pixels: int) -> np.ndarray:
    """Coordinate addition for the matrix network: `[cells, 1, 1, 4, 4]`."""
    offsets = np.zeros((side * side, 1, 1, 4, 4), np.float32)
    offsets[:, 0, 0, :2, 3] = (np.indices((side, side)).reshape(2, -1).T * 4 + 8.5) / pixels
    return offsets
