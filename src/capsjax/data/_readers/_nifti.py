"""NIfTI and Analyze volumes, through nibabel."""

import functools
import gzip
import math
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from capsjax._errors import InputError
from capsjax.data._readers._header import Header, Opened, Opening, ReadOptions

if TYPE_CHECKING:
    from nibabel.spatialimages import SpatialImage

_UPRIGHT = [[0, 1], [1, 1], [2, 1]]  # Right, anterior, superior.
_MILLIMETRES = {"meter": 1000, "micron": 0.001}


def read_nifti(path: Path, wanted: ReadOptions) -> Opening:
    """A volume `[x, y, z, channels]`, turned so that all scans lie alike."""
    status = path.stat()
    yield _opened(path.absolute(), status.st_ctime_ns, status.st_size)


@functools.lru_cache(4096)  # Parsing a header takes longer than decoding a small scan.
def _opened(path: Path, *version: int) -> Opened:
    import nibabel

    scan = cast("SpatialImage", nibabel.load(path, mmap=False))
    grid = (*scan.shape, 1)[:3]
    colours = scan.get_data_dtype().names
    turns = nibabel.io_orientation(scan.affine)
    affine = scan.affine @ nibabel.orientations.inv_ornt_aff(turns, grid)
    is_placed = False
    if isinstance(scan, nibabel.Nifti1Pair):
        affine[:3] *= _MILLIMETRES.get(scan.header.get_xyzt_units()[0], 1)
        is_coded = scan.header["sform_code"] or scan.header["qform_code"]
        is_placed = bool(is_coded) and not np.array_equal(scan.affine, np.eye(4))

    def decode() -> np.ndarray:
        values = np.asarray(scan.dataobj)
        values = structured_to_unstructured(values) if colours else values
        return nibabel.apply_orientation(values.reshape(*grid, -1), turns)

    sides = (grid[k] for k in turns[:, 0].argsort())
    header = Header(
        (*sides, math.prod(scan.shape[3:]) * len(colours or "1")),
        affine=affine,
        is_placed=is_placed,
        orientation="".join(nibabel.orientations.ornt2axcodes(turns)),
    )
    return header, decode


def aligned(values: np.ndarray, own: Header, scan: Header, order: int, name: str) -> np.ndarray:
    """A mask or a modality on the voxels of its scan, by their affines."""
    from nibabel import Nifti1Image, affines, processing

    assert own.affine is not None and scan.affine is not None
    grid = scan.shape[:-1]
    to_scan = np.linalg.inv(scan.affine) @ own.affine
    is_stored_alike = not own.is_placed and own.orientation == scan.orientation
    if own.shape[:-1] == grid and (is_stored_alike or np.allclose(to_scan, np.eye(4), atol=0.01)):
        return values
    middle = affines.apply_affine(to_scan, (np.array(own.shape[:-1]) - 1) / 2)
    if not own.is_placed or not ((middle >= 0) & (middle <= grid)).all():
        raise InputError(
            f"{name} has {own.shape[:-1]} voxels in the order {own.orientation}, and its scan "
            f"{grid} in {scan.orientation}. Their headers do not place one on the other. Save it "
            "with its scan's affine, or leave out pairs of different sizes with --unmasked skip."
        )
    channels = (Nifti1Image(np.float32(x), own.affine) for x in np.moveaxis(values, -1, 0))
    moved = (
        processing.resample_from_to(x, (grid, scan.affine), order, "grid-constant")
        for x in channels
    )
    return np.stack([np.asarray(x.dataobj) for x in moved], -1)


def in_stored_order(mask: np.ndarray, path: Path) -> np.ndarray:
    """Turn the mask of what `read_nifti` gave back to the axes of the file."""
    import nibabel

    scan = cast("SpatialImage", nibabel.load(path))
    turns = nibabel.orientations.ornt_transform(_UPRIGHT, nibabel.io_orientation(scan.affine))
    return nibabel.apply_orientation(mask, turns)


def nifti_bytes(mask: np.ndarray, path: Path) -> bytes:
    """A .nii.gz file of a mask, with the affine of its scan."""
    import nibabel

    scan = cast("SpatialImage", nibabel.load(path))
    image = nibabel.Nifti1Image(mask, scan.affine, dtype=mask.dtype)
    if isinstance(scan, nibabel.Nifti1Pair):
        image.set_qform(*scan.get_qform(coded=True))
        image.set_sform(*scan.get_sform(coded=True))
        image.header.set_xyzt_units(scan.header.get_xyzt_units()[0])
    return gzip.compress(image.to_bytes(), mtime=0)
