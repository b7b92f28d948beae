"""New images in the terms of a trained run."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from capsjax._errors import InputError
from capsjax._text import warn
from capsjax.data._axes import layout_of, usual_axes
from capsjax.data._found import Options
from capsjax.data._grid_batches import grid_notes, reader_of, survey_grids
from capsjax.data._grids import Grids
from capsjax.data._images import ImageFiles, find_images
from capsjax.data._pages import Pages, are_stacks
from capsjax.data._pixels import as_image_stack, survey
from capsjax.data._preprocessing import Preprocessing
from capsjax.data._sources._rows import read_rows
from capsjax.data._sources._signals import signal_columns, signals_of
from capsjax.data._wholes import WholeImages, corner_around


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Images without labels, and the path of each that has one."""

    source: Any
    paths: Sequence[Path | None]
    preprocessing: Preprocessing

    def reader(self) -> Callable[[np.ndarray], np.ndarray]:
        """Maps indices to the network's examples."""
        if self.preprocessing.tiles:
            return functools.partial(_middles, self.wholes())
        return reader_of(self.source, self.preprocessing)

    def wholes(self) -> WholeImages:
        """The images at their own resolution."""
        return WholeImages(self.source, self.preprocessing)


def read_inputs(images: Any, preprocessing: Preprocessing) -> Inputs:
    """Take paths of files or folders, an array, or a list of single images."""
    if isinstance(images, str | os.PathLike):
        images = [images]
    if preprocessing.is_array:
        return _grids(images, preprocessing)
    if hasattr(images, "__array__") and preprocessing.axes:
        grids = _arrays(images, preprocessing)
        images = np.stack([grids[k] for k in range(len(grids))])
    elif hasattr(images, "__array__"):
        shape = np.shape(images)
        pixels = np.prod(preprocessing.size)
        is_flat = len(shape) == 2 and shape[1] == pixels and len(set(preprocessing.size)) == 1
        if (len(shape) == 2 and not is_flat) or (len(shape) == 3 and shape[-1] <= 4):
            images = np.asarray(images)[None]  # A single image.
        images = as_image_stack(images, "The images")
    elif not len(images := list(images)):
        raise InputError("There are no images to classify.")
    elif all(isinstance(item, str | os.PathLike) for item in images):
        paths = [path for item in images for path in _files(Path(item).expanduser())]
        if not are_stacks(ImageFiles(paths), preprocessing.axes):
            return Inputs(ImageFiles(paths), paths, preprocessing)
        pages = Pages(paths)
        return Inputs(pages, [paths[stack] for stack, _ in pages.places], preprocessing)
    floats = survey(images, "The images").by_kind().get("float")
    black, white = preprocessing.pixel_range or (0, 1)
    if (
        preprocessing.pixel_type == "float"
        and white - black > 4
        and floats
        and floats.low >= 0
        and 0 < floats.high <= 1
    ):
        warn(
            f"These images lie between 0 and 1, but the run's pixel range is {black:g} to "
            f"{white:g}. If they are already scaled, give them as the training images were."
        )
    return Inputs(images, [None] * len(images), preprocessing)


def _middles(images: WholeImages, indices: np.ndarray) -> np.ndarray:
    size = images.preprocessing.size
    corners = (corner_around(np.array(images.size(k)) // 2, images.size(k), size) for k in indices)
    return np.stack(
        [images.window(k, corner, size) for k, corner in zip(indices, corners, strict=True)]
    )


def _arrays(array: Any, stored: Preprocessing) -> Grids:
    array = np.asanyarray(array)
    letters = layout_of(array.shape, str(stored.axes), stored.channels)
    return Grids(array, letters) if letters.startswith("n") else Grids(array[None], f"n{letters}")


def _grids(examples: Any, stored: Preprocessing) -> Inputs:
    """Arrays, or files: recordings, volumes, and tables or .npy files of several examples."""
    items = [examples] if hasattr(examples, "__array__") else list(examples)
    parts: list[tuple[Grids, Path | None]] = []
    for item in items:
        if not isinstance(item, str | os.PathLike):
            parts.append((_arrays(item, stored), None))
            continue
        parts += [(_read(path, stored), path) for path in _files(Path(item).expanduser())]
    places = [(grids, row) for grids, _ in parts for row in range(len(grids))]
    if not places:
        raise InputError("There are no examples.")
    paths = [path for grids, path in parts for _ in range(len(grids))]
    source = Grids(_Joined(places), usual_axes(len(stored.size)))
    for note in grid_notes({"new": survey_grids(source)}, stored, padding=False):
        warn(note)
    return Inputs(source, paths, stored)


@dataclasses.dataclass(frozen=True)
class _Joined:
    places: Sequence[tuple[Grids, int]]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> np.ndarray:
        grids, row = self.places[index]
        return grids[row]


def _read(path: Path, stored: Preprocessing) -> Grids:
    ending = path.suffix.lower()
    if ending == ".npy":
        try:
            return _arrays(np.load(path, mmap_mode="r"), stored)
        except (ValueError, EOFError) as error:
            raise InputError(f"{path}: {error}") from None
    if ending not in (".csv", ".tsv", ".txt"):
        return Grids(ImageFiles([path]), str(stored.axes), stored.sample_rate, kept_bytes=0)
    columns = signal_columns(path, read_rows(path)[0], Options(), stored.size[0])
    if columns is None:
        raise InputError(f"{path} has no rows of numbers.")
    return _arrays(signals_of(columns), stored)


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    files = find_images(path) if path.is_dir() else [path]
    if not files:
        raise InputError(f"The folder {path} has no images.")
    return files
