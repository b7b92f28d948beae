"""One mask's values: its grey levels, its palette's indices, or its colours as numbers."""

import functools
import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from capsjax._errors import InputError
from capsjax.data._crops import histogram
from capsjax.data._decoder import FileDecoder
from capsjax.data._listing import Row
from capsjax.data._preprocessing import is_grey

_ROUNDING = 0.01  # Scans' masks are often whole numbers times a factor that is not exact.
_GREY = 0x010101
COLOUR = 1 << 32  # A colour's value is 0xRRGGBB plus this, unless it is a grey.


class Mask(NamedTuple):
    """A mask as its values in order, their pixels' counts, and each pixel's index into them."""

    name: str
    values: np.ndarray
    counts: np.ndarray
    indices: np.ndarray


def as_mask_value(name: str, given: object) -> int | str:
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


def colours(values: ArrayLike) -> np.ndarray:
    """Values as RGB."""
    values = np.asarray(values, np.int64)
    packed = np.where(values >= COLOUR, values, values.clip(0, 255) * _GREY)
    return (packed[..., None] >> [16, 8, 0] & 255).astype(np.uint8)


def names_of(values: Sequence[int]) -> list[str]:
    """Values as the names of classes."""
    if max(values, default=0) < COLOUR:
        return [*map(str, values)]
    return [f"#{bytes(colour).hex()}" for colour in colours(values)]


def read_mask(row: Row, decoder: FileDecoder, is_indexed: bool, parts: Mapping[str, int]) -> Mask:
    """An example's mask. Of several files, the highest value wins. With none, it has no values.

    If the row has labels, each file shows one class, whose value `parts` has.
    """
    assert row.mask is not None
    grid = row.example.grid
    names = [*map(str, row.mask.files)] or [f"mask {row.mask.item}"]
    planes = []
    for name, pixels in zip(
        names, decoder.mask_parts(row.mask, row.example, is_indexed), strict=False
    ):
        if pixels.shape[:-1] != grid:
            raise InputError(
                f"The size of {name} is {pixels.shape[:-1]}, but that of {row.example.name} is "
                f"{grid}. Mend it, or leave such pairs of files out with --unmasked skip."
            )
        planes.append(_values(pixels, name))
    if not planes:
        return Mask("", np.zeros(0, int), np.array([np.prod(grid)]), np.zeros(grid, np.uint8))
    for k, part in enumerate(row.label):
        if part not in parts:
            raise InputError(f"{names[k]} is of the class {part}, which the run does not know.")
        planes[k] = np.where(planes[k] != 0, np.uint8(parts[part]), np.uint8(0))
    return Mask(names[0], *_indexed(functools.reduce(np.maximum, planes)))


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


def _values(pixels: np.ndarray, name: str) -> np.ndarray:
    if pixels.dtype != np.uint8:
        whole = pixels.round() if pixels.dtype.kind == "f" else pixels
        low, high = whole.min(), whole.max()
        is_whole = whole is pixels or np.abs(whole - pixels).max() <= _ROUNDING
        if not (is_whole and low > -(1 << 24) and high < 1 << 24):
            raise InputError(f"{name} must hold whole numbers: class ids, levels or colours.")
        pixels = whole.astype(np.uint8 if low >= 0 and high < 256 else np.int32)
    if pixels.shape[-1] == 4 and pixels.max() > 1:  # What is transparent is background.
        is_cut_out = np.ptp(pixels[..., 3]) > 0 and not pixels[..., :3].any()
        pixels = pixels[..., 3:] if is_cut_out else pixels[..., :3] * (pixels[..., 3:] > 127)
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
