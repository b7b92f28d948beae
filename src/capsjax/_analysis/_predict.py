"""What a network makes of new images."""

import io
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from capsjax import nn
from capsjax._analysis._forward import scorer
from capsjax._errors import InputError
from capsjax._files import local_path
from capsjax._runs import Run, RunLike, as_run, as_runs, outputs_of, spec_of
from capsjax._tasks import Destination
from capsjax.data._internal import apply_model, read_inputs
from capsjax.models._internal import has_logits_as_poses


def predict(
    run: RunLike | Any, images: Any, *, out: str | os.PathLike[str] | None = None
) -> list[Any]:
    """Classify or segment images with the preprocessing and class names of a run's training.

    Args:
        run: A run, or its folder; or a cross-validation or its folder, for the folds' mean.
        images: A path or a list of paths, of image files or of folders to search; an array
            `[n, height, width]` or with channels first or last; or a list of single images. Signals
            and volumes have the training arrays' axes, and may be in .npy files or tables.
        out: For a run with masks, a folder for `NAME_mask.png` and `NAME_overlay.png`. By default
            nothing is written.

    Returns:
        One `Prediction`, `MaskPrediction` or `RegressionPrediction` per example, in order.
    """
    return list(each_prediction(as_runs(run), images, out))


def each_prediction(
    runs: Sequence[Run], images: Any, out: str | os.PathLike[str] | None
) -> Iterator[Any]:
    """`predict`, an image at a time."""
    task = spec_of(runs[0]).task()
    if out is not None and not task.writes_predictions:
        raise InputError("out is for the masks of a segmentation run. This run gives labels.")
    destination = None if out is None else Destination(local_path(out), outputs_of(runs, "predict"))
    return task.predictions(scorer(runs), read_inputs(images, runs[0].preprocessing), destination)


def embed(run: RunLike, images: Any, *, out: str | os.PathLike[str] | None = None) -> np.ndarray:
    """The poses of the class capsules, which describe an image in a few numbers.

    Args:
        run: A run, or its folder.
        images: As in `predict`.
        out: An `.npz` file to write, with `poses`, `class_names` and `paths`.

    Returns:
        The poses, `[images, classes, rows, columns]`.
    """
    run = as_run(run)
    path = None if out is None else local_path(out)
    outputs = outputs_of([run], "embed")
    if path is not None:
        outputs.claim(path)
    example = jax.ShapeDtypeStruct((1, *run.preprocessing.input_shape), np.float32)
    output = jax.eval_shape(
        lambda model, x: apply_model(model, x, run.preprocessing), run.model, example
    )
    has_poses = isinstance(output, nn.Capsules) and not has_logits_as_poses(run.model)
    if not has_poses or output.activations.shape != (1, len(run.class_names)):
        raise InputError(
            "This network has no class capsules for a whole image, so it has no poses."
        )
    inputs = read_inputs(images, run.preprocessing)
    poses = np.stack(list(scorer([run], "poses")(inputs.reader(), len(inputs.paths))))
    if path is not None:
        paths = [str(x or "") for x in inputs.paths]
        content = io.BytesIO()
        np.savez(content, poses=poses, class_names=run.class_names, paths=paths)
        outputs.write(path, content.getvalue())
    return poses
