"""New images in the terms of a trained run."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from capsjax._checks import InputError
from capsjax._text import warn
from capsjax.data._images import ImageFiles, find_images
from capsjax.data._pixels import Reader, as_image_stack, survey
from capsjax.data._preprocessing import Preprocessing
from capsjax.data._wholes import WholeImages


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Images without labels, and the path of each that has one."""

    source: Any
    paths: Sequence[Path | None]
    preprocessing: Preprocessing

    def reader(self) -> Reader:
        """Maps indices to the network's images."""
        return Reader(self.source, self.preprocessing, None)

    def wholes(self) -> WholeImages:
        """The images at their own resolution."""
        return WholeImages(self.source, self.preprocessing)


def read_inputs(images: Any, preprocessing: Preprocessing) -> Inputs:
    """Take paths of files or folders, an array, or a list of single images."""
    if isinstance(images, str | os.PathLike):
        images = [images]
    if hasattr(images, "__array__"):
        shape, pixels = np.shape(images), np.prod(preprocessing.size)
        is_flat = len(shape) == 2 and shape[1] == pixels and len(set(preprocessing.size)) == 1
        if (len(shape) == 2 and not is_flat) or (len(shape) == 3 and shape[-1] <= 4):
            images = np.asarray(images)[None]  # A single image.
        images = as_image_stack(images, "The images")
    elif not len(images := list(images)):
        raise InputError("There are no images to classify.")
    elif all(isinstance(item, str | os.PathLike) for item in images):
        paths = [path for item in images for path in _files(Path(item).expanduser())]
        return Inputs(ImageFiles(paths), paths, preprocessing)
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


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    files = list(find_images(path)) if path.is_dir() else [path]
    if not files:
        raise InputError(f"The folder {path} has no images.")
    return files
