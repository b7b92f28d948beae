"""One mask's values: its grey levels, its palette's indices, or its colours as numbers."""

import functools
import re
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from capsjax._errors import InputError
from capsjax.data._found import Examples
from capsjax.data._grids import Grids
from capsjax.data._images import (
    MAX_PIXELS,
    MaskFiles,
    opened,
    read_bytes,
    start_of,
    turned,
    upright,
)
from capsjax.data._pixels import as_image_stack, size_of
from capsjax.data._preprocessing import is_grey
from capsjax.data._tiff import is_tiff, read_tiff
from capsjax.data._wholes import histogram

_GREY = 0x010101
COLOUR = 1 << 32  # A colour's value is 0xRRGGBB plus this, unless it is a grey.


class Mask(NamedTuple):
    """A mask as its values in order, their pixels' counts, and each pixel's index into them."""

    name: str
    values: np.ndarray
    counts: np.ndarray
    indices: np.ndarray


def as_mask_value(name: str, given: Any) -> int | str:
    """An option that names a value, in its one form: a number, `#rrggbb` or `none`."""
    text = str(int(given)) if isinstance(given, Integral) and not isinstance(given, bool) else given
    if not isinstance(text, str) or not re.fullmatch(
        r"-?[0-9]{1,8}|#[0-9a-f]{6}|none", text.lower()
    ):
        raise InputError(
            f"{name} must be one of the masks' values, a colour such as #ffffff, or none, but is "
            f"{given!r}."
        )
    return text.lower() if text[0] in "#nN" else int(text)


def value_of(option: int | str) -> int | None:
    """The value that such an option names."""
    if isinstance(option, int) or option == "none":
        return None if isinstance(option, str) else option
    packed = int(option[1:], 16)
    return packed % 256 if packed == packed % 256 * _GREY else packed + COLOUR


def colours(values: Any) -> np.ndarray:
    """Values as RGB."""
    values = np.asarray(values, np.int64)
    packed = np.where(values >= COLOUR, values, values.clip(0, 255) * _GREY)
    return (packed[..., None] >> [16, 8, 0] & 255).astype(np.uint8)


def names_of(values: Sequence[int]) -> list[str]:
    """Values as the names of classes."""
    if max(values, default=0) < COLOUR:
        return [*map(str, values)]
    return [f"#{bytes(colour).hex()}" for colour in colours(values)]


def formats_of(files: Sequence[Path], by_pillow: bool) -> tuple[tuple[int, ...] | None, bool]:
    """The palette, if all the files share one; and whether any is a JPEG."""
    palettes = set[tuple[int, ...]]()
    is_lossy = False
    for path in files:
        if is_tiff(start_of(path)) and not by_pillow:
            palettes.add(tuple(read_tiff(path, path, MAX_PIXELS, header_only=True).palette or ()))
            continue
        with opened(path, path) as image:
            palettes.add(tuple(image.getpalette() or ()) if image.mode == "P" else ())
            is_lossy |= image.format in ("JPEG", "MPO")
    longest = max(palettes, key=len, default=())
    is_shared = longest and all(x and x == longest[: len(x)] for x in palettes)
    return longest if is_shared else None, is_lossy


def read_mask(examples: Examples, index: int, is_indexed: bool) -> Mask:
    """An example's mask. Of several, the highest value wins. With none, it has no values."""
    size = size_of(examples.images, index)
    masks = examples.masks
    if isinstance(masks, MaskFiles):
        image_name = examples.images.paths[index]
        read: Any = functools.partial(_stored, is_indexed=is_indexed, by_pillow=masks.by_pillow)
        read = examples.images.read if isinstance(examples.images, Grids) else read
        named = {str(path): read(path) for path in masks.groups[index]}
    else:
        image_name, name = f"image {index}", f"mask {index}"
        stored = np.asarray(masks[index])
        named = {
            name: stored if isinstance(masks, Grids) else as_image_stack(stored[None], name)[0]
        }
    if not named:
        return Mask("", np.zeros(0, int), np.array([np.prod(size)]), np.zeros(size, np.uint8))
    for name, pixels in named.items():
        if pixels.shape[:-1] != size:
            raise InputError(
                f"The size of {name} is {pixels.shape[:-1]}, but that of {image_name} is {size}. "
                "Mend it, or leave such pairs of files out with --unmasked skip."
            )
    first, *others = (_values(pixels, name) for name, pixels in named.items())
    for other in others:
        first = np.maximum(first, other)
    return Mask(next(iter(named)), *_indexed(first))


def _indexed(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if values.dtype == np.uint8:
        counts = histogram(values, 256)
        table = (np.cumsum(counts > 0) - 1).astype(np.uint8)
        return np.flatnonzero(counts), counts[counts > 0], table[values]
    levels, counts = np.unique(values, return_counts=True)
    return (
        levels.astype(np.int64),
        counts,
        np.searchsorted(levels, values).astype(np.min_scalar_type(len(levels))),
    )


def _stored(path: Path, is_indexed: bool, by_pillow: bool) -> np.ndarray:
    content = read_bytes(path)
    if is_tiff(content) and not by_pillow:
        tiff = read_tiff(content, path, MAX_PIXELS)
        assert tiff.pixels is not None
        pixels = turned(tiff.pixels, tiff.orientation)
        if tiff.palette and not is_indexed:
            pixels = np.array(tiff.palette, np.uint8).reshape(-1, 3)[pixels[..., 0]]
    else:
        with opened(content, path) as image:
            is_plain = is_indexed or image.mode in ("L", "F") or image.mode.startswith("I")
            mode = "RGBA" if image.has_transparency_data else "L" if image.mode == "1" else "RGB"
            pixels = upright(
                image, np.atleast_3d(np.asarray(image if is_plain else image.convert(mode)))
            )
    if pixels.dtype == bool:  # White, as in a 1-bit PNG.
        return pixels.astype(np.uint8) * np.uint8(255)
    if pixels.shape[-1] == 4 and pixels.max() > 1:  # What is transparent is background.
        is_cut_out = np.ptp(pixels[..., 3]) > 0 and not pixels[..., :3].any()
        return pixels[..., 3:] if is_cut_out else pixels[..., :3] * (pixels[..., 3:] > 127)
    return pixels


def _values(pixels: np.ndarray, name: str) -> np.ndarray:
    if pixels.dtype != np.uint8:
        low = pixels.min()
        high = pixels.max()
        if not (
            low > -(1 << 24)
            and high < 1 << 24
            and (pixels.dtype.kind != "f" or (pixels % 1 == 0).all())
        ):
            raise InputError(f"{name} must hold whole numbers: class ids, levels or colours.")
        pixels = pixels.astype(np.uint8 if low >= 0 and high < 256 else np.int32)
    if pixels.shape[-1] > 1 and pixels.max() == 1 and (pixels.sum(-1) == 1).all():
        return pixels.argmax(-1)  # One channel for each class.
    if is_grey(pixels):
        return pixels[..., 0]
    if pixels.shape[-1] != 3 or pixels.dtype != np.uint8:
        raise InputError(
            f"{name} has {pixels.shape[-1]} channels that are neither RGB nor one-hot."
        )
    red, green, blue = np.moveaxis(pixels, -1, 0)
    packed = red.astype(np.int64) << 16 | green.astype(np.int32) << 8 | blue
    return np.where((red == green) & (green == blue), red, packed + COLOUR)
