"""What an array's axes are: as the user names them, or plainly those of pictures."""

import math
import re
from typing import Any

import numpy as np

from capsjax._errors import InputError

_GRIDS = ("l", "hw", "dhw")
_MOST_BANDS = 13  # A satellite's. More may as well be a volume's slices.
_SAMPLE = 200


def checked_axes(axes: Any) -> str:
    """The letters in their one form, which starts with n."""
    text = axes.lower() if isinstance(axes, str) else "?"
    text = text if "n" in text else f"n{text}"
    grid = sorted(text.replace("n", "", 1).replace("c", "", 1))
    if not text.startswith("n") or grid not in map(sorted, _GRIDS):
        raise InputError(
            "axes must be n for the examples, and then in the array's order: c for any channels, "
            f"and l for a length, or h and w, or d, h and w. For example ncl or ndhw, not {axes!r}."
        )
    return text


def rank_of(axes: str) -> int:
    """The number of the grid's axes."""
    return len(re.sub("[nc]", "", axes))


def usual_axes(rank: int) -> str:
    """Those that a network takes."""
    return f"n{_GRIDS[rank - 1]}c"


def channels_last(example: Any, axes: str, name: str) -> np.ndarray:
    """One example as `[*grid, channels]`. It may lack the channels' axis, as a mask does."""
    example = np.asarray(example)
    letters = axes[1:]
    if example.dtype.kind not in "buif":
        raise InputError(f"{name} must hold numbers, but holds {example.dtype}.")
    if example.ndim == rank_of(axes):
        example = example[..., None]
        letters = letters.replace("c", "") + "c"
    if example.ndim != len(letters) or not example.size:
        raise InputError(f"{name} has the shape {example.shape}, which does not fit --axes {axes}.")
    return example.transpose([letters.index(x) for x in usual_axes(rank_of(axes))[1:]])


def layout_of(shape: tuple[int, ...], axes: str, channels: int) -> str:
    """The axes of new input, which may be a single example or lack its one channel."""
    for full in (axes, usual_axes(rank_of(axes))):
        bare = full.replace("c", "")
        for letters in (full, full[1:], bare, bare[1:]):
            sizes = dict(zip(letters, shape, strict=False))
            if len(letters) == len(shape) and sizes.get("c", 1) == channels:
                return letters
    raise InputError(
        f"The run takes arrays with the axes {axes} and {channels} channel(s), but this one has "
        f"the shape {shape}."
    )


def are_flat_pictures(rows: np.ndarray) -> bool:
    """Whether rows are square pictures and not signals or ids, whose lengths may be squares too."""
    side = math.isqrt(rows.shape[1])
    sample = np.asarray(rows[:_SAMPLE], np.float32)
    if side < 2 or side**2 != rows.shape[1]:
        return False
    lags = (1, side // 2, side)
    beside, aside, below = (np.abs(sample[:, lag:] - sample[:, :-lag]).mean() for lag in lags)
    if below < 0.8 * aside:  # A line is like the next.
        return True
    are_bytes = sample.min() >= 0 and sample.max() <= 255
    is_smooth = beside < 0.4 * below
    return side >= 12 and not is_smooth and (are_bytes or side.bit_count() > 1)


def _are_sides(height: int, width: int, sample: np.ndarray) -> bool:
    short, long = sorted((height, width))
    most = 16 if sample.dtype == np.uint8 else 4 if sample.min() >= 0 else 2
    return long <= (most if short >= 8 else 2) * short


def require_pictures(images: np.ndarray, name: str) -> list[str]:
    """Refuse an array that is not plainly a stack of pictures. Return a note if it is reshaped."""
    if images.dtype.kind not in "buif" or not images.size:
        return []  # It is refused for that.
    shape = images.shape[1:]
    sample = np.asarray(images[:1])
    hint = "--axes names the axes of anything else."
    if len(shape) == 1 and are_flat_pictures(images):
        side = math.isqrt(shape[0])
        return [f"Each row of {shape[0]:,} numbers is read as a {side}x{side} picture. {hint}"]
    if len(shape) == 2 and _are_sides(*shape, sample):
        return []
    if len(shape) == 3:
        is_first = shape[0] < min(shape[1:])
        channels, height, width = shape if is_first else (shape[2], *shape[:2])
        if _are_sides(height, width, sample) and channels <= 4:
            return []
        if _are_sides(height, width, sample) and channels <= min(
            _MOST_BANDS, height / 2, width / 2
        ):
            return [f"The images are read as having {channels} channels. {hint}"]
    guesses = {1: "nl", 2: "ncl, nlc or nhw", 3: "nhwc, nchw or ndhw", 4: "ndhwc or ncdhw"}
    raise InputError(
        f"{name} have the shape {images.shape}, which is not plainly a stack of pictures. Name "
        f"the axes, as in --axes {guesses.get(len(shape), 'ncl')}: n examples, c channels, l "
        "length, and d, h, w."
    )
