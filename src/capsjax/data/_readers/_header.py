"""The options and the result of a file reader."""

import math
from collections.abc import Callable, Generator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import psutil

from capsjax._errors import InputError

_MAX_VALUES = 250_000_000


class ReadOptions(NamedTuple):
    """How to read a file."""

    axes: str | None = None  # For a format that does not name its own.
    least_side: int | None = None  # A picture may be decoded at a size that leaves this.
    sample_rate: int | None = None
    # A mask keeps its levels and its opacity. With "indices", its palette is not applied.
    mask: Literal["colours", "indices"] | None = None
    variable: str | None = None  # The one that holds the mask, in a file of several arrays.


class Header(NamedTuple):
    """A file's shape and metadata, which are known before it is decoded."""

    shape: tuple[int, ...]  # `[*grid, channels]`
    number_type: str | None = None  # As in `Extent`, if the decoded values will not show it.
    is_picture: bool = False
    axes: str | None = None  # Those that it was read with, if its format needs them.
    is_lossy: bool = False
    palette: tuple[int, ...] | None = None
    sample_rate: int | None = None
    affine: np.ndarray | None = None  # From the indices of the decoded values to millimetres.
    is_placed: bool = False  # Whether the file states that affine, and it is not a default.
    orientation: str | None = None  # The order that the file stores its voxels in, such as "LAS".
    modality: str | None = None
    patient: str | None = None
    left_out: tuple[str, ...] = ()  # The columns or variables that are not read.

    @property
    def spacing(self) -> np.ndarray | None:
        """The sides of a voxel."""
        return None if self.affine is None else np.linalg.norm(self.affine[:3, :3], axis=0)


# A reader yields the header and a function that decodes the values, while the file is open.
Opened = tuple[Header, Callable[[], np.ndarray]]
Opening = Generator[Opened, None, None]


def check_room(size: int, name: object) -> None:
    """Refuse to read so many bytes at once if they would not fit in memory."""
    free = psutil.virtual_memory().available
    if size > free:
        raise InputError(
            f"{name} unpacks to {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB of memory are free. "
            "Save its arrays as .npy files in a folder, which are read on demand."
        )


def check_size(shape: Sequence[int], name: object) -> None:
    """Refuse an example that is too large, before its memory is taken."""
    if math.prod(shape) > _MAX_VALUES:
        raise InputError(
            f"{name} comes to {'x'.join(map(str, shape))} values, and the limit for an example is "
            f"{_MAX_VALUES // 10**6} million. Cut it first."
        )
