"""NIfTI volumes, DICOM slices and sound files, each through its own library."""

import contextlib
import gzip
import importlib
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from capsjax._errors import InputError

_EXTRAS = {"nibabel": "nifti", "pydicom": "dicom", "soundfile": "audio"}
_MOST_VALUES = 1 << 28
_UPRIGHT = [[0, 1], [1, 1], [2, 1]]  # Right, anterior, superior.


@contextlib.contextmanager
def _reading(path: Path, library: str) -> Iterator[Any]:
    try:
        module = importlib.import_module(library)
    except ImportError:
        raise InputError(
            f"To read {path}, run: pip install 'capsjax[{_EXTRAS[library]}]'"
        ) from None
    try:
        yield module
    except Exception as error:  # The readers raise many kinds.
        raise InputError(f"Cannot read {path}: {str(error).removesuffix('.')}.") from None


def _check_size(values: int) -> None:
    if values > _MOST_VALUES:
        raise ValueError(f"it has more than {_MOST_VALUES:,} values; cut it first")


def read_nifti(path: Path) -> np.ndarray:
    """A volume `[x, y, z, channels]`, turned so that all scans lie alike."""
    with _reading(path, "nibabel") as nibabel:
        scan = nibabel.load(path)
        _check_size(int(np.prod(scan.shape)))
        values = np.asarray(scan.dataobj).reshape(*(*scan.shape, 1)[:3], -1)
        return nibabel.apply_orientation(values, nibabel.io_orientation(scan.affine))


def nifti_sides(path: Path) -> tuple[int, ...]:
    """A volume's sides from the shortest, from its header alone."""
    with _reading(path, "nibabel") as nibabel:
        return tuple(sorted(nibabel.load(path).shape[:3]))


def as_in_nifti(mask: np.ndarray, path: Path) -> np.ndarray:
    """Turn the mask of what `read_nifti` gave back to the axes of the file."""
    with _reading(path, "nibabel") as nibabel:
        stored = nibabel.io_orientation(nibabel.load(path).affine)
        return nibabel.apply_orientation(
            mask, nibabel.orientations.ornt_transform(_UPRIGHT, stored)
        )


def nifti_bytes(mask: np.ndarray, path: Path) -> bytes:
    """A .nii.gz file of a mask, with the affine of its scan and a mark of who wrote it."""
    with _reading(path, "nibabel") as nibabel:
        scan = nibabel.load(path)
        image = nibabel.Nifti1Image(mask, scan.affine, dtype=mask.dtype)
        image.set_qform(*scan.get_qform(coded=True))
        image.set_sform(*scan.get_sform(coded=True))
        image.header.set_xyzt_units(scan.header.get_xyzt_units()[0])
        image.header["descrip"] = f"capsjax predict {zlib.crc32(mask.tobytes('F')):08x}"
        return gzip.compress(image.to_bytes(), mtime=0)


def is_dicom(start: bytes) -> bool:
    """Whether a file that starts so is one."""
    return start[128:132] == b"DICM"


def read_dicom(content: bytes, path: Path) -> np.ndarray:
    """A slice `[height, width, channels]` in its real units, in which higher is brighter."""
    with _reading(path, "pydicom") as pydicom:
        header = pydicom.dcmread(io.BytesIO(content))
        if int(header.get("NumberOfFrames") or 1) > 1:
            raise ValueError("it has several frames; convert it to NIfTI")
        _check_size(header.get("Rows", 0) * header.get("Columns", 0))
        pixels = header.pixel_array
        sense = header.get("PhotometricInterpretation")
        if sense == "PALETTE COLOR":
            return pydicom.pixels.apply_color_lut(pixels, header)
        if pixels.ndim == 3:
            return pixels
        if sense == "MONOCHROME1":
            top = -1 if header.PixelRepresentation else 2**header.BitsStored - 1
            pixels = top - pixels.astype(np.int32)
        return pydicom.pixels.apply_modality_lut(pixels, header)[..., None]


def dicom_patient(path: Path) -> str:
    """A slice's patient id, or no text."""
    with _reading(path, "pydicom") as pydicom:
        return str(pydicom.dcmread(path, specific_tags=["PatientID"]).get("PatientID") or "")


def dicom_size(path: Path) -> tuple[int, int]:
    """A slice's height and width."""
    with _reading(path, "pydicom") as pydicom:
        header = pydicom.dcmread(path, specific_tags=["Rows", "Columns"])
        return header.Rows, header.Columns


def sample_rate_of(path: Path) -> int:
    """A sound file's samples per second."""
    with _reading(path, "soundfile") as soundfile:
        about = soundfile.info(path)
        _check_size(about.frames * about.channels)
        return about.samplerate


def read_sound(path: Path, sample_rate: int) -> np.ndarray:
    """A recording `[samples, 1]` from -1 to 1, at a rate, as the mean of its channels."""
    from scipy.signal import resample_poly

    with _reading(path, "soundfile") as soundfile:
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
        if not samples.size:
            raise ValueError("it is empty")
        return resample_poly(samples.mean(1, keepdims=True), sample_rate, rate)
