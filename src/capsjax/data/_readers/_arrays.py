"""A file of plain numbers for each example: .npy, .mat or text."""

import contextlib
import math
from pathlib import Path

import numpy as np

from capsjax.data._axes import arranged, conventional_axes, rank_of, usual_axes
from capsjax.data._cells import INDEX_HEADING, TIME_HEADING, is_number, read_cells
from capsjax.data._readers._header import Header, Opening, ReadOptions, check_room


def read_npy(path: Path, wanted: ReadOptions) -> Opening:
    """The file's array. It is mapped, so nothing is read until it is decoded."""
    values, axes = _one_example(np.load(path, mmap_mode="r"), wanted)
    yield Header(values.shape, axes=axes), lambda: np.array(values)


def read_mat(path: Path, wanted: ReadOptions) -> Opening:
    """The largest array. Any others of its shape are further channels."""
    arrays = {name: x for name, x in mat_arrays(path).items() if x.dtype.kind in "buif"}
    if not arrays:
        raise ValueError("it holds no array of numbers")
    shape = max(arrays.values(), key=np.size).shape
    names = [name for name, x in arrays.items() if x.shape == shape]
    if wanted.mask and wanted.variable in arrays:
        names = [str(wanted.variable)]
    elif wanted.mask and (wanted.variable or len(names) > 1):
        raise ValueError(f"name its mask with --label-column: {', '.join(names)}")
    channels = [_one_example(arrays[name], wanted) for name in names]
    values = np.concatenate([x for x, _ in channels], -1)
    left_out = tuple(name for name in arrays if name not in names)
    yield Header(values.shape, axes=channels[0][1], left_out=left_out), lambda: values


def mat_arrays(path: Path) -> dict[str, np.ndarray]:
    """A MATLAB file's arrays by name, with the fields of its structures."""
    import pymatreader
    import scipy.io

    with contextlib.suppress(NotImplementedError):  # Version 7.3 has no such list.
        for name, shape, _ in scipy.io.whosmat(path):
            check_room(8 * math.prod(shape), f"{path}: {name}")
    arrays: dict[str, np.ndarray] = {}
    for name, value in pymatreader.read_mat(path).items():
        fields = value if isinstance(value, dict) else {name: value}
        arrays |= {k: np.asarray(x) for k, x in fields.items() if not isinstance(x, dict | bytes)}
    return {name: x for name, x in arrays.items() if not name.startswith("__")}


def read_text_signal(path: Path, wanted: ReadOptions) -> Opening:
    """Rows of numbers. Under headings, each column but the time is a channel."""
    table = read_cells(path)
    header = table.rows[0] if table.rows and _numbers_columns(table.rows[0]) else None
    table = table.headed(lambda cells: cells is not header and any(map(is_number, cells)))
    columns = [
        k
        for k in table.filled_columns()
        if table.is_numeric(k)
        and not TIME_HEADING.fullmatch(table.headings[k])
        and not INDEX_HEADING.fullmatch(table.headings[k])
        and not table.counts_rows(k)
    ]
    left_out = tuple(
        table.headings[k] or f"column {k + 1}" for k in table.filled_columns() if k not in columns
    )
    if table.has_names and not wanted.axes:
        wanted = wanted._replace(axes="nlc")
    values, axes = _one_example(table.numbers(columns, np.float32), wanted)
    yield Header(values.shape, axes=axes, left_out=left_out), lambda: values


def _numbers_columns(cells: list[str]) -> bool:
    """Whether a first row is the header that pandas gives to columns without names."""
    counted = [*map(str, range(len(cells)))]
    return cells == ["", *counted[:-1]] or (cells == counted and len(cells) > 2)


def _one_example(array: np.ndarray, wanted: ReadOptions) -> tuple[np.ndarray, str]:
    """An array as `[*grid, channels]`, and its axes. A single row or column is a signal."""
    if array.squeeze().ndim == 1 and rank_of(wanted.axes or "nl") == 1:
        return arranged(array.reshape(-1), "l", "it"), wanted.axes or "nl"
    if wanted.mask and not wanted.axes and array.ndim in (2, 3):  # A mask has no channels.
        wanted = wanted._replace(axes=usual_axes(array.ndim))
    axes = wanted.axes or conventional_axes(array.shape, "it does not name its axes")
    return arranged(array, axes.replace("n", ""), "it"), axes
