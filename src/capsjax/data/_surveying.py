"""Reads every example once, and chooses how they all become a network's input."""

import collections
import dataclasses
from collections.abc import Mapping

import numpy as np

from capsjax._errors import InputError
from capsjax.data._found import Found, Options
from capsjax.data._grid_batches import grid_notes, grid_preprocessing, survey_grids
from capsjax.data._grids import Grids
from capsjax.data._images import ImageFiles, start_of, upright_size
from capsjax.data._pixels import Survey, survey
from capsjax.data._preprocessing import MAX_SIDE, Preprocessing
from capsjax.data._scale import AIR, choose_range, range_of
from capsjax.data._scans import is_dicom
from capsjax.data._targets import Targets

_SHORTEST_SIDE = 20
_OUTLIER = 4  # Times the median peak.


def survey_all(
    found: Found, options: Options, kind: type[Targets]
) -> tuple[Preprocessing, dict[str, Survey], list[str]]:
    """The preprocessing, what each split holds, and notes on what is done to the examples."""
    if any(isinstance(x.images, Grids) for x in found.splits.values()):
        surveys = {name: survey_grids(x.images) for name, x in found.splits.items()}
        chosen = options.like or grid_preprocessing(found, surveys, options)
        notes = grid_notes(surveys, chosen)
    else:
        chosen, surveys = _survey_pictures(found, options, kind)
        notes = _clipped(found, surveys, chosen) + _resized(surveys, chosen, options)
    if not (options.like or options.pixel_range or chosen.scale_each):
        notes += _outlier(found, surveys["train"])
    return chosen, surveys, notes


def _outlier(found: Found, train: Survey) -> list[str]:
    peaks = np.array([max(x.high, -x.low) for x in train.extents])
    row = int(peaks.argmax())
    usual = np.median(peaks)
    if train.extents[row].kind == "uint8" or not 0 < _OUTLIER * usual < peaks[row]:
        return []
    paths = getattr(found.splits["train"].images, "paths", None)
    return [
        f"{paths[row] if paths else f'Example {row}'} peaks at {peaks[row]:g}, far above the usual "
        f"{usual:g}, which sets the scale of all. --scale-each scales each example alone."
    ]


def _resized(surveys: Mapping[str, Survey], stored: Preprocessing, options: Options) -> list[str]:
    sizes = sum((x.sizes for x in surveys.values()), collections.Counter())
    count = sizes.total() - sizes[stored.size]
    height, width = stored.size
    if not count or stored.tiles or options.like or options.image_size:
        return []
    how = "padded to squares and resized" if stored.pads else "stretched"
    return [f"{count:,} images are {how} to {height}x{width}. --image-size sets that."]


def _survey_pictures(
    found: Found, options: Options, kind: type[Targets]
) -> tuple[Preprocessing, dict[str, Survey]]:
    """Keep colour if any image has it, and the commonest size unless that is large."""
    given = options.like or found.preprocessing
    crop = options.crop_size
    size = options.like.size if options.like else options.image_size or (given and given.size)
    files = [x.images for x in found.splits.values() if isinstance(x.images, ImageFiles)]
    is_free = not size and not crop
    if crop and not options.like and (not found.has_masks or crop > MAX_SIDE):
        raise InputError(
            f"Crops of pictures are for data with masks, and at most {MAX_SIDE} a side."
        )
    if is_free and files:
        sizes = (upright_size(path) for each in files for path in each.paths)
        size = _usual_size(collections.Counter(filter(None, sizes)), kind.sides)
    pads = options.like.pads if options.like else options.pads
    if pads and options.image_size and len(set(options.image_size)) > 1:
        raise InputError("This network takes squares, so give --image-size one number.")
    size = (max(size),) * 2 if pads and size else size
    is_scaled = options.like is None or options.like.pixel_range is not None
    how = {"reduce": is_scaled, "pads": pads, "progress": options.progress}
    surveys = {
        name: survey(x.images, f"The {name} images", size or (crop or 1,) * 2, **how)
        for name, x in found.splits.items()
    }
    if options.like:
        return options.like, surveys
    channels = set().union(*(x.channels for x in surveys.values()))
    if len(channels) > 1 and not channels <= {1, 3, 4}:
        raise InputError(f"The images have different numbers of channels: {sorted(channels)}.")
    size = size or _usual_size(
        sum((x.sizes for x in surveys.values()), collections.Counter()), kind.sides
    )
    crop = kind.crop_size(found, size) if is_free else crop
    size = (max(size),) * 2 if pads else size
    height, width = (crop, crop) if crop else size
    chosen = given or Preprocessing(
        size=(height, width), channels=3 if len(channels) > 1 else max(channels), tiles=bool(crop)
    )
    if chosen.size != (height, width):
        chosen = dataclasses.replace(chosen, size=(height, width), crop=None)
    extents = surveys["train"].by_kind()
    pixel_type, pixels = choose_range(extents, bool(files))
    if options.pixel_range:
        pixel_type = pixel_type if pixel_type in extents else next(iter(extents))
        pixels = (options.pixel_range[0], options.pixel_range[1])
    is_mri = (
        bool(files)
        and is_dicom(start_of(files[0].paths[0]))
        and pixels[0] > AIR
        and not options.pixel_range
    )
    scale_each = is_mri if options.scale_each is None else options.scale_each
    chosen = dataclasses.replace(
        chosen,
        pixel_range=pixels,
        pixel_type=pixel_type,
        scale_each=scale_each,
        pads=pads,
        axes=found.axes,
    )
    return chosen, surveys


def _usual_size(sizes: Mapping[tuple[int, ...], int], sides: tuple[int, int]) -> tuple[int, ...]:
    size = max(sizes, key=lambda size: (sizes[size], size), default=(1, 1))
    if (longest := max(size)) <= sides[0]:
        return size
    return tuple(max(_SHORTEST_SIDE, round(side * sides[1] / longest)) for side in size)


def _clipped(found: Found, surveys: Mapping[str, Survey], stored: Preprocessing) -> list[str]:
    notes = []
    for name, x in surveys.items():
        is_file = isinstance(found.splits[name].images, ImageFiles)
        count = 0
        for extent, images in collections.Counter(x.extents).items():
            black, white = range_of(extent, stored, is_file)
            margin = 0.01 * (white - black)
            count += images * (extent.low < black - margin or extent.high > white + margin)
        if count:
            notes.append(
                f"{count:,} {name} images have pixels outside the pixel range, which are clipped. "
                "--pixel-range sets it."
            )
    return notes
