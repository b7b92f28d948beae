"""What an array's axes are: as the user names them, by a convention, or as a run's were."""

import math
import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from capsjax._errors import InputError
from capsjax.data._preprocessing import Preprocessing

_GRIDS = ("l", "hw", "dhw")
# What an example with so many axes may be.
_READINGS = {
    1: "--axes nl for signals, or --axes nhw for square pictures that are flattened",
    2: "--axes nhw for pictures, or --axes ncl or --axes nlc for signals with channels, or "
    "--axes npc for point clouds",
    3: "--axes nchw or --axes nhwc for pictures or bands, or --axes ndhw for volumes",
}


def checked_axes(axes: object) -> str:
    """The letters in their one form, which has an n."""
    text = axes.lower() if isinstance(axes, str) else "?"
    text = text if "n" in text else f"n{text}"
    if sorted(text.replace("n", "", 1).replace("c", "", 1)) not in map(sorted, (*_GRIDS, "p")):
        raise InputError(
            "axes must be, in the array's order: n for the examples, c for any channels, and l "
            "for a length, or p for points, or h and w, or d, h and w. For example ncl or ndhw, "
            f"not {axes!r}."
        )
    return text


def rank_of(axes: str) -> int:
    """The number of the grid's axes."""
    return len(re.sub("[nc]", "", axes))


def usual_axes(rank: int) -> str:
    """The axes that a network takes: the examples, the grid and the channels."""
    return f"n{_GRIDS[rank - 1]}c"


def conventional_axes(shape: tuple[int, ...], name: str) -> str:
    """The axes of examples whose shape has one meaning. For any other, ask."""
    if len(shape) == 2 and shape[0] == shape[1]:
        return "nhw"
    if len(shape) == 3 and shape[-1] in (1, 3):
        return "nhwc"
    readings = _READINGS.get(len(shape), "--axes ndhwc or --axes ncdhw for volumes")
    raise InputError(
        f"{name}: an example of the shape {shape} can be read in several ways. Give {readings}."
    )


def axes_for_run(shape: tuple[int, ...], recipe: Preprocessing, examples: str) -> str:
    """The axes of a run's new input, which may lack its one channel.

    `examples` says how many the array holds: `"one"`, `"several"` or `"either"`.
    """
    layouts = [usual_axes(len(recipe.size))]
    if recipe.axes and "c" in recipe.axes:
        layouts.insert(0, recipe.axes)
    elif recipe.axes:
        layouts.insert(0, f"{recipe.axes}c")
    channels = {recipe.channels}
    if not recipe.is_array:
        layouts.append("nchw")
        channels |= {1, 3, 4} if channels <= {1, 3} else set()
        is_flat = len(shape) == 2 and shape[1] == math.prod(recipe.size)
        if examples != "one" and (is_flat or (len(shape) == 2 and examples == "several")):
            return "nhw"
    for layout in layouts:
        for dropped in ("", "n", "c", "nc"):
            letters = "".join(x for x in layout if x not in dropped)
            has_channels = dict(zip(letters, shape, strict=False)).get("c", 1) in channels
            has_examples = examples != ("one" if "n" in letters else "several")
            if len(letters) == len(shape) and has_channels and has_examples:
                return letters
    raise InputError(
        f"The run takes arrays with the axes {layouts[0]} and {recipe.channels} channel(s), but "
        f"this one has the shape {shape}."
    )


def arranged(array: ArrayLike, axes: str, name: str) -> np.ndarray:
    """A view `[n, *grid, channels]`; without n in `axes`, `[*grid, channels]`."""
    array = np.asanyarray(array)
    shape = array.shape
    axes = axes.replace("p", "l")  # Points lie along one axis, as steps do.
    if array.dtype.kind not in "buif":
        raise InputError(f"{name} must hold numbers, but holds {array.dtype}.")
    side = math.isqrt(shape[-1]) if shape else 0
    if axes.endswith("hw") and "c" not in axes and shape[len(axes) - 2 :] == (side**2,):
        array = array.reshape(*shape[:-1], side, side)
    if array.ndim == len(axes.replace("c", "")):
        array = array[..., None]
        axes = axes.replace("c", "") + "c"
    elif "c" not in axes and array.ndim == len(axes) + 1 and shape[-1] in _colours(axes):
        axes += "c"
    if array.ndim != len(axes) or "c" not in axes or not array.size:
        raise InputError(f"{name} has the shape {shape}, which does not fit --axes {axes}.")
    return array.transpose([axes.index(x) for x in usual_axes(rank_of(axes)) if x in axes])


def _colours(axes: str) -> Iterable[int]:
    """The channels that may follow axes that name none, as those of a mask in colour do."""
    return (1, 3) if rank_of(axes) == 2 else (1,)
