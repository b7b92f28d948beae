"""Chooses the recipe: its size from the headers, and then its range from the survey."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from capsjax._errors import InputError
from capsjax.data._decoder import grid_for
from capsjax.data._listing import Example, Listing
from capsjax.data._loader import Loader
from capsjax.data._options import Options
from capsjax.data._preprocessing import (
    CLOUD_POINTS,
    LEAST_COUNT,
    MAX_LENGTH,
    MAX_SIDE,
    ROUNDING,
    UNIT,
    Extent,
    Preprocessing,
    black_and_white,
)
from capsjax.data._survey import Survey
from capsjax.data._targets import FittedTargets, Targets

_SHORTEST_SIDE = 20
# With masks: the longest side of a crop for each rank, and what the sides are a multiple of.
_CROP_SIDES, _MULTIPLE = {1: 1024, 2: 256, 3: 32}, 8
_EXACT = 1 << 24  # The whole numbers that float32 holds.
_OUTLIER = 4  # Times the median peak.
# The shortest window of a long signal, in steps; that of sound is one second.
_WINDOW = 1024
# In such windows: the longest signal that is kept whole, and the longest window.
_LONGEST_WHOLE, _LONGEST_WINDOW = 5, 16
_USUAL_WINDOWS, _MOST_WINDOWS = 8, 32  # Of one signal, in one training step.
_LONGEST_ALIGNED, _ALIGNED_EXAMPLES, _ALIGNED_RATIO = 1 << 16, 200, 5

_Value = TypeVar("_Value", int, tuple[int, ...])


def choose_size(listing: Listing, options: Options, kind: type[Targets]) -> Preprocessing:
    """All of the recipe that the headers settle."""
    first = listing.rows[0].example
    channels = sum(header.shape[-1] for header in first.headers)
    is_picture = first.headers[0].is_picture or channels in (1, 3) or listing.preprocessing
    if len(first.grid) == 2 and is_picture:
        return _for_pictures(listing, options, kind)
    if options.image_size:
        raise InputError("Only pictures are resized. To cut these examples, give --crop-size.")
    examples = [row.example for row in listing.rows if row.split == "train"]
    for example in examples:
        if len(example.grid) != len(first.grid):
            raise InputError(f"{example.name} and {first.name} differ in their number of axes.")
    if "p" in (options.axes or first.headers[0].axes or ""):
        return _for_clouds(listing, channels, options)
    rates = [x.headers[0].sample_rate for x in examples if x.headers[0].sample_rate]
    spacings = [x.headers[0].spacing for x in examples if x.headers[0].spacing is not None]
    if rates and listing.has_masks:
        raise InputError("Recordings take labels or numbers, and no masks.")
    middle = np.quantile(spacings, 0.5, 0, method="lower").round(6).tolist() if spacings else ()
    recipe = Preprocessing(
        size=(1,),
        channels=channels,
        tiles=listing.has_masks,
        is_array=True,
        axes=options.axes,
        sample_rate=_commonest(rates) if rates else None,
        spacing=tuple(middle) or None,
    )
    grids = np.array([grid_for(x, recipe) for x in examples])
    size = grids.max(0)
    if recipe.tiles and np.ptp(grids, 0).any():
        size = _MULTIPLE * np.ceil(np.median(grids, 0) / _MULTIPLE)
    if recipe.tiles or options.crop_size:
        size = np.minimum(size, options.crop_size or _CROP_SIDES[len(size)])
    if len(size) == 1:
        size = np.minimum(size, MAX_LENGTH)
    is_cut = recipe.tiles or (options.crop_size and len(size) > 1)
    return dataclasses.replace(recipe, size=tuple(map(int, size)), windows=0 if is_cut else 1)


def choose_windows(train: Loader, learnt: FittedTargets, options: Options) -> Preprocessing:
    """Train long signals in windows, unless places within them tell the targets apart."""
    recipe = train.recipe
    if not recipe.windows or len(recipe.size) > 1:
        return recipe
    lengths = [train.grid(k)[0] for k in range(len(train.examples))]
    longest = max(lengths)
    (window,) = recipe.size
    shortest = recipe.sample_rate or _WINDOW
    if not options.crop_size and longest > _LONGEST_WHOLE * shortest:
        strata = learnt.targets.strata(learnt.encoded["train"].labels)
        if recipe.sample_rate or longest > _LONGEST_ALIGNED or not _are_aligned(train, strata):
            usual = math.ceil(np.median(lengths) / _USUAL_WINDOWS)
            window = min(max(usual, shortest), _LONGEST_WINDOW * shortest, MAX_LENGTH)
    count = 1 if longest <= window else min(1 + math.ceil(longest / window), _MOST_WINDOWS)
    return dataclasses.replace(recipe, size=(window,), windows=count)


def _are_aligned(train: Loader, strata: np.ndarray) -> bool:
    """Whether the strata's mean signals differ far more than by chance, as those of spectra do."""
    rows = np.random.RandomState(0).permutation(len(strata))[:_ALIGNED_EXAMPLES]
    _, strata, counts = np.unique(strata[rows], return_inverse=True, return_counts=True)
    if not 1 < len(counts) < len(rows):
        return False
    signals = train(rows)
    # Windows keep a signal's level, so that is no reason.
    signals = np.nan_to_num(signals - np.nanmean(signals, 1, keepdims=True))
    means = np.stack([signals[strata == k].mean(0) for k in range(len(counts))])[strata]
    between = np.square(means - signals.mean(0)).sum((0, 2)) / (len(counts) - 1)
    within = np.square(signals - means).sum((0, 2)) / (len(rows) - len(counts))
    stretches = np.arange(0, len(between), 32)
    ratios = np.add.reduceat(between, stretches) / (np.add.reduceat(within, stretches) + 1e-30)
    return bool(between.sum() > _ALIGNED_RATIO * within.sum() or ratios.max() > 10 * _ALIGNED_RATIO)


def _for_clouds(listing: Listing, channels: int, options: Options) -> Preprocessing:
    if channels < 3:
        raise InputError(f"A point needs x, y and z, but these have {channels} number(s).")
    if listing.has_masks or options.scale_each or options.pixel_range:
        raise InputError("Point clouds take no masks, scale_each or pixel_range.")
    most = max(row.example.grid[0] for row in listing.rows if row.split == "train")
    return Preprocessing(
        size=(min(most, options.crop_size or CLOUD_POINTS),),
        channels=channels,
        is_array=True,
        is_cloud=True,
        axes=options.axes or "npc",
    )


def _commonest(values: Iterable[_Value]) -> _Value:
    counts = collections.Counter(values)
    return max(counts, key=lambda value: (counts[value], value))


def _for_pictures(listing: Listing, options: Options, kind: type[Targets]) -> Preprocessing:
    """Keep the commonest size unless that is large."""
    given = listing.preprocessing
    crop = options.crop_size
    if crop and (not listing.has_masks or crop > MAX_SIDE):
        raise InputError(
            f"Crops of pictures are for data with masks, and at most {MAX_SIDE} a side."
        )
    if options.pads and len(set(options.image_size or ())) > 1:
        raise InputError("This network takes squares, so give --image-size one number.")
    size = options.image_size or (given and given.size)
    if not size:
        size = _commonest(row.example.grid for row in listing.rows)
        most, shrunk = kind.sides
        if max(size) > most:
            size = tuple(max(_SHORTEST_SIDE, round(side * shrunk / max(size))) for side in size)
        crop = crop or kind.crop_size(listing, options.decoder, size)
    if crop or options.pads:
        size = (crop or max(size),) * 2
    recipe = given or Preprocessing(size=size, channels=1)
    return dataclasses.replace(
        recipe,
        size=size,
        crop=recipe.crop if size == recipe.size else None,
        tiles=bool(crop),
        pads=options.pads,
        axes=options.axes,
    )


def choose_scale(
    recipe: Preprocessing, listing: Listing, surveys: Mapping[str, Survey], options: Options
) -> Preprocessing:
    """The rest of the recipe: its channels, and what is done to the values."""
    if recipe.is_cloud:
        return dataclasses.replace(recipe, channels=_channels(recipe, listing, surveys))
    extents = surveys["train"].extents
    types = {x.number_type for x in extents}
    # 8-bit pictures have a scale of their own, so any others among them decide.
    number_type = min(types, key=["integer", "float", "uint8"].index)
    deciding = [x for x in extents if recipe.is_array or x.number_type == number_type]
    low, high = min(x.low for x in deciding), max(x.high for x in deciding)
    pixel_range = (options.pixel_range[0], options.pixel_range[1]) if options.pixel_range else None
    if recipe.is_array:
        is_whole = "float" not in types and max(-low, high) <= _EXACT
        number_type = "integer" if is_whole else "float"
    elif not pixel_range:
        number_type, pixel_range = _range(Extent(number_type, low, high, extents[0].is_file))

    peaks = np.array([max(x.high, -x.low) for x in extents])
    levels = (low, high, float(peaks.min())) if recipe.is_array and not pixel_range else None
    scale_each = options.scale_each
    if scale_each is None and not options.pixel_range:
        # Scaling each example may erase what tells the targets apart, so it needs a reason.
        is_mri = listing.rows[0].example.headers[0].modality == "MR"
        has_own_units = peaks.max() > _OUTLIER * peaks.min() and low > -0.05 * high
        scale_each = is_mri or (recipe.tiles and len(recipe.size) == 3 and has_own_units)
    return dataclasses.replace(
        recipe,
        channels=recipe.channels if listing.preprocessing else _channels(recipe, listing, surveys),
        pixel_range=pixel_range,
        pixel_type=number_type,
        scale_each=bool(scale_each),
        levels=levels if high > low else None,
    )


def _range(extent: Extent) -> tuple[str, tuple[float, float]]:
    """The `pixel_type` and the `pixel_range` for the extent of all the training pictures."""
    number_type, low, high, are_files = extent
    if low < -ROUNDING:
        is_unit = max(-low, high) <= 1 + ROUNDING and high > 0.5
        return number_type, (-1.0, 1.0) if is_unit else (low, max(high, low + ROUNDING))
    if high <= 1 + ROUNDING and not (are_files and number_type == "uint8"):
        return "float" if number_type == "float" else "binary", UNIT
    if number_type == "float" and high <= LEAST_COUNT:
        return number_type, (0.0, high)
    return number_type, (0.0, max(255.0, 2.0 ** round(high).bit_length() - 1))


def _channels(recipe: Preprocessing, listing: Listing, surveys: Mapping[str, Survey]) -> int:
    """Pictures keep colour if any has it. Among other pictures, a last band is an opacity."""
    needed = set().union(*(x.channels for x in surveys.values()))
    stored = {sum(x.shape[-1] for x in row.example.headers): row.example for row in listing.rows}
    if len(needed) == 1 and (recipe.is_array or len(stored) == 1):
        return needed.pop()
    if recipe.is_array or (max(stored) > 4 and len(stored) > 1):
        (first, x), (second, y), *_ = stored.items()
        raise InputError(f"{x.name} has {first} channel(s), but {y.name} has {second}.")
    return max(needed) if len(stored) == 1 else 3 if max(needed) > 2 else 1


def notes_on(
    examples: Sequence[Example], surveys: Iterable[Survey], recipe: Preprocessing
) -> dict[str, str]:
    """What a recipe does to some examples that could surprise, by its subject."""
    surveys = list(surveys)
    extents = [extent for x in surveys for extent in x.extents]
    grids = collections.Counter(grid_for(x, recipe) for x in examples)
    smaller, larger = (
        0 if recipe.tiles else sum(n for grid, n in grids.items() if is_so(grid, recipe.size).any())
        for is_so in (np.less, np.greater)
    )
    size = "x".join(map(str, recipe.size))
    if recipe.is_cloud:
        thinned = f"{larger:,} clouds are thinned to {size} points. --crop-size sets that."
        gaps = f"{sum(x.gaps for x in surveys):,} clouds have points with NaN, which are masked."
        notes = {"thinned": thinned} if larger else {}
        return notes | ({"gaps": gaps} if any(x.gaps for x in surveys) else {})
    if recipe.is_array:
        resampled = sum(x.grid != grid_for(x, recipe) for x in examples)
        voxels = "x".join(f"{side:.3g}" for side in recipe.spacing or ())
        large = "taken in windows" if recipe.windows else "cut to their middle"
        to = f"recordings are resampled to {recipe.sample_rate or 0:,} Hz"
        counts = {
            "resampled": (
                resampled,
                f"scans are resampled to voxels of {voxels} mm" if voxels else to,
            ),
            "padded": (smaller, f"examples are padded to {size}, and the padding is masked"),
            "large": (larger, f"examples are {large} of {size}. --crop-size sets that"),
            "gaps": (sum(x.gaps for x in surveys), "examples have NaN values, masked like padding"),
        }
    else:
        how = "padded to squares and resized" if recipe.pads else "stretched"
        resized = 0 if recipe.tiles else len(examples) - grids[recipe.size]
        clipped = sum(n for x, n in collections.Counter(extents).items() if _is_clipped(x, recipe))
        counts = {
            "clipped": (clipped, "images are clipped to the pixel range. --pixel-range sets it"),
            "resized": (resized, f"images are {how} to {size}. --image-size sets that"),
        }
    notes = {subject: f"{n:,} {text}." for subject, (n, text) in counts.items() if n}
    peaks = np.array([max(x.high, -x.low) for x in extents])
    row = int(peaks.argmax())
    if extents[row].number_type != "uint8" and 0 < _OUTLIER * np.median(peaks) < peaks[row]:
        notes["outlier"] = (
            f"{examples[row].name} peaks at {peaks[row]:g}, far above the usual "
            f"{np.median(peaks):g}. --scale-each scales each example alone."
        )
    return notes


def _is_clipped(extent: Extent, recipe: Preprocessing) -> bool:
    black, white = sorted(black_and_white(extent, recipe))
    margin = 0.01 * (white - black)
    return extent.low < black - margin or extent.high > white + margin
