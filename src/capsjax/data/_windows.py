"""Examples that are larger than a network's input, as the windows that cover them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from capsjax.data._loader import Loader
from capsjax.data._preprocessing import fitted, part_of

WINDOW_OVERLAP = 0.5  # So an event of half a window's length lies whole in some window.


def window_starts(side: int, window: int, overlap: float) -> list[int]:
    """Evenly spaced places along one axis, whose windows share at least `overlap` of their side."""
    room = max(side - window, 0)
    count = 1 + math.ceil(room / (window * (1 - overlap)))
    return [round(x) for x in np.linspace(0, room, count)]


@dataclasses.dataclass(frozen=True, eq=False)
class Windows:
    """Some of a loader's examples. One that fits the network is its own only window."""

    loader: Loader
    rows: np.ndarray

    @classmethod
    def of(cls, loader: Loader) -> Self | None:
        """All of a loader's examples, if its recipe has windows and any example needs them."""
        windows = cls(loader, np.arange(len(loader.examples)))
        is_needed = loader.recipe.windows and any(map(windows._is_large, windows.rows.tolist()))
        return windows if is_needed else None

    def subset(self, rows: np.ndarray) -> Self:
        """Some of the examples."""
        return dataclasses.replace(self, rows=self.rows[rows])

    @functools.cached_property
    def places(self) -> list[tuple[int, tuple[int, ...]]]:
        """Each window's example, as the loader numbers them, and its corner."""
        size = self.loader.recipe.size
        places = []
        for row in self.rows.tolist():
            grid = self.loader.uncut(row).shape[:-1] if self._is_large(row) else size
            starts = map(window_starts, grid, size, itertools.repeat(WINDOW_OVERLAP))
            places += [(row, corner) for corner in itertools.product(*starts)]
        return places

    @property
    def counts(self) -> list[int]:
        """How many windows each example has."""
        return [len([*group]) for _, group in itertools.groupby(row for row, _ in self.places)]

    def read(self, indices: np.ndarray) -> np.ndarray:
        """The windows at some indices of `places`."""
        return np.stack([self._window(*self.places[k]) for k in indices.tolist()])

    def drawn(self, index: int, random: np.random.RandomState) -> np.ndarray:
        """`[windows, length, channels]` for training: all of a signal, cut at random places.

        The windows at its ends are padded. If they always lay at the same place, a network would
        learn them by heart. A short signal's windows repeat, and a very long one's are a sample.
        """
        recipe = self.loader.recipe
        (window,) = recipe.size
        signal = self.loader.uncut(int(self.rows[index]))
        starts = np.arange(-random.randint(window), len(signal), window)
        lengths = np.minimum(starts + window, len(signal)) - starts.clip(min=0)
        starts = starts[lengths >= lengths.max() / 4] if len(signal) > window else np.array([0])
        steps = np.resize(random.permutation(starts), (recipe.windows, 1)) + np.arange(window)
        is_real = (steps >= 0) & (steps < len(signal))
        return np.where(is_real[..., None], signal.take(steps, 0, mode="clip"), np.nan)

    def _is_large(self, row: int) -> bool:
        return bool(np.greater(self.loader.grid(row), self.loader.recipe.size).any())

    def _window(self, row: int, corner: Sequence[int]) -> np.ndarray:
        recipe = self.loader.recipe
        return fitted(part_of(self.loader.uncut(row), corner, recipe.size)[None], recipe)[0]
