"""DICOM slices, through pydicom."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from capsjax.data._readers._header import Header, Opening, ReadOptions

if TYPE_CHECKING:
    import pydicom

_MODALITIES = {"CT Image Storage": "CT", "MR Image Storage": "MR"}  # Where the tag is missing.
# The compressions that pydicom needs a plugin for, and imagecodecs' decoder of each.
_DECODERS = {
    "1.2.840.10008.1.2.4.51": "jpeg_decode",
    "1.2.840.10008.1.2.4.57": "jpeg_decode",
    "1.2.840.10008.1.2.4.70": "jpeg_decode",
    "1.2.840.10008.1.2.4.80": "jpegls_decode",
    "1.2.840.10008.1.2.4.81": "jpegls_decode",
}


def is_dicom(path: Path) -> bool:
    """Whether a file is a slice. A DICOMDIR only lists slices."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(132)[128:] == b"DICM" and path.name.upper() != "DICOMDIR"
    return False


def read_dicom(path: Path, wanted: ReadOptions) -> Opening:
    """A slice in its real units, in which higher is brighter."""
    import pydicom

    tags = pydicom.dcmread(path, defer_size=4096)
    if int(tags.get("NumberOfFrames") or 1) > 1:
        raise ValueError("it has several frames; convert it to NIfTI")
    sense = tags.get("PhotometricInterpretation", "")
    is_rescaled = sense == "MONOCHROME1" or "RescaleSlope" in tags
    by_class = _MODALITIES.get(getattr(tags.get("SOPClassUID"), "name", ""), "OT")
    header = Header(
        (tags.Rows, tags.Columns, 1 if sense.startswith("MONOCHROME") else 3),
        "integer" if is_rescaled else None,
        is_picture=True,
        modality=tags.get("Modality") or by_class,
        # With no id, a study is still one patient's.
        patient=str(tags.get("PatientID") or tags.get("StudyInstanceUID") or ""),
    )
    yield header, lambda: real_values(_without_padding(stored_values(tags), tags), tags)


def stored_values(tags: "pydicom.Dataset") -> np.ndarray:
    """A slice's pixels as they are stored."""
    import imagecodecs
    import pydicom

    decoder = _DECODERS.get(tags.file_meta.TransferSyntaxUID)
    if decoder is None:
        return tags.pixel_array
    frame = next(pydicom.encaps.generate_frames(tags.PixelData, number_of_frames=1))
    pixels = getattr(imagecodecs, decoder)(frame)
    if not tags.PixelRepresentation:
        return pixels
    unused_bits = 32 - tags.BitsStored  # These decoders know no sign.
    return pixels.astype(np.int32) << unused_bits >> unused_bits


def real_values(pixels: np.ndarray, tags: "pydicom.Dataset") -> np.ndarray:
    """Stored pixels as `[height, width, channels]` in their units or colours."""
    import pydicom

    sense = tags.get("PhotometricInterpretation")
    if sense == "PALETTE COLOR":
        return pydicom.pixels.apply_color_lut(pixels, tags)
    if pixels.ndim == 3:
        return pixels
    if sense == "MONOCHROME1":
        top = -1 if tags.PixelRepresentation else 2**tags.BitsStored - 1
        pixels = top - pixels.astype(np.int32)
    return pydicom.pixels.apply_modality_lut(pixels, tags)[..., None]


def _without_padding(pixels: np.ndarray, tags: "pydicom.Dataset") -> np.ndarray:
    """What lies outside the field of view gets the darkest value within it."""
    value = tags.get("PixelPaddingValue")
    if not isinstance(value, int):
        return pixels
    limits = np.array([value, tags.get("PixelPaddingRangeLimit", value)]).astype(pixels.dtype)
    is_padding = (pixels >= limits.min()) & (pixels <= limits.max())
    if is_padding.all():
        return pixels
    darkest = np.max if tags.PhotometricInterpretation == "MONOCHROME1" else np.min
    return np.where(is_padding, darkest(pixels[~is_padding]), pixels)
