"""Images and masks at their own resolution, and the crops that a network sees of them."""

import dataclasses
import functools
import os
import tempfile
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import numpy as np

from capsjax.data._images import ImageFiles
from capsjax.data._pixels import as_stored, size_of
from capsjax.data._preprocessing import Preprocessing, with_channels
from capsjax.data._scale import Extent, range_of

_POINTS = 64  # Kept of each class in each mask, to centre crops on.
_FOREGROUND_SHARE = 0.5  # Of the crops, which are placed on a class and not anywhere.


def cut(x: np.ndarray, corner: Sequence[int], size: Sequence[int], fill: int = 0) -> np.ndarray:
    """A window of an array's first two axes, filled up where the array ends."""
    (top, left), (height, width) = corner, size
    x = x[top : top + height, left : left + width]
    margins = [(0, height - x.shape[0]), (0, width - x.shape[1]), *[(0, 0)] * (x.ndim - 2)]
    return np.pad(x, margins, constant_values=fill)


def corner_around(point: Any, shape: Sequence[int], size: Sequence[int]) -> np.ndarray:
    """The corner of the window whose middle is nearest to a point."""
    return np.clip(point - np.array(size) // 2, 0, np.maximum(np.subtract(shape[:2], size), 0))


class WholeImages:
    """Windows of some images, from 0 to 1. The last image that was read stays decoded."""

    def __init__(self, source: Any, preprocessing: Preprocessing) -> None:
        self.preprocessing, self._is_files = preprocessing, isinstance(source, ImageFiles)
        self.stored = functools.lru_cache(1)(functools.partial(as_stored, source))
        self.size = functools.partial(size_of, source)

    def window(self, index: int, corner: Sequence[int], size: Sequence[int]) -> np.ndarray:
        """A part of an image, which is black beyond its edge."""
        return self.scaled(*self.stored(index), corner, size)

    def scaled(
        self, pixels: np.ndarray, extent: Extent, corner: Sequence[int], size: Sequence[int]
    ) -> np.ndarray:
        """The same, of pixels as they are stored."""
        (top, left), (height, width) = corner, size
        black, white = np.float32(range_of(extent, self.preprocessing, self._is_files)).tolist()
        part = np.asarray(pixels[top : top + height, left : left + width], np.float32)
        part = with_channels(
            ((part - black) / (white - black)).clip(0, 1), self.preprocessing.channels
        )
        return cut(part, (0, 0), size)


class _Shelf:
    """Arrays in a temporary file, from which some rows can be read."""

    def __init__(self) -> None:
        self._places: dict[Hashable, tuple[int, np.dtype, tuple[int, ...]]] = {}

    @functools.cached_property
    def _file(self) -> Any:
        return tempfile.TemporaryFile()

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
        self._shelf, self._lock = _Shelf(), threading.Lock()
        self._known: dict[int, tuple[Extent, list[np.ndarray]]] = {}

    def at(self, index: int, corner: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The image and the class ids of one crop."""
        (top, left), size = corner, self.images.preprocessing.size
        extent, _ = self._shelved(index)
        with self._lock:
            pixels, ids = (
                self._shelf.rows((kind, index), top, size[0]) for kind in ("image", "mask")
            )
        return self.images.scaled(pixels, extent, (0, left), size), cut(
            ids, (0, left), size, self._classes
        )

    def drawn(self, index: int, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        """A random crop. Half of them hold a pixel of one of the image's classes, however rare."""
        _, points = self._shelved(index)
        shape, size = self._shelf.shape(("mask", index)), np.array(self.images.preprocessing.size)
        point = random.randint(shape)
        if points and random.random() < _FOREGROUND_SHARE:
            of_class = points[random.randint(len(points))]
            point = of_class[random.randint(len(of_class))] + random.randint(
                1 - size // 2, size // 2
            )
        return self.at(index, corner_around(point, shape, size.tolist()).tolist())

    def _shelved(self, index: int) -> tuple[Extent, list[np.ndarray]]:
        with self._lock:
            if index not in self._known:
                (pixels, extent), ids = self.images.stored(index), self.mask(index)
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
