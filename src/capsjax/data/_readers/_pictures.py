"""Pictures that Pillow reads, as a viewer shows them."""

import functools
import io
import re
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from capsjax._files import read_bytes
from capsjax.data._preprocessing import over_white
from capsjax.data._readers._header import Header, Opening, ReadOptions

_MAX_PIXELS = 64_000_000
_TOO_LARGE = f"it has more than {_MAX_PIXELS // 10**6} million pixels; shrink it first"
# Pillow reads more, but some of its other readers start programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_PNG_TAGS = re.compile(b"eXIf|Raw profile type exif|XML:com.adobe.xmp")
# The bytes of a PNG's header that say 16 bits of colour, or of grey or colour with an opacity.
_DEEP_PNG = re.compile(b".PNG.{20}\x10[\x02\x04\x06]", re.DOTALL)


def read_picture(path: Path, wanted: ReadOptions) -> Opening:
    """The first frame, upright. Transparency is laid over white."""
    return _read(read_bytes(path), wanted)


def _read(content: bytes, wanted: ReadOptions) -> Opening:
    with _open(content) as image:
        check_pixels(image.size)
        orientation = _orientation(image, content)
        is_grey = image.mode in ("1", "L", "F") or image.mode.startswith("I")
        header = Header(
            (*image.size[:: 1 if orientation > 4 else -1], 1 if is_grey else 3),
            {"F": "float", "I": "integer"}.get(image.mode[0], "uint8"),
            is_picture=True,
            is_lossy=image.format in ("JPEG", "MPO"),
            palette=tuple(image.getpalette() or ()) if wanted.mask and image.mode == "P" else None,
        )
        if wanted.least_side:
            image.draft(None, (wanted.least_side, wanted.least_side))
        pixels = functools.partial(_mask, wanted=wanted) if wanted.mask else as_shown
        yield header, lambda: turned(np.atleast_3d(pixels(image)), orientation)


def read_png(path: Path, wanted: ReadOptions) -> Opening:
    """`read_picture`, but with all 16 bits of a colour, of which Pillow keeps 8."""
    content = read_bytes(path)

    def decode_deep() -> np.ndarray:
        import imagecodecs

        pixels = imagecodecs.png_decode(content).astype(np.float32)
        if pixels.shape[-1] != 3:
            pixels = 65535 * over_white(pixels / 65535)
        return turned(pixels, _orientation(_open(content), content))

    for header, decode in _read(content, wanted):
        if _DEEP_PNG.match(content) and not wanted.mask:
            yield header._replace(number_type="integer"), decode_deep
        else:
            yield header, decode


def check_pixels(size: tuple[int, ...]) -> None:
    """Refuse a picture that is too large."""
    if size[0] * size[1] > _MAX_PIXELS:
        raise ValueError(_TOO_LARGE)


def turned(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Turn pixels as an EXIF orientation says.

    `ImageOps.exif_transpose` also writes the tags back, and fails on any that has an odd type.
    """
    is_swapped, flips = divmod(orientation - 1 if orientation in range(1, 9) else 0, 4)
    pixels = pixels.swapaxes(0, 1) if is_swapped else pixels
    return pixels[:: -1 if flips > 1 else 1, :: -1 if flips in (1, 2) else 1]


def _open(content: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(content), formats=_readable_formats())
    except Image.DecompressionBombError:
        raise ValueError(_TOO_LARGE) from None
    except Image.UnidentifiedImageError:
        formats = ", ".join(_FORMATS)
        raise ValueError(f"it is corrupt, or in none of the formats {formats}") from None


@functools.cache
def _readable_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _orientation(image: Image.Image, content: bytes) -> int:
    # Pillow turns a TIFF itself, and decodes a whole PNG to look for tags behind its pixels.
    if image.format == "TIFF" or (image.format == "PNG" and not _PNG_TAGS.search(content)):
        return 1
    value = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(value) if value in range(1, 9) else 1


def as_shown(image: Image.Image) -> np.ndarray:
    """An image's grey levels or its colours, whatever its mode."""
    if image.mode[0] in "FI":
        return np.asarray(image, np.float32)
    if not image.has_transparency_data:
        is_plain = image.mode in ("L", "RGB")
        return np.asarray(image if is_plain else image.convert("L" if image.mode == "1" else "RGB"))
    rgba = np.asarray(image.convert("RGBA"))
    if rgba[..., 3].min() == 255:
        return rgba[..., :3]
    pixels = over_white(rgba / np.float32(255))
    if pixels.min() > 0.999 and np.ptp(rgba[..., 3]) > 0:
        raise ValueError("it is white on a transparent ground, which counts as white; add a ground")
    return 255 * pixels


def _mask(image: Image.Image, wanted: ReadOptions) -> np.ndarray:
    if wanted.mask == "indices" or image.mode == "L" or image.mode[0] in "FI":
        return np.asarray(image)
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode == "1" else "RGB"
    return np.asarray(image.convert(mode))
