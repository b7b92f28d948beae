"""The classes of new images."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from capsjax.data._images import ImageFiles, find_images
from capsjax.data._pixels import Reader, Survey, as_image_stack, survey
from capsjax.training._evaluate import activations_for
from capsjax.training._run import Run, RunLike, as_run


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prediction:
    """What a network makes of one image.

    Attributes:
        path: The file; None for an array.
        label: The most active class.
        labels: All the classes found, the most active first: as many as every training image
            had or, if that varied, those with an activation above 0.5.
        activations: Each class's activation. They need not sum to 1.
    """

    path: Path | None
    label: str
    labels: tuple[str, ...]
    activations: dict[str, float]


def predict(run: RunLike, images: Any) -> list[Prediction]:
    """Classify images with the preprocessing and class names of a run's training.

    Args:
        run: A run, or its folder.
        images: A path or a list of paths, of image files or of folders to search; an array
            `[n, height, width]` or with channels first or last; or a list of single images.

    Returns:
        One prediction per image, in order.
    """
    run = as_run(run)
    read, paths = read_inputs(run, images)
    count = run._data["labels_per_image"]
    predictions = []
    for path, row in zip(paths, activations_for(run, read, len(paths)), strict=True):
        order = [run.class_names[k] for k in np.argsort(-row, kind="stable")]
        predictions.append(
            Prediction(
                path=path,
                label=order[0],
                labels=tuple(order[: count or (row > 0.5).sum()]),
                activations=dict(zip(run.class_names, row.tolist(), strict=True)),
            )
        )
    return predictions


def read_inputs(run: Run, images: Any) -> tuple[Reader, Sequence[Path | None]]:
    """A reader of files or arrays in a run's terms, and the path of each image that has one."""
    if isinstance(images, str | os.PathLike):
        images = [images]
    if hasattr(images, "__array__"):
        shape = np.shape(images)
        if len(shape) == 2 or (len(shape) == 3 and shape[-1] <= 4):
            images = np.asarray(images)[None]  # A single image.
        images = as_image_stack(images, "The images")
    elif not len(images := list(images)):
        raise ValueError("There are no images to classify.")
    elif all(isinstance(item, str | os.PathLike) for item in images):
        paths = [path for item in images for path in _files(Path(item).expanduser())]
        return Reader(ImageFiles(paths), Survey(), run.preprocessing), paths
    return Reader(images, survey(images, "The images"), run.preprocessing), [None] * len(images)


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise ValueError(f"There is no file or folder {path}.")
    files = list(find_images(path)) if path.is_dir() else [path]
    if not files:
        raise ValueError(f"The folder {path} has no images.")
    return files
