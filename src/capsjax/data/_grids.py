"""Signals, volumes, bands and recordings as a source of examples `[*grid, channels]`.

Unlike pictures, they keep their values and are never stretched.
"""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from capsjax._errors import InputError
from capsjax.data._axes import channels_last, rank_of
from capsjax.data._found import Examples, Found, Options
from capsjax.data._images import ImageFiles, MaskFiles, kind_of_file
from capsjax.data._scans import read_nifti, read_sound, sample_rate_of
from capsjax.data._tiff import read_stack

_LEAST_SIDE = 5  # Of a picture; a shorter axis could be taken for its channels.
_MOST_SIDE = 512


class Grids:
    """Arrays with named axes, or files. The first files that are read stay in memory."""

    def __init__(
        self, source: Any, axes: str, sample_rate: int | None = None, kept_bytes: int = 1 << 30
    ) -> None:
        self._source, self.axes, self.sample_rate = source, axes, sample_rate
        self.paths: Sequence[Path] = getattr(source, "paths", ())
        self._kept: dict[int, np.ndarray] = {}
        self._room = kept_bytes

    def __len__(self) -> int:
        return len(self._source)

    def name(self, index: int) -> str:
        """An example, for a message."""
        return str(self.paths[index]) if self.paths else f"Example {index}"

    def __getitem__(self, index: int) -> np.ndarray:
        if not self.paths:
            return _without_padding(channels_last(self._source[index], self.axes, self.name(index)))
        example = self._kept.get(index)
        if example is None:
            example = self.read(self.paths[index])
            self._room -= example.nbytes
            if self._room > 0:
                self._kept[index] = example
        return example

    def read(self, path: Path) -> np.ndarray:
        """A file of this source's kind."""
        kind = kind_of_file(path.name)
        if self.sample_rate and kind == "sound":
            return read_sound(path, self.sample_rate)
        if rank_of(self.axes) == 3 and kind == "volume":
            return read_nifti(path)
        if rank_of(self.axes) == 3 and path.suffix.lower() in (".tif", ".tiff"):
            return read_stack(path)
        wanted = "recordings" if self.sample_rate else f"arrays with the axes {self.axes}"
        raise InputError(f"{path} does not go with {wanted}.")


def _without_padding(example: np.ndarray) -> np.ndarray:
    """A signal may end in NaN, as the shorter rows of a table do."""
    if example.ndim > 2 or example.dtype.kind != "f":
        return example
    return example[: np.flatnonzero(~np.isnan(example).all(-1)).max(initial=0) + 1]


def with_grids(found: Found, options: Options) -> Found:
    """Make `Grids` of all that is no picture, and put the channels of pictures last."""
    first = next(iter(found.splits.values())).images
    like = options.like
    axes = found.axes or options.axes
    rate = None
    notes = list[str]()
    is_array_run = like is not None and like.is_array
    if isinstance(first, ImageFiles):
        kind = kind_of_file(first.paths[0].name)
        if kind == "sound":
            rate, notes = _sample_rate(found, like.sample_rate if like else None)
        is_stacks = kind == "picture" and axes is not None and rank_of(axes) == 3
        if options.axes and like is None and not is_stacks:
            raise InputError("These files say what their axes are. Leave out --axes.")
        axes = "nl" if rate else "ndhw" if kind == "volume" or is_stacks else None
    elif like is not None and is_array_run:
        axes = axes or like.axes
    if like is not None and is_array_run and rank_of(axes or "") != len(like.size):
        raise InputError(f"The run takes arrays with the axes {like.axes}, unlike this data.")
    if axes is None:
        return found
    are_pictures = not is_array_run and _are_pictures(Grids(first, axes, rate))
    if like is not None and not is_array_run and not are_pictures:
        raise InputError("The run takes pictures, unlike this data.")

    def arranged(x: Examples) -> Examples:
        has_arrays = x.masks is not None and not isinstance(x.masks, MaskFiles)
        masks: Any = Grids(x.masks, axes) if has_arrays else x.masks
        images: Any = Grids(x.images, axes, rate)
        if are_pictures:
            images = _Pictures(images)
            masks = masks and _Pictures(masks)
        return dataclasses.replace(x, images=images, masks=masks)

    splits = {name: arranged(x) for name, x in found.splits.items()}
    return dataclasses.replace(found, splits=splits, axes=axes).noting(*notes)


@dataclasses.dataclass(frozen=True)
class _Pictures:
    """Grids that are treated as any other source of pictures."""

    grids: Grids

    def __len__(self) -> int:
        return len(self.grids)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.grids[index]


def _are_pictures(grids: Grids) -> bool:
    if rank_of(grids.axes) != 2:
        return False
    *sides, channels = grids[0].shape
    is_bytes = grids[0].dtype == np.uint8
    return is_bytes and channels in (1, 3) and all(_LEAST_SIDE <= x <= _MOST_SIDE for x in sides)


def _sample_rate(found: Found, stored: int | None) -> tuple[int, list[str]]:
    paths = (path for x in found.splits.values() for path in x.images.paths)
    rates = collections.Counter(map(sample_rate_of, paths))
    rate = stored or max(rates, key=lambda x: (rates[x], x))
    others = rates.total() - rates[rate]
    return rate, [f"{others:,} recordings are resampled to {rate:,} Hz."] if others else []
