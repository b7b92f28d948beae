"""The figures of a segmentation, and the form in which `evaluate` and `predict` return them.

They follow from counts `[n, 3, classes]`: the pixels that are right, true and predicted.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from capsjax._tasks._task import BaseEvaluation, Figures, named_figures
from capsjax._text import PrintedTable, Report
from capsjax.data._crops import histogram
from capsjax.data._masks import Masks


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class MaskEvaluation(BaseEvaluation):
    """The overlap of predicted and true masks, at the masks' own resolution.

    Ignored pixels have no part in it. A figure of a class that is in no mask and no prediction is
    None, and the means leave it out.

    Its `interval` and `baselines` are those of `mean_dice`.

    Attributes:
        mean_dice: The mean of `dice` over the classes other than the background.
        mean_iou: Likewise.
        dice: Each class's, over all of the split's pixels.
        iou: Each class's intersection over union, likewise.
        image_dice: Each class's, as a mean over the images that have it or are predicted to.
        image_iou: Likewise.
        mean_image_dice: The mean of `image_dice` over the classes other than the background.
        mean_image_iou: Likewise.
        baseline_dice: The best `mean_dice` that one class for every pixel would get.
        baseline_iou: Likewise.
        background: The class that the means leave out, if there is one.
    """

    mean_dice: float | None
    mean_iou: float | None
    dice: Figures
    iou: Figures
    image_dice: Figures = dataclasses.field(default_factory=dict)
    image_iou: Figures = dataclasses.field(default_factory=dict)
    mean_image_dice: float | None = None
    mean_image_iou: float | None = None
    baseline_dice: float | None = None
    baseline_iou: float | None = None
    background: str | None = None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class MaskPrediction:
    """The mask that is predicted for one example.

    Attributes:
        path: The file; None for an array.
        mask: At the image's own size, in the values of the training masks.
        probabilities: With `scores=True`, each class's: `[*grid, classes]`.
        files: The mask, the overlay and any probabilities, if they were written.
    """

    path: Path | None
    mask: np.ndarray = dataclasses.field(repr=False)
    probabilities: np.ndarray | None = dataclasses.field(default=None, repr=False)
    files: Sequence[Path] = ()


def count(predicted: np.ndarray, truth: np.ndarray, classes: int) -> np.ndarray:
    """One image's right, true and predicted pixels, `[3, classes]`."""
    pairs = histogram(truth.astype(np.int32) * classes + predicted, (classes + 1) * classes)
    confusion = pairs.reshape(-1, classes)[:classes]
    return np.stack([confusion.diagonal(), confusion.sum(1), confusion.sum(0)])


def overlaps(counts: np.ndarray) -> np.ndarray:
    """Turn `[..., 3, classes]` into Dice and IoU, `[2, ..., classes]`; NaN where undefined."""
    both, true, predicted = np.moveaxis(np.asarray(counts, np.float64), -2, 0)
    total = np.where(true + predicted, true + predicted, np.nan)
    return np.stack([2 * both / total, both / (total - both)])


def _mean(values: np.ndarray, axis: int) -> np.ndarray:
    """The mean of the values that are not NaN."""
    known = np.isfinite(values).sum(axis)
    return np.nansum(values, axis) / np.where(known, known, np.nan)


def class_mean(values: np.ndarray, targets: Masks) -> np.ndarray:
    """The mean over the last axis, without the background class."""
    return _mean(values[..., np.arange(values.shape[-1]) != targets.background], -1)


def evaluation_of(counts: np.ndarray, targets: Masks) -> MaskEvaluation:
    """A split's Dice and IoU figures, from its examples' counts."""
    names = targets.names
    totals = counts.sum(0, dtype=np.float64)
    pooled = overlaps(totals)
    of_images = _mean(overlaps(counts), 1)
    true = totals[1]
    only = np.eye(len(names))
    constants = np.stack([only * true, np.broadcast_to(true, only.shape), only * true.sum()], 1)
    best = np.fmax.reduce(class_mean(overlaps(constants), targets), -1)
    means = (
        named_figures(("mean_dice", "mean_iou"), class_mean(pooled, targets))
        | named_figures(("mean_image_dice", "mean_image_iou"), class_mean(of_images, targets))
        | named_figures(("baseline_dice", "baseline_iou"), best)
    )
    each = zip(("dice", "iou", "image_dice", "image_iou"), (*pooled, *of_images), strict=True)
    figures: dict[str, Any] = means | {name: named_figures(names, values) for name, values in each}
    background = None if targets.background is None else names[targets.background]
    return MaskEvaluation(examples=len(counts), background=background, **figures)


def shown(value: float | None) -> str:
    """A figure in words."""
    return "undefined" if value is None else f"{value:.4f}"


def report_of(found: MaskEvaluation) -> Report:
    """The means, and each class's figures."""
    columns = (found.dice, found.iou, found.image_dice, found.image_iou)
    rows = [[name, *(shown(column[name]) for column in columns)] for name in found.dice]
    means = (found.mean_dice, found.mean_iou, found.mean_image_dice, found.mean_image_iou)
    background = found.background
    which = "over all classes" if background is None else f"without the background, {background}"
    return [
        f"Mean Dice {shown(found.mean_dice)} and IoU {shown(found.mean_iou)} on {found.examples:,} "
        f"examples, {which}.",
        f"The best constant answer gets {shown(found.baseline_dice)} and "
        f"{shown(found.baseline_iou)}.",
        PrintedTable(
            ["class", "Dice", "IoU", "Dice per example", "IoU per example"],
            [*rows, ["mean", *map(shown, means)]],
        ),
    ]
