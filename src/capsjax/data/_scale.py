"""The pixel values that stand for black and white."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from capsjax._errors import InputError
from capsjax.data._preprocessing import Preprocessing

_UNIT, _BYTE, _WORD = (0.0, 1.0), (0.0, 255.0), (0.0, 65535.0)
_ROUNDING = 0.001
AIR = (
    -500
)  # Values below this are taken for CT's Hounsfield units, which mean the same in every scan.
# Values that peak above this are taken for a camera's counts, whose white is a power of 2 less 1.
_LEAST_COUNT = 32


class Extent(NamedTuple):
    """The kind of number that some pixels are stored as, and their lowest and highest values."""

    kind: str  # "uint8", "integer" or "float"
    low: float
    high: float


def kind_of(dtype: np.dtype) -> str:
    """The `Extent.kind` of an array."""
    return "float" if dtype.kind == "f" else "uint8" if dtype in (np.uint8, bool) else "integer"


def choose_range(extents: Mapping[str, Extent], are_files: bool) -> tuple[str, tuple[float, float]]:
    """The kind of pixel that decides a training set's range, and that range.

    8-bit images have a scale of their own, so any others among them decide.
    """
    kind, low, high = extents[min(extents, key=["integer", "float", "uint8"].index)]
    if low < -_ROUNDING:
        is_unit = max(-low, high) <= 1 + _ROUNDING and high > 0.5
        return kind, (-1.0, 1.0) if is_unit else (low, max(high, low + _ROUNDING))
    if high <= 1 + _ROUNDING and not (are_files and kind == "uint8"):
        return kind if kind == "float" else "binary", _UNIT
    if kind == "float" and high <= _LEAST_COUNT:
        return kind, (0.0, high)
    return kind, (0.0, max(255.0, 2.0 ** round(high).bit_length() - 1))


def range_of(extent: Extent, preprocessing: Preprocessing, is_file: bool) -> tuple[float, float]:
    """One image's black and white. It never depends on the other images."""
    kind, low, high = extent
    stored = preprocessing.pixel_range
    if preprocessing.scale_each:
        return low, high if high > low else low + 1
    is_usual = stored in (None, _UNIT, _BYTE)
    if stored is not None and kind == preprocessing.pixel_type:
        if not (is_usual and high > _LEAST_COUNT * stored[1]):
            return stored
    elif kind == "uint8" and (is_file or (stored and preprocessing.pixel_type != "binary")):
        return _BYTE
    elif kind == "integer" and is_file and stored is None:
        return _WORD
    # The image is stored otherwise than the training images were, and must speak for itself.
    if low >= -_ROUNDING and high <= 1 + _ROUNDING:
        return _UNIT
    if stored is not None and not is_usual:
        return stored
    if low < -_ROUNDING or high > (255.5 if kind == "float" else _WORD[1]):
        raise InputError(
            f"An image has pixels from {low:g} to {high:g}, unlike those that the run was trained "
            "on. Scale them to 0-1 or 0-255."
        )
    return _BYTE if high <= 255.5 else _WORD
