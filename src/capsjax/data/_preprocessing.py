"""How any example becomes a network's input."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from capsjax._errors import InputError

MAX_SIDE, MAX_LENGTH = 512, 1 << 22
CLOUD_POINTS, _MOST_POINTS = 2048, 1 << 16
UNIT, BYTE, _WORD = (0.0, 1.0), (0.0, 255.0), (0.0, 65535.0)
ROUNDING = 0.001
# Values that peak above this are taken for a camera's counts, whose white is a power of 2 less 1.
LEAST_COUNT = 32
_ANY_TYPE = "any"
_FAR = 5  # Times the training examples' peaks.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """The recipe that turns an example into a network's input. A run stores it.

    Attributes:
        size: The height and width that every image is stretched to.
        channels: 1 for grey, 3 for colour, or as many as the training examples have.
        crop: The side of the square that the network sees: a random one in training and the
            central one otherwise. None for the whole image.
        standardize: Whether each image is then scaled to mean 0 and variance 1.
        pixel_range: The stored values that become 0 and 1; others are clipped. With None, arrays
            keep their values, and a picture's white is the least of 1, 255 and 65,535 that fits.
        pixel_type: The kind of number that the range is for: `"uint8"`, `"integer"` (any wider
            one), `"float"`, or `"binary"` for whole numbers that are all 0 or 1.
        tiles: Whether images keep their own resolution. `size` is then that of a crop in training,
            and of the overlapping tiles that cover an image otherwise.
        pads: Whether an image is padded to a square with its edge's pixels before it is resized.
        scale_each: Whether each example is scaled by its own statistics: a picture from its lowest
            value to its highest, and each channel of an array to mean 0 and variance 1.
        is_array: Whether the examples are signals, volumes or bands and not pictures. They have 1
            to 3 axes, keep their values, and are padded to `size` with NaN.
        is_cloud: Whether those arrays are points in space. Each cloud is moved to have its mean at
            0, and a larger one is thinned to `size`.
        windows: With 0, a larger array is cut to its middle. Otherwise it is answered from windows
            of `size` that cover it, and a training step sees this many windows of each example.
        axes: Those of the training arrays.
        levels: Their lowest value, their highest, and the least of their peaks in size. New arrays
            that lie far from these are refused.
        sample_rate: For recordings, the samples per second that they are brought to.
        spacing: For scans, the sides of the voxels that they are brought to, in millimetres.
    """

    size: tuple[int, ...]
    channels: int
    crop: int | None = None
    standardize: bool = False
    pixel_range: tuple[float, float] | None = dataclasses.field(default=None, compare=False)
    pixel_type: str | None = dataclasses.field(default=None, compare=False)
    tiles: bool = False
    pads: bool = False
    scale_each: bool = False
    is_array: bool = False
    is_cloud: bool = False
    windows: int = 0
    axes: str | None = dataclasses.field(default=None, compare=False)
    levels: tuple[float, ...] | None = dataclasses.field(default=None, compare=False)
    sample_rate: int | None = None
    spacing: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", tuple(self.size))
        object.__setattr__(self, "pixel_range", self.pixel_range and tuple(self.pixel_range))
        if self.is_array:
            most = MAX_LENGTH if len(self.size) == 1 else MAX_SIDE
            most = _MOST_POINTS if self.is_cloud else most
            if max(self.size) > most:
                raise InputError(
                    f"The examples' sides, {self.size}, are over the limit of {most:,}. Give "
                    "--crop-size."
                )
        elif len(self.size) != 2 or not all(1 <= side <= MAX_SIDE for side in self.size):
            raise InputError(
                f"The image size must be a height and a width between 1 and {MAX_SIDE}, but is "
                f"{self.size}. Change --image-size."
            )

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of the network's input."""
        return (*((self.crop, self.crop) if self.crop else self.size), self.channels)


class Extent(NamedTuple):
    """An example's lowest and highest values, and how it stores them."""

    number_type: str  # "uint8", "integer" or "float"
    low: float
    high: float
    is_file: bool


def black_and_white(extent: Extent, recipe: Preprocessing) -> tuple[float, float]:
    """The values of one picture that become 0 and 1. They never depend on the other pictures."""
    number_type, low, high, is_file = extent
    stored = recipe.pixel_range
    if stored is not None and recipe.pixel_type == _ANY_TYPE:
        return stored
    if recipe.scale_each:
        return low, high if high > low else low + 1
    is_usual = stored in (None, UNIT, BYTE)
    if stored is not None and number_type == recipe.pixel_type:
        if not (is_usual and high > LEAST_COUNT * stored[1]):
            return stored
    elif number_type == "uint8" and (is_file or (stored and recipe.pixel_type != "binary")):
        return BYTE
    # The picture is stored otherwise than the training pictures were, and must speak for itself.
    if low >= -ROUNDING and high <= 1 + ROUNDING:
        return UNIT
    if stored is not None and not is_usual:
        return stored
    if low >= -ROUNDING and high <= 255.5:
        return BYTE
    # A peak in the lower half of 16 bits may be the white of 12.
    is_word = high <= _WORD[1] and (stored is None or high > _WORD[1] / 2)
    if low >= 0 and number_type != "float" and is_word:
        return _WORD
    raise InputError(
        f"An image has pixels from {low:g} to {high:g}, unlike those that the run was trained on. "
        "Name its black and its white, as in --pixel-range 0 4095."
    )


def with_range(recipe: Preprocessing, pixel_range: Sequence[float] | None) -> Preprocessing:
    """A run's recipe for new examples with their own black and white, which may be reversed."""
    if pixel_range is None:
        return recipe
    if recipe.scale_each or (recipe.is_array and not (recipe.levels or recipe.pixel_range)):
        raise InputError("This run has no range of values. Leave out --pixel-range.")
    values = np.ravel(pixel_range)
    if values.shape != (2,) or values.dtype.kind not in "iuf" or not 0 < np.ptp(values) < np.inf:
        raise InputError(f"pixel_range must be a black and a white, but is {pixel_range!r}.")
    black, white = values.tolist()
    return dataclasses.replace(recipe, pixel_range=(black, white), pixel_type=_ANY_TYPE)


def scaled(values: np.ndarray, extents: Sequence[Extent], recipe: Preprocessing) -> np.ndarray:
    """Stored values `[n, *grid, channels]` as float32 in the recipe's range and channels."""
    if recipe.is_cloud and values.shape[-1] == recipe.channels:
        return _centred(values)
    values = np.asarray(values, np.float32)
    if not recipe.is_array:
        ranges = np.array([black_and_white(x, recipe) for x in extents], np.float32)
        black, white = ranges.T.reshape(2, -1, 1, 1, 1)
        return _with_channels(((values - black) / (white - black)).clip(0, 1), recipe.channels)
    if values.shape[-1] != recipe.channels:
        raise InputError(
            f"Expected {recipe.channels} channel(s), but an example has {values.shape[-1]}."
        )
    if recipe.pixel_range is None:
        return values
    low, high = recipe.pixel_range
    shares = (values - low) / (high - low)
    if recipe.levels is None:
        return shares.clip(0, 1)
    lowest, highest, _ = recipe.levels  # They are in other units than the training arrays.
    return lowest + shares * (highest - lowest)


def _centred(clouds: np.ndarray) -> np.ndarray:
    """Clouds with their means at 0. A scan may lie so far off that float32 would lose its shape."""
    clouds = np.where(np.isnan(clouds).any(-1, keepdims=True), np.nan, clouds.astype(float))
    if np.isnan(clouds[..., 0]).all(1).any():
        raise InputError("A cloud has a NaN in every point.")
    clouds[..., :3] -= np.nanmean(clouds[..., :3], 1, keepdims=True)
    return clouds.astype(np.float32)


def check_levels(extents: Sequence[Extent], recipe: Preprocessing) -> None:
    """Refuse new examples, most of which seem to be in other units than the training examples."""
    low, high = np.median([(x.low, x.high) for x in extents], 0)
    peak = max(-low, high)
    if recipe.pixel_type == _ANY_TYPE or recipe.scale_each or recipe.is_cloud:
        return
    if recipe.levels:
        lowest, highest, least_peak = recipe.levels
        width = highest - lowest
        is_apart = low > highest + width or high < lowest - width
        is_other = is_apart or peak > _FAR * max(-lowest, highest) or 0 < _FAR * peak < least_peak
    else:
        lowest, highest = recipe.pixel_range or UNIT
        is_unit = all(x.number_type == "float" and 0 <= x.low <= x.high <= 1 for x in extents)
        is_other = is_unit and peak > 0 and recipe.pixel_type == "float" and highest - lowest > 4
    if is_other:
        raise InputError(
            f"These examples have values from about {low:.4g} to {high:.4g}, but the run was "
            f"trained on {lowest:.7g} to {highest:.7g}. If they are in other units, give that "
            "range in theirs as --pixel-range. To take them as they are, give --pixel-range "
            f"{lowest:.7g} {highest:.7g}."
        )


def scaled_alone(examples: Any, recipe: Preprocessing) -> Any:
    """Scale `[..., *grid, channels]` as `scale_each` says, in NumPy or JAX. NaN has no part."""
    xp = examples.__array_namespace__()
    grid = tuple(range(-1 - len(recipe.size), -1))
    if recipe.is_array:
        examples = examples - xp.nanmean(examples, grid, keepdims=True)
        spread = xp.sqrt(xp.nanmean(examples**2, grid, keepdims=True))
    else:
        examples = examples - examples.min((*grid, -1), keepdims=True)
        spread = examples.max((*grid, -1), keepdims=True)
    return examples / xp.where(spread > 0, spread, 1)


def fitted(values: np.ndarray, recipe: Preprocessing) -> np.ndarray:
    """`[n, *grid, channels]` at the recipe's size, as float32: resized, or cut and padded."""
    if recipe.is_cloud:
        return np.stack([_thinned_and_padded(cloud, *recipe.size) for cloud in values])
    if values.shape[1:-1] == recipe.size:
        return np.asarray(values, np.float32)
    fit = _cut_and_padded if recipe.is_array else _resized
    return np.stack([fit(example, recipe) for example in values])


def _resized(image: np.ndarray, recipe: Preprocessing) -> np.ndarray:
    box = None
    if recipe.pads:  # Equally on both sides. Of an odd difference, half a pixel is cut from each.
        side = max(image.shape[:2])
        lacks = side - np.array(image.shape[:2])
        image = np.pad(image, [*([(x + 1) // 2] * 2 for x in lacks), (0, 0)], "edge")
        top, left = (lacks % 2 / 2).tolist()
        box = (left, top, left + side, top + side)
    resized = np.empty((*recipe.size, image.shape[-1]), np.float32)
    for channel in range(image.shape[-1]):
        plane = Image.fromarray(np.ascontiguousarray(image[..., channel], np.float32))
        plane = plane.resize([*recipe.size[::-1]], Image.Resampling.BILINEAR, box)
        resized[..., channel] = np.asarray(plane)
    return resized


def _cut_and_padded(example: np.ndarray, recipe: Preprocessing) -> np.ndarray:
    """Cut to the middle. A signal is padded at its end, and anything else on both sides."""
    example = without_padding(example)
    excess = np.subtract(example.shape[:-1], recipe.size)
    starts = excess.clip(min=0) // 2
    room = (-excess).clip(min=0)
    before = room // 2 if len(recipe.size) > 1 else 0 * room
    margins = [*zip(before, room - before, strict=True), (0, 0)]
    return np.pad(part_of(example, starts, recipe.size), margins, constant_values=np.nan)


def _thinned_and_padded(cloud: np.ndarray, count: int) -> np.ndarray:
    """Points are kept by their rank of distance from 0, which no order or rotation changes."""
    cloud = cloud[~np.isnan(cloud[:, 0])]
    if len(cloud) > count:
        ranked = np.square(cloud[:, :3]).sum(-1).argsort()
        return cloud[ranked[np.linspace(0, len(cloud) - 1, count, dtype=int)]]
    return np.pad(cloud, [(0, count - len(cloud)), (0, 0)], constant_values=np.nan)


def without_padding(example: np.ndarray) -> np.ndarray:
    """A signal without the NaN that it ends in, as the shorter rows of a table do."""
    if example.ndim > 2 or example.dtype.kind != "f" or not np.isnan(example[-1]).all():
        return example
    return example[: np.flatnonzero(~np.isnan(example).all(-1)).max(initial=0) + 1]


def part_of(x: np.ndarray, corner: Sequence[int], size: Sequence[int]) -> np.ndarray:
    """A window of an array's first axes, as far as the array goes."""
    return x[*(slice(start, start + side) for start, side in zip(corner, size, strict=True))]


def nearest(x: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resize an array's first axes by the nearest entry, so that no values are blended."""
    for axis, side in enumerate(size):
        if x.shape[axis] != side:
            x = x.take((2 * np.arange(side) + 1) * x.shape[axis] // (2 * side), axis)
    return x


def over_white(pixels: np.ndarray) -> np.ndarray:
    """Flatten the last channel, an opacity between 0 and 1, as a viewer would show it."""
    return pixels[..., :-1] * pixels[..., -1:] + (1 - pixels[..., -1:])


def is_grey(pixels: np.ndarray) -> bool:
    """Whether every channel is the same."""
    first = pixels[..., 0]
    return all(np.array_equal(first, pixels[..., k]) for k in range(1, pixels.shape[-1]))


def _with_channels(images: np.ndarray, channels: int) -> np.ndarray:
    """Turn grey into colour or colour into grey, as needed."""
    if images.shape[-1] in (2, 4) and channels in (1, 3):
        images = over_white(images)
    if images.shape[-1] == channels:
        return images
    if (images.shape[-1], channels) == (1, 3):
        return np.repeat(images, 3, axis=-1)
    if (images.shape[-1], channels) == (3, 1):
        return images[..., :1] if is_grey(images) else (images @ _LUMA)[..., None]
    raise InputError(f"Expected images with {channels} channels, but they have {images.shape[-1]}.")
