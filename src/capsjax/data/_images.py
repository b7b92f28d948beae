"""Finding and decoding image files."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from capsjax.data._preprocessing import over_white

MAX_PIXELS = 64_000_000

# Pillow reads more, but some of its other readers start programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_ENDINGS = re.compile(r"\.(png|jpe?g|jpe|jfif|bmp|gif|tiff?|webp|avif|p[pgb]m)$", re.IGNORECASE)
# Listed as images so that they are named in an error, not silently left out.
_UNREADABLE_ENDINGS = re.compile(r"\.(hei[cf]|dcm|svg|psd|jp2|jxl|cr2|nef|dng)$", re.IGNORECASE)
_CLUTTER = frozenset(["__macosx", "@eadir", "thumbs", "thumbnails", "$recycle.bin", "__pycache__"])


def normal_text(text: str) -> str:
    """One spelling for accents, which macOS and other systems store differently."""
    return unicodedata.normalize("NFC", text)


def is_image_name(name: str) -> bool:
    """Whether a file name ends like an image's."""
    return bool(_ENDINGS.search(name) or _UNREADABLE_ENDINGS.search(name))


def visible_entries(folder: Path) -> list[Path]:
    """A folder's entries in name order, without hidden ones and folders of thumbnails."""
    entries = (
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith(".") and entry.name.lower() not in _CLUTTER
    )
    return sorted(entries, key=lambda entry: normal_text(entry.name))


def find_images(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every image at any depth, following links but not round in a circle."""
    ancestors |= {folder.resolve()}
    for entry in visible_entries(folder):
        if not entry.is_dir():
            if is_image_name(entry.name):
                yield entry
        elif entry.resolve() not in ancestors:
            yield from find_images(entry, ancestors)


def read_image(path: Path) -> np.ndarray:
    """Decode a file to upright float32 `[height, width, 1 or 3]` between 0 and 1."""
    try:
        with Image.open(path, formats=_readable_formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return _pixels(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        reason = f"it has more than {MAX_PIXELS // 10**6} million pixels; shrink it first"
    except Image.UnidentifiedImageError:
        reason = f"it is corrupt, or in none of the formats {', '.join(_FORMATS)}"
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        reason = getattr(error, "strerror", None) or str(error)
    raise ValueError(f"Cannot read the image {path}: {reason}.")


@functools.cache
def _readable_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _pixels(image: Image.Image) -> np.ndarray:
    if image.mode == "F" or image.mode.startswith("I"):
        pixels = np.asarray(image, np.float32)[..., None]
        if not np.isfinite(pixels).all():
            raise ValueError("it has NaN or infinite pixels")
        full = (1 if pixels.max() <= 1 else 255) if image.mode == "F" else 65535
        if pixels.min() < 0 or pixels.max() > full:
            raise ValueError(f"its pixels are not between 0 and {full}")
        return pixels / np.float32(full)
    if not image.has_transparency_data:
        pixels = np.asarray(image.convert("L" if image.mode in ("1", "L") else "RGB"), np.float32)
        return np.atleast_3d(pixels) / np.float32(255)
    rgba = np.asarray(image.convert("RGBA"), np.float32) / np.float32(255)
    pixels = over_white(rgba)
    if pixels.min() > 0.999 and np.ptp(rgba[..., 3]) > 0:
        raise ValueError("it is white on a transparent ground, which counts as white; add a ground")
    return pixels


@dataclasses.dataclass(frozen=True)
class ImageFiles:
    """Image files as a random-access source."""

    paths: Sequence[Path]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        return read_image(self.paths[index])
