"""TIFF files, with the values and the axes that they store."""

import io
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from capsjax.data._readers._header import Header, Opening, ReadOptions
from capsjax.data._readers._pictures import check_pixels, read_picture, turned

if TYPE_CHECKING:
    import tifffile

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = range(3)
_ORIENTATION = 274


def read_tiff(path: Path, wanted: ReadOptions) -> Opening:
    """A picture with any number of bands, or a stack `[pages, height, width, bands]`."""
    import tifffile

    with path.open("rb") as file:
        is_tiff = file.read(2) in (b"II", b"MM")
    if not is_tiff:
        yield from read_picture(path, wanted)
        return
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        size = (page.imagelength, page.imagewidth)
        check_pixels(size)
        axes, shape, decode = _series(tiff)
        if axes == "SYX" and wanted.axes in ("nhw", "ndhw"):
            axes = "ZYX"  # tifffile saves 3 or 4 pages as colours.
        bands = [k for k, letter in enumerate(axes) if letter in "CS"]
        channels = math.prod(shape[k] for k in bands)
        pages = math.prod(shape) // (math.prod(size) * channels)

        def stack() -> np.ndarray:
            values = np.moveaxis(decode(), bands, range(-len(bands), 0))
            return values.reshape(pages, *size, channels)

        is_plain = page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB)
        if pages == 1 and (not is_plain or page.bitspersample in (2, 4)):
            yield from read_picture(path, wanted)  # Pillow converts a palette, inks or luma.
        elif pages == 1 and "d" not in (wanted.axes or ""):
            orientation = int(page.tags.valueof(_ORIENTATION, 1))
            header = Header((*size[:: -1 if orientation > 4 else 1], channels), is_picture=True)
            yield header, lambda: turned(_levels(stack()[0], page, wanted), orientation)
        elif wanted.axes or set(axes) <= set("ZCSYX"):
            yield Header((pages, *size, channels), is_picture=True, axes=wanted.axes), stack
        else:
            raise ValueError(
                f"it has {pages} pages; give --axes ndhw for volumes, or --axes nhw for slices"
            )


def _series(tiff: "tifffile.TiffFile") -> tuple[str, tuple[int, ...], Any]:
    """The axes and the shape of a file's values, and a function that decodes them."""
    first = tiff.pages.first
    pages = [x for x in tiff.pages if x.shape == first.shape] if len(tiff.series) > 1 else []
    if len(pages) > len(tiff.series[0].pages):  # They were written one by one.
        shape = (len(pages), *first.shape)
        return f"I{first.axes}", shape, lambda: np.stack([x.asarray() for x in pages])
    return tiff.series[0].axes, tiff.series[0].shape, tiff.series[0].asarray


def _levels(pixels: np.ndarray, page: "tifffile.TiffPage", wanted: ReadOptions) -> np.ndarray:
    """A picture's values, with higher ones brighter."""
    if pixels.dtype == bool:
        return pixels * np.uint8(255)
    if page.photometric != _WHITE_IS_ZERO or wanted.mask:
        return pixels
    white = max(1, pixels.max()) if pixels.dtype.kind == "f" else 2**page.bitspersample - 1
    return white - (pixels.astype(np.int64) if pixels.dtype.kind == "i" else pixels)


def stack_bytes(stack: np.ndarray) -> bytes:
    """A TIFF file of a predicted mask."""
    import tifffile

    content = io.BytesIO()
    tifffile.imwrite(content, stack, photometric="minisblack", compression="zlib")
    return content.getvalue()
