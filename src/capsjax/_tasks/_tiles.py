"""Each pixel's class at an image's own resolution, from a network that sees a fixed size."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from capsjax._tasks._task import Scorer
from capsjax.data._loader import Loader
from capsjax.data._preprocessing import nearest, part_of
from capsjax.data._windows import window_starts

TILE_OVERLAP = 0.25  # The least share of a tile that its neighbour covers too.


class Pixels(NamedTuple):
    """An example's class ids `[*grid]` and, if wanted, its probabilities `[*grid, classes]`."""

    ids: np.ndarray
    probabilities: np.ndarray | None = None


def classes_of(
    score: Scorer, loader: Loader, rows: Sequence[int], *, keeps_scores: bool = False
) -> Iterator[Pixels]:
    """The answers for some of a loader's examples, each on its own grid."""
    own_grids = [loader.examples[row].grid for row in rows]
    if not loader.recipe.tiles:
        scored = score(lambda indices: loader(np.take(rows, indices)), len(rows))
        for scores, grid in zip(scored, own_grids, strict=True):
            planes = _enlarged(scores, grid)
            yield _kept(np.stack([*planes], -1)) if keeps_scores else Pixels(_highest(planes))
        return
    tile = loader.recipe.size
    sizes = [loader.grid(row) for row in rows]
    starts = [[*map(window_starts, size, tile, itertools.repeat(TILE_OVERLAP))] for size in sizes]
    tiles = [
        (row, corner)
        for row, axes in zip(rows, starts, strict=True)
        for corner in itertools.product(*axes)
    ]

    def read_tiles(indices: np.ndarray) -> np.ndarray:
        chosen = (tiles[k] for k in indices.tolist())
        return np.stack([loader.window(row, corner, tile) for row, corner in chosen])

    scored = score(read_tiles, len(tiles))
    for size, axes, own_grid in zip(sizes, starts, own_grids, strict=True):
        bands = _blended(scored, size, axes, tile)
        if keeps_scores:
            yield _kept(nearest(np.concatenate([*bands]), own_grid))
        else:
            ids = np.concatenate([band.argmax(-1).astype(np.uint8) for band in bands])
            yield Pixels(nearest(ids, own_grid))


def _kept(scores: np.ndarray) -> Pixels:
    """Class ids and probabilities. Neither blended tiles nor activations sum to 1 unscaled."""
    totals = scores.sum(-1, keepdims=True).clip(min=np.finfo(np.float32).tiny)
    return Pixels(scores.argmax(-1).astype(np.uint8), scores / totals)


def _enlarged(scores: np.ndarray, size: Sequence[int]) -> Iterator[np.ndarray]:
    """Enlarge each class's scores, and not the ids, so that edges are smooth."""
    for plane in np.moveaxis(scores, -1, 0):
        yield np.asarray(Image.fromarray(plane).resize([*size[::-1]], Image.Resampling.BILINEAR))


def _highest(planes: Iterator[np.ndarray]) -> np.ndarray:
    """The argmax over some planes, with only two in memory."""
    best = next(planes).copy()
    ids = np.zeros(best.shape, np.uint8)
    for class_id, plane in enumerate(planes, 1):
        ids[plane > best] = class_id
        np.maximum(plane, best, out=best)
    return ids


def _blended(
    scored: Iterator[np.ndarray],
    size: Sequence[int],
    starts: Sequence[Sequence[int]],
    tile: Sequence[int],
) -> Iterator[np.ndarray]:
    """Add up one example's tiles, and yield a band of rows at a time. Tiles fade at their edges."""
    fades = (np.sin(np.pi * (np.arange(side, dtype=np.float32) + 0.5) / side) ** 2 for side in tile)
    weights = functools.reduce(np.multiply.outer, fades)[..., None]
    sums = np.zeros(0, np.float32)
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
        yield sums[:done, *map(slice, size[1:])]
        sums = np.roll(sums, -done, 0)
        sums[-done:] = 0
