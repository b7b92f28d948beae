"""The table of file formats. A new one is a reader in this package, and a row here."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from capsjax._errors import InputError
from capsjax.data._readers._arrays import read_mat, read_npy, read_text_signal
from capsjax.data._readers._dicom import is_dicom, read_dicom
from capsjax.data._readers._header import Header, Opened, Opening, ReadOptions, check_size
from capsjax.data._readers._meshes import read_mesh
from capsjax.data._readers._nifti import read_nifti
from capsjax.data._readers._pictures import read_picture, read_png
from capsjax.data._readers._sound import read_sound
from capsjax.data._readers._tiff import read_tiff

__all__ = ["Header", "ReadOptions", "check_size"]

Reader = Callable[[Path, ReadOptions], Opening]


class Format(NamedTuple):
    """Files of one `kind` make a data set together. An `extra` installs the reader's library."""

    reader: Reader
    kind: str
    endings: str
    extra: str | None = None


_PICTURES = Format(read_picture, "picture", ".jpg .jpeg .jpe .jfif .bmp .gif .webp .avif")
_DICOM = Format(read_dicom, "slice", ".dcm .dicom .ima", "dicom")
_TABLE = (
    _PICTURES,
    Format(read_picture, "picture", ".ppm .pgm .pbm"),
    # Pillow refuses these. They are listed so that they are named, and not silently left out.
    Format(read_picture, "picture", ".heic .heif .svg .psd .jp2 .jxl .cr2 .nef .dng"),
    Format(read_png, "picture", ".png"),
    Format(read_tiff, "picture", ".tif .tiff"),
    _DICOM,
    Format(read_nifti, "volume", ".nii .nii.gz .hdr", "nifti"),
    Format(read_sound, "recording", ".wav .flac .ogg .oga .opus .mp3 .aif .aiff .au", "audio"),
    Format(read_mesh, "solid", ".off .obj .ply .stl .xyz", "mesh"),
    Format(read_npy, "array", ".npy"),
    Format(read_mat, "array", ".mat"),
    Format(read_text_signal, "text", ".txt .csv .tsv"),
)
FORMATS = {ending: row for row in _TABLE for ending in row.endings.split()}


def ending_of(name: str) -> str:
    """A file name's ending in lower case, which may be .nii.gz."""
    name = name.lower()
    return ".nii.gz" if name.endswith(".nii.gz") else name[name.rfind(".") :] if "." in name else ""


def stem_of(path: Path) -> str:
    """A file's name without its ending."""
    return path.name[: len(path.name) - len(ending_of(path.name))]


def format_of(path: Path) -> Format | None:
    """A file's format by its ending. Scanners name their slices with none."""
    return FORMATS.get(ending_of(path.name)) or (_DICOM if is_dicom(path) else None)


@contextlib.contextmanager
def opened(path: Path, wanted: ReadOptions, stand_ins: Mapping[Reader, Reader]) -> Iterator[Opened]:
    """Open a file with its format's reader. Any failure, within the block too, names the file."""
    row = format_of(path) or _PICTURES
    reader = stand_ins.get(row.reader, row.reader)
    try:
        with contextlib.closing(reader(path, wanted)) as opening:
            header, decode = next(opening)
            check_size(header.shape, "it")
            yield header, decode
    except ModuleNotFoundError:
        raise InputError(f"To read {path}, run: pip install 'capsjax[{row.extra}]'") from None
    except Exception as error:  # The libraries raise many kinds.
        reason = getattr(error, "strerror", None) or str(error).removesuffix(".")
        raise InputError(f"Cannot read {path}: {reason}.") from None
