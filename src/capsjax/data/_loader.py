"""Serves examples as a network gets them, for training, evaluating and predicting alike."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from capsjax._errors import InputError
from capsjax.data._decoder import FileDecoder, grid_for
from capsjax.data._listing import Example
from capsjax.data._preprocessing import (
    Extent,
    Preprocessing,
    fitted,
    part_of,
    scaled,
    scaled_alone,
    without_padding,
)
from capsjax.data._readers import check_size

# Examples that have been decoded or resized are kept up to this many bytes; the rest stream.
CACHE_BYTES = 1 << 30


class Decoded(NamedTuple):
    """Some examples' stored values `[n, *grid, channels]`, and each one's extent."""

    values: np.ndarray
    extents: list[Extent]


def shared_array(examples: Sequence[Example]) -> np.ndarray | None:
    """The array that holds all of some examples, which can then be read many at a time."""
    array = examples[0].array
    is_shared = isinstance(array, np.ndarray) and all(x.array is array for x in examples)
    return array if is_shared else None


def check_fit(examples: Sequence[Example], recipe: Preprocessing) -> None:
    """Refuse, from its header, an example of another kind or one that resampling makes huge."""
    for example in examples:
        grid = grid_for(example, recipe)
        is_sound = bool(example.headers[0].sample_rate)
        is_solid = "p" in (example.headers[0].axes or "")
        is_other = (is_sound and not recipe.sample_rate) or (is_solid and not recipe.is_cloud)
        if len(grid) != len(recipe.size) or is_other:
            noun = ("signals", "pictures", "volumes")[len(recipe.size) - 1]
            noun = "point clouds" if recipe.is_cloud else noun
            raise InputError(f"{example.name}, of the size {grid}, does not go with the {noun}.")
        check_size(grid, example.name)


def decode(
    examples: Sequence[Example], recipe: Preprocessing, decoder: FileDecoder, *, whole: bool = False
) -> tuple[np.ndarray, Decoded]:
    """The values of one example or of one array's; and those to keep, with pictures shrunk."""
    first = examples[0]
    shrinks = bool(first.files) and not recipe.is_array and not whole
    if len(examples) > 1:
        values = first.array[[x.item for x in examples]]
    else:
        values = decoder.values(first, recipe, 2 * max(recipe.size) if shrinks else None)[None]
    values = np.ascontiguousarray(values)
    flat = values.reshape(len(values), -1)
    # NaN is an array's padding.
    lowest, highest = (np.fmin, np.fmax) if recipe.is_array else (np.minimum, np.maximum)
    lows, highs = (x.reduce(flat, 1).astype(float).tolist() for x in (lowest, highest))
    for example, low, high in zip(examples, lows, highs, strict=True):
        if not math.isfinite(high - low):
            bad = "infinite values, or only NaN" if recipe.is_array else "NaN or infinite pixels"
            raise InputError(f"{example.name}: it has {bad}.")
    number_type = first.headers[0].number_type or number_type_of(values.dtype)
    is_file = bool(first.files) and first.item is None
    extents = [Extent(number_type, *limits, is_file) for limits in zip(lows, highs, strict=True)]
    is_resized = shrinks and values.shape[1:-1] != recipe.size and not recipe.tiles
    return values, Decoded(fitted(values, recipe) if is_resized else values, extents)


def number_type_of(dtype: np.dtype) -> str:
    """The `Extent.number_type` of an array."""
    return "float" if dtype.kind == "f" else "uint8" if dtype in (np.uint8, bool) else "integer"


def filled(x: np.ndarray, size: Sequence[int], value: int = 0) -> np.ndarray:
    """An array whose first axes are filled up to a size."""
    margins = [(0, side - own) for side, own in zip(size, x.shape, strict=False)]
    return np.pad(x, margins + [(0, 0)] * (x.ndim - len(size)), constant_values=value)


def corner_around(point: Sequence[int], grid: Sequence[int], size: Sequence[int]) -> list[int]:
    """The corner of the window whose middle is nearest to a point."""
    corner = np.subtract(point, np.floor_divide(size, 2))
    return corner.clip(0, np.maximum(np.subtract(grid, size), 0)).tolist()


class Loader:
    """Maps indices to float32 examples of a recipe's size. Of larger arrays, their middles."""

    def __init__(
        self,
        examples: Sequence[Example],
        recipe: Preprocessing,
        decoder: FileDecoder,
        decoded: Sequence[Decoded] = (),
    ) -> None:
        self.examples = examples
        self.recipe = recipe
        self.decoder = decoder
        self._decoded = decoded
        self._resized: dict[int, np.ndarray] = {}  # Of the pictures that are no files.
        self._is_at_size = shared_array(examples) is not None and examples[0].grid == recipe.size
        self.whole = functools.lru_cache(1)(self._whole)
        self.uncut = functools.lru_cache(1)(self._uncut)

    def __call__(self, indices: np.ndarray) -> np.ndarray:
        if self._is_at_size and not self.recipe.tiles:
            return self._served([self.examples[k] for k in indices.tolist()])
        return np.stack([self._example(k) for k in indices.tolist()])

    def grid(self, index: int) -> tuple[int, ...]:
        """The sides of an example that is not resized."""
        return grid_for(self.examples[index], self.recipe)

    def window(self, index: int, corner: Sequence[int], size: Sequence[int]) -> np.ndarray:
        """A part of an example that is not resized, which is 0 beyond its edge."""
        values, extents = self.whole(index)
        return self.finished(part_of(values[0], corner, size), extents, size)

    def finished(self, part: np.ndarray, extents: list[Extent], size: Sequence[int]) -> np.ndarray:
        """Bring a part of what `whole` gives to the network's range and to a size."""
        is_scaled = self.recipe.is_array
        return filled(part if is_scaled else scaled(part[None], extents, self.recipe)[0], size)

    def _whole(self, index: int) -> Decoded:
        """An example that is not resized. A picture stays as it is stored, which is smaller."""
        _, whole = decode([self.examples[index]], self.recipe, self.decoder, whole=True)
        if not self.recipe.is_array:
            return whole
        values = scaled(*whole, self.recipe)
        if self.recipe.scale_each:
            values = scaled_alone(values, self.recipe)
        return Decoded(values, whole.extents)

    def _uncut(self, index: int) -> np.ndarray:
        """An array in the recipe's range, at its own size."""
        if index < len(self._decoded):
            decoded = self._decoded[index]
        else:
            _, decoded = decode([self.examples[index]], self.recipe, self.decoder)
        return without_padding(scaled(*decoded, self.recipe)[0])

    def _example(self, index: int) -> np.ndarray:
        size = self.recipe.size
        if self.recipe.tiles:
            grid = self.grid(index)
            return self.window(index, corner_around([x // 2 for x in grid], grid, size), size)
        if index < len(self._decoded):
            return fitted(scaled(*self._decoded[index], self.recipe), self.recipe)[0]
        example = self._resized.get(index)
        if example is None:
            example = self._served([self.examples[index]])[0]
            is_worth_keeping = not self.recipe.is_array and not self.examples[index].files
            if is_worth_keeping and len(self._resized) * example.nbytes < CACHE_BYTES:
                self._resized[index] = example
        return example

    def _served(self, examples: Sequence[Example]) -> np.ndarray:
        _, decoded = decode(examples, self.recipe, self.decoder)
        return fitted(scaled(*decoded, self.recipe), self.recipe)
