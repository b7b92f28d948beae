"""Images and masks at their own resolution, and the crops that a network sees of them."""

import dataclasses
import functools
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import numpy as np

from capsjax.data._images import ImageFiles
from capsjax.data._pixels import as_stored, size_of
from capsjax.data._preprocessing import Preprocessing, array_values, scaled_alone, with_channels
from capsjax.data._scale import Extent, range_of

_POINTS = 64  # Kept of each class in each mask, to centre crops on.
_FOREGROUND_SHARE = 0.5  # Of the crops, which are placed on a class and not anywhere.


def part_of(x: np.ndarray, corner: Sequence[int], size: Sequence[int]) -> np.ndarray:
    """A window of an array's first axes, as far as the array goes."""
    return x[*(slice(start, start + side) for start, side in zip(corner, size, strict=True))]


def filled(x: np.ndarray, size: Sequence[int], value: int = 0) -> np.ndarray:
    """An array whose first axes are filled up to a size."""
    margins = [(0, side - own) for side, own in zip(size, x.shape, strict=False)]
    return np.pad(x, margins + [(0, 0)] * (x.ndim - len(size)), constant_values=value)


def corner_around(point: Any, shape: Sequence[int], size: Sequence[int]) -> list[int]:
    """The corner of the window whose middle is nearest to a point."""
    return np.clip(point - np.array(size) // 2, 0, np.maximum(np.subtract(shape, size), 0)).tolist()


class WholeImages:
    """Windows of some examples, as a network gets them. The last that was read stays decoded."""

    def __init__(self, source: Any, preprocessing: Preprocessing) -> None:
        self.preprocessing, self._source = preprocessing, source
        self.stored = functools.lru_cache(1)(self._stored)
        self.size = functools.partial(size_of, source)

    def _stored(self, index: int) -> tuple[np.ndarray, Extent]:
        values, extent = as_stored(self._source, index)
        if self.preprocessing.is_array:
            values = array_values(values, self.preprocessing)
            if self.preprocessing.scale_each:
                values = scaled_alone(values, self.preprocessing)
        return values, extent

    def window(self, index: int, corner: Sequence[int], size: Sequence[int]) -> np.ndarray:
        """A part of an example, which is 0 beyond its edge."""
        values, extent = self.stored(index)
        return filled(self.scaled(part_of(values, corner, size), extent), size)

    def scaled(self, part: np.ndarray, extent: Extent) -> np.ndarray:
        """Bring a part of what `stored` gives to the network's range."""
        if self.preprocessing.is_array:
            return part
        black, white = range_of(extent, self.preprocessing, isinstance(self._source, ImageFiles))
        part = (np.asarray(part, np.float32) - np.float32(black)) / np.float32(white - black)
        return with_channels(part.clip(0, 1), self.preprocessing.channels)


class _Shelf:
    """Arrays in a temporary file, from which some rows can be read."""

    def __init__(self) -> None:
        self._places: dict[Hashable, tuple[int, np.dtype, tuple[int, ...]]] = {}

    @functools.cached_property
    def _file(self) -> Any:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def put(self, key: Hashable, x: np.ndarray) -> None:
        self._places[key] = (self._file.seek(0, os.SEEK_END), x.dtype, x.shape)
        self._file.write(np.ascontiguousarray(x).data)

    def shape(self, key: Hashable) -> tuple[int, ...]:
        return self._places[key][2]

    def rows(self, key: Hashable, top: int, count: int) -> np.ndarray:
        start, dtype, (height, *row) = self._places[key]
        row_bytes = dtype.itemsize * int(np.prod(row))
        self._file.seek(start + int(top) * row_bytes)
        return np.frombuffer(self._file.read(min(count, height - top) * row_bytes), dtype).reshape(
            -1, *row
        )


class Crops:
    """Crops of images and their masks. Each is decoded once, and then waits on the disk."""

    def __init__(
        self, images: WholeImages, mask: Callable[[int], np.ndarray], classes: int
    ) -> None:
        self.images, self.mask, self._classes = images, mask, classes
        self._shelf = _Shelf()
        self._lock = threading.Lock()
        self._known: dict[int, tuple[Extent, list[np.ndarray]]] = {}

    def at(self, index: int, corner: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The image and the class ids of one crop."""
        size = self.images.preprocessing.size
        extent, _ = self._shelved(index)
        with self._lock:
            rows = [
                self._shelf.rows((kind, index), corner[0], size[0]) for kind in ("image", "mask")
            ]
        values, ids = (part_of(x, (0, *corner[1:]), size) for x in rows)
        return filled(self.images.scaled(values, extent), size), filled(ids, size, self._classes)

    def drawn(self, index: int, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        """A random crop. Half of them hold a pixel of one of the image's classes, however rare."""
        _, points = self._shelved(index)
        shape = self._shelf.shape(("mask", index))
        size = np.array(self.images.preprocessing.size)
        point = random.randint(shape)
        if points and random.random() < _FOREGROUND_SHARE:
            of_class = points[random.randint(len(points))]
            point = of_class[random.randint(len(of_class))] + random.randint(
                -(size // 3), size // 3 + 1
            )
        return self.at(index, corner_around(point, shape, size.tolist()))

    def _shelved(self, index: int) -> tuple[Extent, list[np.ndarray]]:
        with self._lock:
            if index not in self._known:
                pixels, extent = self.images.stored(index)
                ids = self.mask(index)
                self._shelf.put(("image", index), pixels)
                self._shelf.put(("mask", index), ids)
                self._known[index] = extent, _points(ids, self._classes)
            return self._known[index]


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
class Wholes:
    """What a split with masks has beside its fixed-size arrays.

    Attributes:
        rows: Each example's index for `crops`.
        counts: `[n, classes + 1]`: each example's pixels of each class, and then the ignored ones.
        corners: Those of the one crop that stands for each index, if the images are tiled.
    """

    crops: Crops
    rows: np.ndarray
    counts: np.ndarray
    corners: np.ndarray

    def subset(self, rows: np.ndarray) -> Self:
        """Some of the examples."""
        return dataclasses.replace(self, rows=self.rows[rows], counts=self.counts[rows])

    def fixed_crops(self, indices: np.ndarray) -> np.ndarray:
        """The images of the crops that stand for some examples."""
        return np.stack([self.crops.at(k, self.corners[k])[0] for k in self.rows[indices].tolist()])
