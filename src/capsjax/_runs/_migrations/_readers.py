"""Reads files as formats 1 to 5 did, where today's readers give other values."""

import collections
import functools
import re
from pathlib import Path

import numpy as np

from capsjax._errors import InputError
from capsjax._spec import RunSpec
from capsjax.data._cells import is_gap, is_number, read_cells
from capsjax.data._preprocessing import over_white
from capsjax.data._readers import Reader, ReadOptions
from capsjax.data._readers._dicom import read_dicom, real_values, stored_values
from capsjax.data._readers._header import Opening
from capsjax.data._readers._nifti import read_nifti
from capsjax.data._readers._pictures import read_picture, read_png
from capsjax.data._readers._sound import read_sound
from capsjax.data._readers._tiff import read_tiff

_LEAST_STEPS = 8
_NO_STEP = re.compile(r"(\w+[ _-])?(id|index)|unnamed.*|split|set|y|(label|class|target)s?", re.I)


def stand_ins(version: int) -> dict[Reader, Reader]:
    """The readers of a run's release, for those of today."""
    if version <= 3:
        by_pillow = functools.partial(_by_pillow, version=version)
        return dict.fromkeys((read_picture, read_png, read_tiff), by_pillow)
    return {
        read_png: read_picture,
        read_tiff: _tiff,
        read_dicom: _dicom,
        read_nifti: _nifti,
        read_sound: _sound,
    }


def _by_pillow(path: Path, wanted: ReadOptions, version: int) -> Opening:
    """Before format 3, a JPEG was decoded whole, and the white of 16 bits was 65,535."""
    wanted = wanted._replace(least_side=None) if version < 3 else wanted
    for header, decode in read_picture(path, wanted):
        if version < 3 and header.number_type == "integer":
            yield header._replace(number_type="uint8"), (decode() / 257).copy
        elif header.number_type != "uint8" and _first_page(path)[1]:  # It inverted these too.
            yield from read_tiff(path, wanted)
        else:
            yield header, decode


def _first_page(path: Path) -> tuple[str, bool]:
    """A TIFF's first axis, and whether its zero is white."""
    import tifffile

    if path.suffix.lower() not in (".tif", ".tiff"):
        return "", False
    with tifffile.TiffFile(path) as tiff:
        return tiff.series[0].axes[0], tiff.pages.first.photometric == 0


def _tiff(path: Path, wanted: ReadOptions) -> Opening:
    """A last band of 2 or 4 was an opacity, and a first axis of channels was one of pages."""
    for header, decode in read_tiff(path, wanted):
        *grid, channels = header.shape
        if wanted.axes and np.prod(grid[:-2]) == 1 < channels and _first_page(path)[0] in "CS":
            stack = decode().reshape(*grid[-2:], channels, 1).transpose(2, 0, 1, 3)
            yield header._replace(shape=stack.shape, axes=wanted.axes), stack.copy
        elif len(grid) == 2 and channels in (2, 4) and not wanted.mask and decode().dtype == "u1":
            pixels = 255 * over_white(decode() / np.float32(255))
            yield header._replace(shape=pixels.shape, number_type="uint8"), pixels.copy
        else:
            yield header, decode


def _dicom(path: Path, wanted: ReadOptions) -> Opening:
    """Padding kept its value."""
    import pydicom

    tags = pydicom.dcmread(path, defer_size=4096)
    for header, _ in read_dicom(path, wanted):
        yield header, lambda: real_values(stored_values(tags), tags)


def _nifti(path: Path, wanted: ReadOptions) -> Opening:
    """A mask was turned by its own affine, and then paired voxel by voxel."""
    for header, decode in read_nifti(path, wanted):
        yield header._replace(affine=None) if wanted.mask else header, decode


def _sound(path: Path, wanted: ReadOptions) -> Opening:
    """The plain mean of the channels, resampled by SciPy."""
    import soundfile
    from scipy.signal import resample_poly

    def decode() -> np.ndarray:
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
        return resample_poly(samples.mean(1, keepdims=True), wanted.sample_rate, rate)

    for header, _ in read_sound(path, wanted):
        yield header, decode


def signal_readings(path: Path, spec: RunSpec) -> list[np.ndarray]:
    """A table's steps `[rows, length]`: all of them, or without a label at either end.

    The likeliest reading comes first. The steps were the columns whose headings are most alike.
    """
    table = read_cells(path)
    width = max(map(len, table.rows), default=0)
    rows = [cells + [""] * (width - len(cells)) for cells in table.rows]
    numeric = [k for k in range(width) if is_number(rows[-1][k]) or is_gap(rows[-1][k])]
    if len(numeric) < _LEAST_STEPS:
        raise InputError(f"{path} has no rows of numbers.")

    def numbers(cells: list[str]) -> list[float]:
        return [float(x.replace(",", ".")) if is_number(x) else np.nan for x in cells]

    first = [rows[0][k] for k in numeric]
    counts_up = (np.diff(numbers(first)) == 1).sum() >= len(first) - 3
    has_header = counts_up or not all(is_number(x) or is_gap(x) for x in first)
    headings = rows.pop(0) if has_header else [""] * width
    options = spec.data.options
    named = {options.split_column, options.group_column, *(options.label_column or ())}
    if len(numeric) != spec.preprocessing.size[0]:
        numeric = [k for k in numeric if named.isdisjoint((headings[k], str(k + 1)))]
    kinds = {k: re.sub(r"-?[\d.]+", "0", headings[k]) for k in numeric}
    commonest, count = collections.Counter(kinds.values()).most_common(1)[0]
    if count >= _LEAST_STEPS:
        columns = [k for k in numeric if kinds[k] == commonest]
    else:
        columns = [k for k in numeric if not _NO_STEP.fullmatch(headings[k])]
    values = np.array([numbers([cells[k] for k in columns]) for cells in rows], np.float32)
    readings = [values, values[:, 1:], values[:, :-1]]
    for end, reading in ((0, 1), (-1, 2)) if len(columns) != spec.preprocessing.size[0] else ():
        if {f"{x:g}" for x in values[:, end]} <= set(spec.targets.names):
            return [readings[reading], *readings]
    return readings
