"""How any image becomes a network's input."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from capsjax._errors import InputError

MAX_SIDE, MAX_LENGTH = 512, 1 << 22
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """The steps from an image to a network's input, in order.

    Attributes:
        size: The height and width that every image is stretched to.
        channels: 1 for grey, 3 for colour, or as many as the training arrays have.
        crop: The side of the square that the network sees: a random one in training and the
            central one otherwise. None for the whole image.
        standardize: Whether each image is then scaled to mean 0 and variance 1.
        pixel_range: The stored values that become 0 and 1; others are clipped. None for an old
            run that stored none, which keeps the scaling that it was trained with.
        pixel_type: The kind of number that the range is for: `"uint8"`, `"integer"` (any wider
            one), `"float"`, or `"binary"` for whole numbers that are all 0 or 1.
        tiles: Whether images keep their own resolution. `size` is then that of a crop in training,
            and of the overlapping tiles that cover an image otherwise.
        pads: Whether an image is padded to a square with its edge's pixels before it is resized.
        scale_each: Whether each example is scaled by its own statistics: a picture from its lowest
            value to its highest, and each channel of an array to mean 0 and variance 1.
        is_array: Whether the examples are signals, volumes or bands and not pictures. They have 1
            to 3 axes, keep their values, and are cut to `size` or padded to it with NaN.
        axes: Those of the training arrays, if they were named.
        sample_rate: For recordings, the samples per second that they are brought to.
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
    axes: str | None = None
    sample_rate: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", tuple(self.size))
        object.__setattr__(self, "pixel_range", self.pixel_range and tuple(self.pixel_range))
        if self.is_array:
            most = MAX_LENGTH if len(self.size) == 1 else MAX_SIDE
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


def array_values(example: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """An array as float32, within the pixel range if the run has one."""
    if example.shape[-1] != preprocessing.channels:
        raise InputError(
            f"Expected {preprocessing.channels} channel(s), but an example has {example.shape[-1]}."
        )
    example = np.asarray(example, np.float32)
    if preprocessing.pixel_range is None:
        return example
    black, white = preprocessing.pixel_range
    return ((example - black) / (white - black)).clip(0, 1)


def scaled_alone(examples: Any, preprocessing: Preprocessing) -> Any:
    """Scale `[..., *grid, channels]` as `scale_each` says, in NumPy or JAX. NaN has no part."""
    xp = examples.__array_namespace__()
    grid = tuple(range(-1 - len(preprocessing.size), -1))
    if preprocessing.is_array:
        examples = examples - xp.nanmean(examples, grid, keepdims=True)
        spread = xp.sqrt(xp.nanmean(examples**2, grid, keepdims=True))
    else:
        examples = examples - examples.min((*grid, -1), keepdims=True)
        spread = examples.max((*grid, -1), keepdims=True)
    return examples / xp.where(spread > 0, spread, 1)


def conform(images: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Bring float32 `[n, height, width, channels]` to the stated channels and size."""
    return resize(
        with_channels(images, preprocessing.channels), preprocessing.size, preprocessing.pads
    )


def resize(images: np.ndarray, size: Sequence[int], pads: bool = False) -> np.ndarray:
    """Stretch `[n, height, width, channels]` to a size, as float32; with `pads`, as squares."""
    if images.shape[1:3] == tuple(size):
        return np.asarray(images, np.float32)
    height, width = size
    box = None
    if pads:  # Equally on both sides. Of an odd difference, half a pixel is then cut from each.
        side = max(images.shape[1:3])
        lacks = max(images.shape[1:3]) - np.array(images.shape[1:3])
        images = np.pad(images, [(0, 0), *([(x + 1) // 2] * 2 for x in lacks), (0, 0)], "edge")
        top, left = (lacks % 2 / 2).tolist()
        box = (left, top, left + side, top + side)
    resized = np.empty((len(images), height, width, images.shape[-1]), np.float32)
    for n, channel in np.ndindex(len(images), images.shape[-1]):
        plane = Image.fromarray(np.ascontiguousarray(images[n, ..., channel], np.float32))
        plane = plane.resize((width, height), Image.Resampling.BILINEAR, box)
        resized[n, ..., channel] = np.asarray(plane)
    return resized


def over_white(rgba: np.ndarray) -> np.ndarray:
    """Flatten the last channel, an opacity between 0 and 1, as a viewer would show it."""
    return rgba[..., :-1] * rgba[..., -1:] + (1 - rgba[..., -1:])


def is_grey(images: np.ndarray) -> bool:
    """Whether every channel is the same."""
    return bool((images[..., 1:] == images[..., :1]).all())


def with_channels(images: np.ndarray, channels: int) -> np.ndarray:
    """Turn grey into colour or colour into grey, as needed."""
    if images.shape[-1] == 4 and channels in (1, 3):
        images = over_white(images)
    if images.shape[-1] == channels:
        return images
    if (images.shape[-1], channels) == (1, 3):
        return np.repeat(images, 3, axis=-1)
    if (images.shape[-1], channels) == (3, 1):
        return images[..., :1] if is_grey(images) else (images @ _LUMA)[..., None]
    raise InputError(f"Expected images with {channels} channels, but they have {images.shape[-1]}.")
