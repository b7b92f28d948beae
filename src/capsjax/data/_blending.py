"""Tells masks that were resized with blending, or saved as JPEG, from clean ones.

A class covers areas, or lines on a plain ground. Blending leaves values that do neither, and that
lie beside each other in ramps.
"""

from collections.abc import Sequence

import numpy as np

from capsjax._errors import InputError
from capsjax.data._mask_values import Mask, colours

_MOST_ID = 63  # Masks with no higher value, except perhaps 255, hold class ids.
_LEAST_STRAYS = 3
_DARK, _BRIGHT = 40, 215
_FAINT = 160  # Lines that blending has left no brighter than this are cut at half their height.


def threshold_for(masks: Sequence[Mask], is_lossy: bool) -> int | None:
    """The brightest level that is black in blurred black and white masks; None for clean masks."""
    values = np.unique(np.concatenate([x.values for x in masks]))
    if not is_lossy and (
        len(values) < 2 + _LEAST_STRAYS or values[values != 255].max() <= _MOST_ID
    ):
        return None
    blended = [x for x in masks if is_lossy or _is_blended(x)]
    if not blended:
        return None
    white = int(colours(values).mean(-1).max())
    odd = [x for x in masks if _has_third_class(x, white)]
    if odd or white <= _MOST_ID or values.max() in range(256, 1 << 24):
        cause = (
            "is a JPEG that is not black and white"
            if is_lossy
            else f"has {len(blended[0].values):,} values, which blend into each other"
        )
        raise InputError(
            f"{(odd if is_lossy and odd else blended)[0].name} {cause}, so its classes cannot be "
            "told. Make the masks again from the originals: as PNG, resized by the nearest pixel."
        )
    return 127 if white > _FAINT else white // 2


def _areas(mask: Mask) -> tuple[np.ndarray, np.ndarray]:
    """Each value's pixels, and its squares of 2x2."""
    x = mask.indices
    count = max(len(mask.values), 1)
    corner = x[:-1, :-1]
    is_flat = (corner == x[1:, :-1]) & (corner == x[:-1, 1:]) & (corner == x[1:, 1:])
    return np.bincount(x.ravel(), minlength=count), np.bincount(corner[is_flat], minlength=count)


def _is_blended(mask: Mask) -> bool:
    pixels, squares = _areas(mask)
    is_stray = (pixels > 0) & (squares < pixels / 4)
    # Among dense thin lines, even the ground covers no area; but it is by far the commonest.
    has_ground = (~is_stray & (pixels > 0)).any() or pixels.max() > 8 * pixels[pixels > 0].mean()
    if is_stray.sum() < _LEAST_STRAYS or not has_ground:
        return False
    x, stray = mask.indices, is_stray[mask.indices]
    across = stray[:, 1:] & stray[:, :-1] & (x[:, 1:] != x[:, :-1])
    down = stray[1:] & stray[:-1] & (x[1:] != x[:-1])
    return bool(across.sum() + down.sum() > stray.sum() / 4)


def _has_third_class(mask: Mask, white: int) -> bool:
    if not len(mask.values):
        return False
    pixels, squares = _areas(mask)
    levels = colours(mask.values).mean(-1) * 255 / max(white, 1)
    is_between = (levels > _DARK) & (levels < _BRIGHT)
    is_coloured = np.ptp(colours(mask.values), axis=-1) > _DARK
    least = max(4, pixels[levels > _DARK].sum() / 20)
    return bool((squares[is_between | is_coloured] > least).any())
