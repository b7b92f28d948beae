"""Finding and decoding image files."""

import contextlib
import dataclasses
import functools
import glob
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from capsjax._errors import InputError
from capsjax.data._preprocessing import over_white
from capsjax.data._scale import kind_of
from capsjax.data._scans import dicom_size, is_dicom, read_dicom
from capsjax.data._tiff import Tiff, is_tiff, read_tiff

MAX_PIXELS = 64_000_000

# Pillow reads more, but some of its other readers start programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_ENDINGS = re.compile(
    r"\.(png|jpe?g|jpe|jfif|bmp|gif|tiff?|webp|avif|p[pgb]m|dcm|dicom)$", re.IGNORECASE
)
# Listed as images so that they are named in an error, not silently left out.
_UNREADABLE_ENDINGS = re.compile(r"\.(hei[cf]|svg|psd|jp2|jxl|cr2|nef|dng)$", re.IGNORECASE)
_SYSTEM_FILES = frozenset(
    ["__macosx", "@eadir", "$recycle.bin", "__pycache__", "thumbs.db", "desktop.ini"]
)
_OTHER_KINDS = {"volume": (".nii", ".nii.gz"), "sound": (".wav", ".flac")}
_PNG_TAGS = re.compile(b"eXIf|Raw profile type exif|XML:com.adobe.xmp")
_THUMBNAILS = ("thumbs", "thumbnails")


def normal_text(text: str) -> str:
    """One spelling for accents, which macOS and other systems store differently."""
    return unicodedata.normalize("NFC", text)


def is_image_name(name: str) -> bool:
    """Whether a file name ends like an image's."""
    return bool(_ENDINGS.search(name) or _UNREADABLE_ENDINGS.search(name))


def kind_of_file(name: str) -> str:
    """`"volume"`, `"sound"` or `"picture"`, by a file's name."""
    kinds = (kind for kind, endings in _OTHER_KINDS.items() if name.lower().endswith(endings))
    return next(kinds, "picture")


def is_example_name(name: str) -> bool:
    """Whether a file name ends like a picture's, a volume's or a recording's."""
    return is_image_name(name) or kind_of_file(name) != "picture"


def stem_of(path: Path) -> str:
    """A file's name without its ending, which may be .nii.gz."""
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def start_of(path: Path) -> bytes:
    """Enough of a file to tell its format; nothing if it cannot be read."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(132)
    return b""


def is_thumbnails(folder: Path) -> bool:
    """Whether a folder is named like one of thumbnails."""
    return folder.name.lower() in _THUMBNAILS


def visible_entries(folder: Path) -> list[Path]:
    """A folder's entries in name order, without hidden ones and the system's own."""
    entries = (
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith(".") and entry.name.lower() not in _SYSTEM_FILES
    )
    return sorted(entries, key=lambda entry: normal_text(entry.name))


def find_images(folder: Path, others: list[Path] | None = None) -> list[Path]:
    """The pictures at any depth, or the volumes or recordings if there are more of those.

    All else, and folders of thumbnails, are added to `others`.
    """
    entries = list(_walk(folder, frozenset()))
    by_kind = {"picture": list[Path]()}
    for entry in entries:
        if is_example_name(entry.name):
            by_kind.setdefault(kind_of_file(entry.name), []).append(entry)
    # Scanners name their slices with no ending.
    found = max(by_kind.values(), key=len) or [x for x in entries if is_dicom(start_of(x))]
    if others is not None:
        taken = set(found)
        others += [x for x in entries if x not in taken]
    return found


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """It follows links, but not round in a circle."""
    ancestors |= {folder.resolve()}
    for entry in visible_entries(folder):
        if not entry.is_dir() or is_thumbnails(entry):
            yield entry
        elif entry.resolve() not in ancestors:
            yield from _walk(entry, ancestors)


def matching_images(spec: Path, others: list[Path] | None = None) -> list[Path]:
    """The images in a folder, or those that match a pattern or lie in a folder that does."""
    if spec.is_dir():
        return list(find_images(spec, others))
    matches = map(Path, glob.glob(str(spec), recursive=True))  # noqa: PTH207
    named = (x for x in matches if x.is_dir() or is_example_name(x.name))
    return sorted(x for match in named for x in (find_images(match) if match.is_dir() else [match]))


def read_bytes(path: Path) -> bytes:
    """An image file's content."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the image {path}: {error.strerror}.") from None


@contextlib.contextmanager
def opened(source: bytes | Path, path: Path) -> Iterator[Image.Image]:
    """Open an image. Any failure to read it, within the block too, names the file."""
    try:
        # From an open file, since Pillow scrambles a rotated TIFF that it maps by name.
        with (
            io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file,
            Image.open(file, formats=_readable_formats()) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
            return
    except Image.DecompressionBombError:
        reason = f"it has more than {MAX_PIXELS // 10**6} million pixels; shrink it first"
    except Image.UnidentifiedImageError:
        reason = f"it is corrupt, or in none of the formats {', '.join(_FORMATS)}"
    except Exception as error:  # Pillow's decoders raise many kinds.
        reason = getattr(error, "strerror", None) or str(error)
    raise InputError(f"Cannot read the image {path}: {reason}.")


@functools.cache
def _readable_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":
        return 1  # Pillow turns these itself.
    # A PNG's tags may follow its pixels, and its own method decodes those to find them.
    value = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(value) if value in range(1, 9) else 1


def turned(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Turn pixels as an EXIF orientation says.

    `ImageOps.exif_transpose` also writes the tags back, and fails on any that has an odd type.
    """
    is_swapped, flips = divmod(orientation - 1 if orientation in range(1, 9) else 0, 4)
    pixels = pixels.swapaxes(0, 1) if is_swapped else pixels
    return np.flip(pixels, [(), (1,), (0, 1), (0,)][flips])


def upright(image: Image.Image, pixels: np.ndarray) -> np.ndarray:
    """Turn an image's pixels as its tag says."""
    return turned(pixels, _orientation(image))


def upright_size(path: Path) -> tuple[int, ...] | None:
    """The height and width, from the header alone; None if the file cannot be read."""
    with contextlib.suppress(InputError, OSError):
        start = start_of(path)
        if is_dicom(start):
            return dicom_size(path)
        if is_tiff(start):
            tiff = read_tiff(path, path, MAX_PIXELS, header_only=True)
            return tiff.size[::-1] if tiff.orientation > 4 else tiff.size
        with opened(path, path) as image:
            is_untagged = image.format == "PNG" and not _PNG_TAGS.search(path.read_bytes())
            return image.size if not is_untagged and _orientation(image) > 4 else image.size[::-1]
    return None


def decode(
    content: bytes, path: Path, least_side: int | None = None, *, by_pillow: bool = False
) -> tuple[np.ndarray, str]:
    """A file's upright pixels `[height, width, channels]` as stored, and their `Extent.kind`.

    A JPEG is decoded at a half, a quarter or an eighth of its size if that leaves `least_side`.
    """
    if is_dicom(content):
        pixels = read_dicom(content, path)
        return pixels, "uint8" if pixels.dtype == np.uint8 else "integer"
    # Pillow converts a TIFF's palette, inks or luma to RGB.
    if (
        is_tiff(content)
        and not by_pillow
        and read_tiff(content, path, MAX_PIXELS, header_only=True).is_plain
    ):
        return _tiff_pixels(read_tiff(content, path, MAX_PIXELS), path)
    with opened(content, path) as image:
        if least_side:
            image.draft(None, (least_side, least_side))
        pixels, kind = _pixels(image)
        return upright(image, np.atleast_3d(pixels)), kind


def _tiff_pixels(tiff: Tiff, path: Path) -> tuple[np.ndarray, str]:
    assert tiff.pixels is not None
    pixels = turned(tiff.pixels, tiff.orientation)
    if pixels.dtype == bool:
        return pixels.astype(np.uint8) * np.uint8(255), "uint8"
    kind = kind_of(pixels.dtype)
    if kind == "uint8" and pixels.shape[-1] in (2, 4):  # With an opacity.
        return 255 * over_white(pixels / np.float32(255)), kind
    pixels = pixels if kind == "uint8" and tiff.white is None else pixels.astype(np.float32)
    if not np.isfinite(pixels).all():
        raise InputError(f"Cannot read the image {path}: it has NaN or infinite pixels.")
    if tiff.white is not None:
        pixels = (max(1, pixels.max()) if kind == "float" else tiff.white) - pixels
    return pixels, kind


def _pixels(image: Image.Image) -> tuple[np.ndarray, str]:
    if image.mode == "F" or image.mode.startswith("I"):
        pixels = np.asarray(image, np.float32)
        if not np.isfinite(pixels).all():
            raise InputError("it has NaN or infinite pixels")
        tags = getattr(image, "tag_v2", {})
        if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # Zero is white.
            bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
            pixels = (max(1, pixels.max()) if image.mode == "F" else 2**bits - 1) - pixels
        return pixels, "float" if image.mode == "F" else "integer"
    if not image.has_transparency_data:
        return np.asarray(image.convert("L" if image.mode in ("1", "L") else "RGB")), "uint8"
    rgba = np.asarray(image.convert("RGBA"))
    if rgba[..., 3].min() == 255:
        return rgba[..., :3], "uint8"
    pixels = over_white(rgba / np.float32(255))
    if pixels.min() > 0.999 and np.ptp(rgba[..., 3]) > 0:
        raise InputError("it is white on a transparent ground, which counts as white; add a ground")
    return 255 * pixels, "uint8"


@dataclasses.dataclass(frozen=True)
class ImageFiles:
    """Image files as a source. With `by_pillow`, a TIFF is its first page as Pillow shows it."""

    paths: Sequence[Path]
    by_pillow: bool = False

    def __len__(self) -> int:
        return len(self.paths)


@dataclasses.dataclass(frozen=True)
class MaskFiles:
    """The files of each image's mask: one, several that are united, or none for all background."""

    groups: Sequence[tuple[Path, ...]]
    by_pillow: bool = False

    def __len__(self) -> int:
        return len(self.groups)
