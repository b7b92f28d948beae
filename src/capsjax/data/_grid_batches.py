"""Checks `Grids` once, chooses their preprocessing, and serves them at one size."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from capsjax._errors import InputError
from capsjax.data._found import Found, Options
from capsjax.data._grids import Grids
from capsjax.data._pixels import Reader, Survey, digest_of
from capsjax.data._preprocessing import Preprocessing, array_values
from capsjax.data._scale import AIR, Extent, kind_of

# With masks: the longest side of a crop for each rank, and what the sides are a multiple of.
_CROP_SIDES, _MULTIPLE = {1: 1024, 2: 256, 3: 32}, 8
_EXACT = 1 << 24  # The whole numbers that float32 holds.


def survey_grids(grids: Grids) -> Survey:
    """Read every example."""
    found = Survey()
    for index in range(len(grids)):
        example = np.ascontiguousarray(grids[index])
        if np.isinf(example).any() or np.isnan(example).all():
            raise InputError(f"{grids.name(index)} has infinite values, or nothing but NaN.")
        # A resampled recording's values depend on the resampler.
        is_sound = grids.sample_rate and grids.paths
        content = np.fromfile(grids.paths[index], np.uint8) if is_sound else example
        found.checksum = zlib.crc32(content.data, found.checksum)
        found.digests.append(digest_of(content))
        low, high = float(np.nanmin(example)), float(np.nanmax(example))
        found.extents.append(Extent(kind_of(example.dtype), low, high))
        found.sizes[example.shape[:-1]] += 1
        found.channels.add(example.shape[-1])
        found.gaps += bool(np.isnan(example).any())
    found.identities = found.digests
    return found


def grid_preprocessing(
    found: Found, surveys: Mapping[str, Survey], options: Options
) -> Preprocessing:
    """Keep the largest training example whole, or with masks take crops."""
    grids, train = found.splits["train"].images, surveys["train"]
    channels = sorted(set().union(*(x.channels for x in surveys.values())))
    if len(channels) > 1:
        raise InputError(f"The examples have different numbers of channels: {channels}.")
    if options.image_size:
        raise InputError("Only pictures are resized. To cut these examples, give --crop-size.")
    if grids.sample_rate and found.has_masks:
        raise InputError("Recordings take labels or numbers, and no masks.")
    sizes = np.array([*train.sizes.elements()])
    size = sizes.max(0)
    rank = sizes.shape[1]
    if found.has_masks and len(train.sizes) > 1:
        size = _MULTIPLE * np.ceil(np.median(sizes, 0) / _MULTIPLE)
    if found.has_masks or options.crop_size:
        size = np.minimum(size, options.crop_size or _CROP_SIDES[rank])
    extents = train.by_kind().values()
    are_whole = all(x.kind != "float" and max(-x.low, x.high) <= _EXACT for x in extents)
    scale_each = options.scale_each
    if scale_each is None:  # Not where the level is the message, as in CT and in spectra.
        is_scan = rank == 3 and min(x.low for x in extents) > AIR
        is_signal = rank == 1 and options.task != "regression"
        scale_each = (is_scan or is_signal) and not options.pixel_range
    window = options.pixel_range
    return Preprocessing(
        size=tuple(map(int, size)),
        channels=channels[0],
        pixel_range=None if window is None else (window[0], window[1]),
        pixel_type="integer" if are_whole else "float",
        tiles=found.has_masks,
        scale_each=scale_each,
        is_array=True,
        axes=grids.axes,
        sample_rate=grids.sample_rate,
    )


def grid_notes(
    surveys: Mapping[str, Survey], stored: Preprocessing, *, padding: bool = True
) -> list[str]:
    """What is padded, cut or missing."""
    sizes = [size for x in surveys.values() for size in x.sizes.elements()]
    shape = "x".join(map(str, stored.size))
    notes = []
    smaller, larger = (int(x(sizes, stored.size).any(-1).sum()) for x in (np.less, np.greater))
    gaps = sum(x.gaps for x in surveys.values())
    if smaller and padding and not stored.tiles:
        notes.append(f"{smaller:,} examples are padded to {shape}, and the padding is masked.")
    if larger and not stored.tiles:
        notes.append(f"{larger:,} examples are larger than {shape}, and are cut to their middle.")
    if gaps:
        notes.append(f"{gaps:,} examples have NaN values, which are masked like padding.")
    return notes


@dataclasses.dataclass(frozen=True)
class GridReader:
    """Maps indices to float32 examples of the run's size, with NaN where they are padded."""

    grids: Grids
    preprocessing: Preprocessing

    def __call__(self, indices: np.ndarray) -> np.ndarray:
        examples = (array_values(self.grids[k], self.preprocessing) for k in indices.tolist())
        return np.stack([_fitted(x, self.preprocessing.size) for x in examples])


def reader_of(
    source: Any, preprocessing: Preprocessing, found: Survey | None = None
) -> Callable[[np.ndarray], np.ndarray]:
    """What maps indices to the examples of a source, as the network gets them."""
    return (
        GridReader(source, preprocessing)
        if preprocessing.is_array
        else Reader(source, preprocessing, found)
    )


def _fitted(example: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Cut to the middle. A signal is padded at its end, and anything else on both sides."""
    excess = np.subtract(example.shape[:-1], size)
    starts = excess.clip(min=0) // 2
    room = (-excess).clip(min=0)
    example = example[*map(slice, starts, starts + size)]
    before = room // 2 if len(size) > 1 else 0 * room
    margins = [*zip(before, room - before, strict=True), (0, 0)]
    return np.pad(example, margins, constant_values=np.nan)
