"""`predict` and `embed`: a network's answers and poses for new examples."""

import dataclasses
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
from capsjax._runs import (
    Run,
    RunLike,
    RunsLike,
    as_run,
    as_runs,
    is_pretrained,
    outputs_of,
    reading_of,
    spec_of,
)
from capsjax._tasks import Destination
from capsjax.data._augment import apply_model
from capsjax.data._inputs import Inputs, read_inputs
from capsjax.data._preprocessing import with_range
from capsjax.data._windows import Windows
from capsjax.models._classifier import has_logits_as_poses

_LIGHT_GROUND = 0.6


def inputs_for(run: Run, images: Any, pixel_range: Sequence[float] | None = None) -> Inputs:
    """New examples, read as the run's own were."""
    spec = spec_of(run)
    recipe = with_range(spec.preprocessing, pixel_range)
    if spec.data.migrated_from and recipe.is_array:  # Its own figures are of examples' middles.
        is_cut = recipe.tiles or spec.data.options.crop_size
        recipe = dataclasses.replace(recipe, windows=0 if is_cut else 1)
    inputs = read_inputs(images, reading_of(dataclasses.replace(spec, preprocessing=recipe)))
    if pixel_range is None and is_pretrained(run.path):
        for index, path in enumerate(inputs.paths):
            if np.median(inputs.loader(np.array([index]))) > _LIGHT_GROUND:
                raise InputError(
                    f"{path or f'Image {index}'} is mostly light, and this network knows light "
                    "digits on a dark ground. For dark digits, give --pixel-range 255 0; to take "
                    "it as it is, --pixel-range 0 255."
                )
    return inputs


def predict(
    run: RunsLike,
    images: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    pixel_range: Sequence[float] | None = None,
    scores: bool = False,
    windows: bool = False,
) -> list[Any]:
    """Classify or segment examples with the preprocessing and class names of a run's training.

    Args:
        run: A run, or its folder; or a cross-validation or its folder, for the folds' mean.
        images: A path or a list of paths, of image files or of folders to search; an array
            `[n, height, width]` or with channels first or last; or a list of single images. Signals
            and volumes have the training arrays' axes, and may be in .npy files or tables.
        out: For a run with masks, a folder for `NAME_mask.png` and `NAME_overlay.png`. By default
            nothing is written.
        pixel_range: The images' black and white, if they are not the training images'. For signals
            and volumes in other units, what the training data's lowest and highest values are in
            those.
        scores: For a run with masks, also give each pixel's probabilities.
        windows: Answer each window of a long signal or a large volume apart.

    Returns:
        One `Prediction`, `MaskPrediction` or `RegressionPrediction` per example, in order.
    """
    return list(each_prediction(as_runs(run), images, out, pixel_range, scores, windows))


def each_prediction(
    runs: Sequence[Run],
    images: Any,
    out: str | os.PathLike[str] | None,
    pixel_range: Sequence[float] | None,
    scores: bool,
    by_window: bool,
) -> Iterator[Any]:
    """`predict`, an example at a time."""
    task = spec_of(runs[0]).task()
    if out is not None and not task.writes_predictions:
        raise InputError("out is for the masks of a segmentation run. This run gives labels.")
    destination = None if out is None else Destination(local_path(out), outputs_of(runs))
    inputs = inputs_for(runs[0], images, pixel_range)
    if not by_window:
        return task.predictions(scorer(runs), inputs, destination, scores)
    if not inputs.loader.recipe.windows:
        raise InputError("--windows is for signals and volumes that have classes or numbers.")
    windows = Windows(inputs.loader, np.arange(len(inputs.paths)))
    paths = [inputs.paths[row] for row, _ in windows.places]
    found = task.predictions(scorer(runs), Inputs(inputs.loader, paths, windows.read), None, scores)
    return (
        dataclasses.replace(prediction, window=corner)
        for prediction, (_, corner) in zip(found, windows.places, strict=True)
    )


def embed(
    run: RunLike,
    images: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    pixel_range: Sequence[float] | None = None,
) -> np.ndarray:
    """The poses of the class capsules, which describe an image in a few numbers.

    Args:
        run: A run, or its folder.
        images: As in `predict`.
        out: An `.npz` file to write, with `poses`, `class_names` and `paths`.
        pixel_range: As in `predict`.

    Returns:
        The poses, `[images, classes, rows, columns]`.
    """
    run = as_run(run)
    path = None if out is None else local_path(out)
    outputs = outputs_of([run])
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
    inputs = inputs_for(run, images, pixel_range)
    poses = np.stack(list(scorer([run], "poses")(inputs.examples, len(inputs.paths))))
    if path is not None:
        paths = [str(x or "") for x in inputs.paths]
        content = io.BytesIO()
        np.savez(content, poses=poses, class_names=run.class_names, paths=paths)
        outputs.write(path, content.getvalue())
    return poses
