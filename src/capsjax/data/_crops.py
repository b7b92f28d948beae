"""The crops that a network trains on, of examples and masks that keep their own resolution."""

import dataclasses
import functools
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import IO, NamedTuple, Self

import numpy as np

from capsjax.data._loader import Loader, corner_around, filled
from capsjax.data._preprocessing import Extent, nearest, part_of

_POINTS = 64  # Kept of each class in each mask, to centre crops on.
_FOREGROUND_SHARE = 0.5  # Of the crops, which are placed on a class and not anywhere.


class _Shelved(NamedTuple):
    """An example on the disk. Calling `values` or `ids` maps that array."""

    values: Callable[[], np.ndarray]
    ids: Callable[[], np.ndarray]
    extents: list[Extent]
    grid: tuple[int, ...]
    points: list[np.ndarray]


class Crops:
    """Each example is decoded once, and then waits on the disk. `mask` gives its own class ids."""

    def __init__(self, loader: Loader, mask: Callable[[int], np.ndarray], classes: int) -> None:
        self.loader = loader
        self.mask = mask
        self._classes = classes
        self._lock = threading.Lock()
        self._shelved: dict[int, _Shelved] = {}

    def at(self, index: int, corner: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The values and the class ids of one crop."""
        size = self.loader.recipe.size
        example = self._example(index)
        with self._lock:
            values, ids = (part_of(x(), corner, size) for x in (example.values, example.ids))
        return self.loader.finished(values, example.extents, size), filled(ids, size, self._classes)

    def drawn(self, index: int, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        """A random crop. Half of them hold a pixel of one of the mask's classes, however rare."""
        example = self._example(index)
        size = np.array(self.loader.recipe.size)
        point = random.randint(example.grid)
        if example.points and random.random() < _FOREGROUND_SHARE:
            of_class = example.points[random.randint(len(example.points))]
            point = of_class[random.randint(len(of_class))]
            point = point + random.randint(-(size // 3), size // 3 + 1)
        return self.at(index, corner_around(point.tolist(), example.grid, size.tolist()))

    def _example(self, index: int) -> _Shelved:
        with self._lock:
            if index not in self._shelved:
                values, extents = self.loader.whole(index)
                ids = nearest(self.mask(index), values.shape[1:-1])
                points = _points(ids, self._classes)
                arrays = self._put(values[0]), self._put(ids)
                self._shelved[index] = _Shelved(*arrays, extents, ids.shape, points)
            return self._shelved[index]

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _put(self, x: np.ndarray) -> Callable[[], np.ndarray]:
        """Store an array, and return what maps it. A map lasts one crop, so memory stays flat."""
        start = self._file.seek(0, os.SEEK_END)
        self._file.write(np.ascontiguousarray(x).data)
        self._file.flush()
        return functools.partial(np.memmap, self._file, x.dtype, "r", start, x.shape)


def _points(ids: np.ndarray, classes: int) -> list[np.ndarray]:
    """Some pixels of each class but the commonest, which any crop will hold."""
    counts = histogram(ids, classes + 1)[:classes]
    points = []
    for class_id in np.flatnonzero((counts > 0) & (np.arange(classes) != counts.argmax())):
        places = np.flatnonzero(ids == class_id)
        places = places[np.linspace(0, len(places) - 1, _POINTS, dtype=int)]
        points.append(np.stack(np.unravel_index(places, ids.shape), -1))
    return points


def histogram(ids: np.ndarray, length: int) -> np.ndarray:
    """`np.bincount` of a picture, a few rows at a time, since it widens what it counts."""
    parts = np.array_split(ids, 1 + ids.size // 2**20)
    return np.sum([np.bincount(x.ravel(), minlength=length) for x in parts], 0)


@dataclasses.dataclass(frozen=True)
class WholeMasks:
    """A split's examples and masks at their own resolution.

    Attributes:
        rows: Each example's index for `crops`.
        counts: `[n, classes + 1]`: each example's pixels of each class, and then the ignored ones.
        corners: Those of the one crop that stands for each index, if the examples are tiled.
    """

    crops: Crops
    rows: np.ndarray
    counts: np.ndarray
    corners: np.ndarray

    def subset(self, rows: np.ndarray) -> Self:
        """Some of the examples."""
        return dataclasses.replace(self, rows=self.rows[rows], counts=self.counts[rows])

    def fixed_crops(self, indices: np.ndarray) -> np.ndarray:
        """The values of the crops that stand for some examples."""
        return np.stack([self.crops.at(k, self.corners[k])[0] for k in self.rows[indices].tolist()])
