"""What a network makes of new images."""

import collections
import dataclasses
import io
import os
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from capsjax import data, nn
from capsjax._analysis._forward import outputs_of
from capsjax._analysis._plots import overlay
from capsjax._checks import InputError
from capsjax._runs import Run, RunLike, as_run, local_path, write_atomically
from capsjax._tasks import Segmentation, top_classes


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


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class MaskPrediction:
    """What a segmentation network makes of one image.

    Attributes:
        path: The file; None for an array.
        mask: At the image's own size, in the values of the training masks.
        files: The mask and the overlay, if they were written.
    """

    path: Path | None
    mask: np.ndarray = dataclasses.field(repr=False)
    files: Sequence[Path] = ()


def predict(run: RunLike, images: Any, *, out: str | os.PathLike[str] | None = None) -> list[Any]:
    """Classify or segment images with the preprocessing and class names of a run's training.

    Args:
        run: A run, or its folder.
        images: A path or a list of paths, of image files or of folders to search; an array
            `[n, height, width]` or with channels first or last; or a list of single images.
        out: For a run with masks, a folder for `NAME_mask.png` and `NAME_overlay.png`. By default
            nothing is written.

    Returns:
        One `Prediction` or `MaskPrediction` per image, in order.
    """
    run = as_run(run)
    inputs = data._read_inputs(images, run.preprocessing)
    if isinstance(run._task, Segmentation):
        return list(_masks(run, inputs, None if out is None else local_path(out)))
    if out is not None:
        raise InputError("out is for the masks of a segmentation run. This run gives labels.")
    predictions, names = [], run.class_names
    for path, row in zip(inputs.paths, outputs_of(run, inputs, "activations"), strict=True):
        order, found = np.argsort(-row, kind="stable"), found_classes(run, row)
        predictions.append(
            Prediction(
                path=path,
                label=names[order[0]],
                labels=tuple(names[k] for k in order if found[k]),
                activations=dict(zip(names, row.tolist(), strict=True)),
            )
        )
    return predictions


def found_classes(run: Run, activations: np.ndarray) -> np.ndarray:
    """Mark the classes that are answered when the number of labels is not known."""
    count = run._data["labels_per_image"]
    return top_classes(activations, np.ones(count)) if count else activations > 0.5


def _masks(run: Run, inputs: data._Inputs, out: Path | None) -> Iterator[MaskPrediction]:
    stems = [str(k) if path is None else path.stem for k, path in enumerate(inputs.paths)]
    counts = collections.Counter(stem.casefold() for stem in stems)
    stems = [x if counts[x.casefold()] == 1 else f"{x}-{k}" for k, x in enumerate(stems, 1)]
    for k, scores in enumerate(outputs_of(run, inputs, "activations")):
        # The scores are enlarged, not the classes, so that edges are smooth and never blended.
        size, ids, best = list(inputs.size(k)[::-1]), np.uint8(0), -np.inf
        for class_id, plane in enumerate(np.moveaxis(scores, -1, 0)):
            plane = np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR))
            ids, best = np.where(plane > best, class_id, ids), np.maximum(plane, best)  # type: ignore[assignment]
        mask, files = data._mask_image(np.asarray(ids), run._data["mask_values"]), []
        if out is not None:
            shown = Image.fromarray(np.uint8(255 * overlay(inputs.whole(k), np.asarray(ids))))
            for kind, picture in (("mask", mask), ("overlay", shown)):
                picture.save(content := io.BytesIO(), "PNG")
                files.append(out / f"{stems[k]}_{kind}.png")
                write_atomically(files[-1], content.getvalue())
        yield MaskPrediction(path=inputs.paths[k], mask=np.asarray(mask), files=files)


def embed(run: RunLike, images: Any, *, out: str | os.PathLike[str] | None = None) -> np.ndarray:
    """The poses of the class capsules, which describe an image in a few numbers.

    Args:
        run: A run, or its folder.
        images: As in `predict`.
        out: An `.npz` file to write, with `poses`, `class_names` and `paths`.

    Returns:
        The poses, `[images, classes, rows, columns]`.
    """
    run, path = as_run(run), None if out is None else local_path(out)
    if path is not None and path.exists() and not _holds_poses(path):
        raise InputError(f"{path} exists and holds no poses. Choose another file name.")
    example = jax.ShapeDtypeStruct((1, *run.preprocessing.input_shape), np.float32)
    output = jax.eval_shape(lambda model, x: model(x), run.model, example)
    if (
        not isinstance(output, nn.Capsules)
        or getattr(run.model, "_poses_are_logits", False)
        or isinstance(run._task, Segmentation)
    ):
        raise InputError(
            "This network has no class capsules for a whole image, so it has no poses."
        )
    inputs = data._read_inputs(images, run.preprocessing)
    poses = np.stack(list(outputs_of(run, inputs, "poses")))
    if path is not None:
        paths = [str(x or "") for x in inputs.paths]
        np.savez(content := io.BytesIO(), poses=poses, class_names=run.class_names, paths=paths)
        write_atomically(path, content.getvalue())
    return poses


def _holds_poses(path: Path) -> bool:
    return zipfile.is_zipfile(path) and (zipfile.Path(path) / "poses.npy").exists()
