"""Each pixel's class at an image's own resolution, from a network that sees a fixed size."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from PIL import Image

from capsjax._tasks._task import Scorer
from capsjax.data._internal import WholeImages, part_of

_OVERLAP = 0.25  # The least share of a tile that its neighbour covers too.


def classes_of(
    score: Scorer,
    read: Callable[[np.ndarray], np.ndarray],
    images: WholeImages,
    rows: Sequence[int],
) -> Iterator[np.ndarray]:
    """The class ids of some of the images. `read` gives those same images, shrunk."""
    if not images.preprocessing.tiles:
        for row, scores in zip(rows, score(read, len(rows)), strict=True):
            yield _enlarged(scores, images.size(row))
        return
    tile = images.preprocessing.size
    sizes = [images.size(row) for row in rows]
    starts = [[*map(_starts, size, tile)] for size in sizes]
    tiles = [
        (row, corner)
        for row, axes in zip(rows, starts, strict=True)
        for corner in itertools.product(*axes)
    ]

    def read_tiles(indices: np.ndarray) -> np.ndarray:
        chosen = (tiles[k] for k in indices.tolist())
        return np.stack([images.window(row, corner, tile) for row, corner in chosen])

    scored = score(read_tiles, len(tiles))
    for size, axes in zip(sizes, starts, strict=True):
        yield _blended(scored, size, axes, tile)


def _enlarged(scores: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Enlarge the scores, not the classes, so that edges are smooth and never blended."""
    ids = np.zeros(size, np.uint8)
    best = np.full(size, -np.inf, np.float32)
    for class_id, plane in enumerate(np.moveaxis(scores, -1, 0)):
        plane = np.asarray(Image.fromarray(plane).resize([*size[::-1]], Image.Resampling.BILINEAR))
        ids[plane > best] = class_id
        np.maximum(plane, best, out=best)
    return ids


def _starts(side: int, tile: int) -> list[int]:
    room = max(side - tile, 0)
    count = 1 + math.ceil(room / (tile * (1 - _OVERLAP)))
    return [round(x) for x in np.linspace(0, room, count)]


def _blended(
    scored: Iterator[np.ndarray],
    size: Sequence[int],
    starts: Sequence[Sequence[int]],
    tile: Sequence[int],
) -> np.ndarray:
    """Add up one example's tiles, a row at a time. Their weights fade out at their edges."""
    fades = (np.sin(np.pi * (np.arange(side, dtype=np.float32) + 0.5) / side) ** 2 for side in tile)
    weights = functools.reduce(np.multiply.outer, fades)[..., None]
    ids, sums = np.zeros(size, np.uint8), np.zeros(0, np.float32)
    tops, *across = starts
    for top, below in zip(tops, [*tops[1:], size[0]], strict=True):
        for corner in itertools.product([0], *across):
            scores = next(scored)
            if not sums.size:
                sums = np.zeros(
                    (tile[0], *np.maximum(size, tile)[1:], scores.shape[-1]), np.float32
                )
            part_of(sums, corner, tile)[...] += weights * scores
        done = below - top
        ids[top:below] = sums[:done, *map(slice, size[1:])].argmax(-1)
        sums = np.roll(sums, -done, 0)
        sums[-done:] = 0
    return ids
