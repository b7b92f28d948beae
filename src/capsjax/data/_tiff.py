"""TIFF files, with the values that they store."""

import io
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from capsjax._errors import InputError

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE = range(4)
_ORIENTATION = 274


class Tiff(NamedTuple):
    """A TIFF's one picture. `pixels` is `[height, width, samples]`, if it was asked for."""

    size: tuple[int, int]
    orientation: int
    is_plain: bool  # Whether its samples are grey levels, RGB or bands, and need no conversion.
    palette: list[int] | None
    white: float | None  # The highest level, if that stands for black.
    pixels: np.ndarray | None


def is_tiff(start: bytes) -> bool:
    """Whether a file that starts so is one."""
    return start.startswith(_SIGNATURES)


def read_tiff(
    source: bytes | Path, path: Path, most_pixels: int, *, header_only: bool = False
) -> Tiff:
    """Read a file of one picture. Any failure names it."""
    import tifffile

    try:
        with tifffile.TiffFile(io.BytesIO(source) if isinstance(source, bytes) else source) as file:
            page = file.pages.first
            pages = max(sum(x.shape == page.shape for x in file.pages), page.imagedepth)
            if pages > 1:
                raise ValueError(
                    f"it has {pages} pages; give --axes ndhw for volumes, or nhw for slices"
                )
            if page.imagelength * page.imagewidth > most_pixels:
                raise ValueError(
                    f"it has more than {most_pixels // 10**6} million pixels; shrink it first"
                )
            pixels = None if header_only else page.asarray()
            if pixels is not None and page.axes.startswith("S"):
                pixels = np.moveaxis(pixels, 0, -1)
            palette = page.colormap if page.photometric == _PALETTE else None
            is_inverted = page.photometric == _WHITE_IS_ZERO and page.bitspersample > 1
            return Tiff(
                (page.imagelength, page.imagewidth),
                int(page.tags.valueof(_ORIENTATION, 1)),
                page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB)
                and page.bitspersample not in (2, 4),
                None if palette is None else (palette.T >> 8).ravel().tolist(),
                2.0**page.bitspersample - 1 if is_inverted else None,
                None if pixels is None else np.atleast_3d(pixels),
            )
    except Exception as error:  # The decoders raise many kinds.
        raise InputError(f"Cannot read the image {path}: {error}.") from None


def read_stack(path: Path) -> np.ndarray:
    """A file's pages, `[pages, height, width, samples]`."""
    import tifffile

    try:
        with tifffile.TiffFile(path) as file:
            first, series = file.pages.first, file.series[0]
            if len(file.series) > 1:  # The pages were written one by one.
                stack = np.stack([x.asarray() for x in file.pages if x.shape == first.shape])
                axes = f"Z{first.axes}"
            else:
                stack = series.asarray()
                axes = series.axes
    except Exception as error:
        raise InputError(f"Cannot read the image {path}: {error}.") from None
    channels = [k for k, letter in enumerate(axes) if letter in "CS"]
    if (
        len(channels) == len(axes) - 2 and axes[0] in "CS"
    ):  # tifffile saves 3 or 4 pages as colours.
        channels = channels[1:]
    stack = np.moveaxis(stack, channels, range(-len(channels), 0))
    return stack.reshape(
        -1,
        first.imagelength,
        first.imagewidth,
        math.prod(stack.shape[stack.ndim - len(channels) :]),
    )


def stack_bytes(stack: np.ndarray) -> bytes:
    """A TIFF file of a predicted mask, with a mark of who wrote it."""
    import tifffile

    content = io.BytesIO()
    tifffile.imwrite(
        content, stack, photometric="minisblack", compression="zlib", software="capsjax predict"
    )
    return content.getvalue()
