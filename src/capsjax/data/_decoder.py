"""From an example's files to its values: one array, at a recipe's sample rate and spacing."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
from rich.console import Console
from rich.progress import track

from capsjax._errors import InputError
from capsjax.data._listing import Example
from capsjax.data._preprocessing import Preprocessing, is_grey
from capsjax.data._readers import Header, Reader, ReadOptions, opened
from capsjax.data._readers._nifti import aligned

_MAX_REPORTED = 10
_THREADS = 4
# Smaller files spend their time in Python, and several larger ones would fill the memory.
_THREADED_SIZES = range(1 << 17, 1 << 24)

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class FileDecoder:
    """Reads examples. A stored run may need `stand_ins` for some of the table's readers."""

    def __init__(self, wanted: ReadOptions, stand_ins: Mapping[Reader, Reader]) -> None:
        self._wanted = wanted
        self._stand_ins = stand_ins
        # One stack of images and one of masks stay in memory, for their other pages.
        self._stack = functools.lru_cache(2)(self._decode)

    def with_headers(self, example: Example, *, is_mask: bool = False) -> Example:
        """The example, with its files' headers."""
        wanted = self._wanted._replace(mask="colours") if is_mask else self._wanted
        headers = []
        for path in example.files:
            with opened(path, wanted, self._stand_ins) as (header, _):
                headers.append(header)
        return example._replace(headers=tuple(headers))

    def values(
        self, example: Example, recipe: Preprocessing, least_side: int | None = None
    ) -> np.ndarray:
        """An example's stored values `[*grid, channels]`, on the grid that `grid_for` gives."""
        if not example.files:
            return example.array[example.item]
        least_side = None if len(example.files) > 1 else least_side
        wanted = self._wanted._replace(least_side=least_side, sample_rate=recipe.sample_rate)
        values, *others = self._each_file(example, wanted, example.headers[0])
        if any(x.shape[:-1] != values.shape[:-1] for x in others):
            raise InputError(f"{', '.join(map(str, example.files))} differ in size.")
        if others:
            values = np.concatenate([values, *others], -1)
        elif not recipe.is_array and values.shape[-1] == 3 and is_grey(values):
            values = values[..., :1]
        grid = grid_for(example, recipe)
        if recipe.spacing is None or grid == values.shape[:-1]:
            return values
        from scipy.ndimage import zoom

        factors = np.divide(grid, values.shape[:-1])
        channels = np.moveaxis(np.asarray(values, np.float32), -1, 0)
        resampled = [zoom(x, factors, order=1, mode="nearest", grid_mode=True) for x in channels]
        return np.stack(resampled, -1)

    def mask_parts(self, mask: Example, example: Example, is_indexed: bool) -> list[np.ndarray]:
        """The stored values of each of a mask's files, on its example's own grid."""
        if mask.array is not None:
            return [mask.array[mask.item]]
        wanted = self._wanted._replace(mask="indices" if is_indexed else "colours")
        return list(self._each_file(mask, wanted, example.headers[0]))

    def _each_file(
        self, example: Example, wanted: ReadOptions, first: Header
    ) -> Iterator[np.ndarray]:
        for path, header in zip(example.files, example.headers, strict=True):
            if example.item is not None:
                yield self._stack(path, wanted._replace(least_side=None))[example.item]
            elif header is first or header.affine is None or first.affine is None:
                yield self._decode(path, wanted)
            else:
                order = 0 if wanted.mask else 1
                yield aligned(self._decode(path, wanted), header, first, order, str(path))

    def _decode(self, path: Path, wanted: ReadOptions) -> np.ndarray:
        with opened(path, wanted, self._stand_ins) as (_, decode):
            return decode()


def grid_for(example: Example, recipe: Preprocessing) -> tuple[int, ...]:
    """An example's sides at a recipe's sample rate or spacing."""
    header = example.headers[0]
    if recipe.sample_rate and header.sample_rate:
        return (max(1, round(header.shape[0] * recipe.sample_rate / header.sample_rate)),)
    if recipe.spacing and header.spacing is not None:
        return tuple(max(1, round(x)) for x in header.spacing / recipe.spacing * example.grid)
    return example.grid


def threads_for(examples: Sequence[Example]) -> int:
    """The threads to decode with. A user's source may not allow several, nor a stack's pages."""
    largest = max(math.prod(x.grid) for x in examples)
    return _THREADS if largest in _THREADED_SIZES and examples[0].item is None else 1


def each_checked(
    read: Callable[[_Item], _Result], items: Sequence[_Item], title: str | None, threads: int = 1
) -> Iterator[_Result]:
    """Read some items in order, and raise one error that names the first few that fail."""

    def attempt(item: _Item) -> _Result | InputError:
        try:
            return read(item)
        except InputError as error:
            return error

    def in_threads() -> Iterator[_Result | InputError]:
        waiting = iter(items)
        with ThreadPoolExecutor(threads) as pool:
            while group := list(itertools.islice(waiting, threads**2)):
                yield from pool.map(attempt, group)

    results = in_threads() if threads > 1 else map(attempt, items)
    console = Console(stderr=True)
    if title and console.is_terminal:
        results = iter(track(results, title, len(items), console=console, transient=True))
    problems = []
    for result in results:
        if not isinstance(result, InputError):
            yield result
            continue
        problems.append(str(result))
        if len(problems) == _MAX_REPORTED or " --" in problems[0] or "pip " in problems[0]:
            break  # A missing option or library would be named for every file.
    if problems:
        raise InputError("\n".join(problems))
