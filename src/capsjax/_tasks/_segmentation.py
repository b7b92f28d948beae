"""A class for each pixel."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from PIL import Image

from capsjax import _pictures as pictures
from capsjax._checks import InputError
from capsjax._outputs import distinct_names
from capsjax._tasks._task import ByClass, Change, Destination, Scorer, Task, by_class
from capsjax._text import Report, Table, listed
from capsjax.data import Split
from capsjax.data._internal import Batch, Inputs


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class MaskEvaluation:
    """The overlap of predicted and true masks, over all of a split's pixels at the run's size.

    Attributes:
        mean_dice: The mean over the classes other than the background, which is the first.
        mean_iou: Likewise.
        examples: How many images there are.
        dice: Each class's; None for one that is in no mask and no prediction.
        iou: Each class's intersection over union.
        files: What was written to `out`.
        notes: Why the figures may flatter the network, such as examples that it was trained on.
    """

    mean_dice: float
    mean_iou: float
    examples: int
    dice: ByClass
    iou: ByClass
    files: Sequence[Path] = ()
    notes: Sequence[str] = ()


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


def overlaps(summaries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each class's Dice and IoU over all pixels; NaN for one that is in no mask or prediction."""
    both, true, predicted = summaries.sum(0, dtype=np.float64)
    total = np.where(true + predicted, true + predicted, np.nan)
    return 2 * both / total, both / (total - both)


class Segmentation(Task):
    """Labels are class ids `[n, height, width]`. Means leave out class 0, the background."""

    preset = "segcaps"
    advice = "segments images. Name their --masks."
    axes = ("batch", "height", "width")
    writes_predictions = True
    metric = weighted_metric = "dice"
    selectable = ("dice", "loss")
    losses = ("dice", "cross-entropy")

    def augmented(self, batch: Batch, change: Change) -> Batch:
        masks = change(batch.labels[..., None].astype(jnp.int32))
        return Batch(change(batch.images), masks[..., 0])

    def _named_loss(self, model: Any, output: Any, labels: Array, progress: Array) -> Array:
        """Cross-entropy; `dice` adds 1 less the soft Dice, in which a small class counts fully."""
        logs, truth = jax.nn.log_softmax(self.logits(model, output)), self._one_hot(labels)
        weights = jnp.array(self.objective.class_weights or (1.0,) * self.classes, jnp.float32)
        values = -(truth * logs).mean((1, 2)) @ weights
        if self.objective.loss == "cross-entropy":
            return values
        shares = jnp.exp(logs)
        dice = (2 * (shares * truth).sum((1, 2)) + 1) / ((shares + truth).sum((1, 2)) + 1)
        return values + 1 - dice[:, 1:].mean(-1)

    def _weights(self, labels: Array) -> Array:
        if self.objective.class_weights is None:
            return jnp.ones(())
        return self._one_hot(labels).mean((1, 2)) @ jnp.array(self.objective.class_weights)

    def _one_hot(self, ids: Array) -> Array:
        return jax.nn.one_hot(ids.astype(jnp.int32), self.classes, dtype=jnp.float32)

    def summarize(self, activations: Any, labels: Any) -> Array:
        """`[n, 3, classes]`: the pixels that are right, those in the mask and those predicted."""
        truth, predicted = self._one_hot(labels), self._one_hot(activations.argmax(-1))
        return jnp.stack([x.sum((1, 2)) for x in (truth * predicted, truth, predicted)], 1)

    def score(self, activations: Array, labels: Array) -> Array:
        both, true, predicted = self.summarize(activations, labels).sum(0)[:, 1:]
        return ((2 * both + 1e-6) / (true + predicted + 1e-6)).mean()

    def assess(self, score: Scorer, split: Split) -> np.ndarray:
        pairs = zip(score(split.images, len(split)), split.labels, strict=True)
        return np.concatenate([self.summarize(x[None], mask[None]) for x, mask in pairs])

    def metrics(self, summaries: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        known = [x[1:][~np.isnan(x[1:])] for x in overlaps(summaries)]
        dice, iou = (float(x.mean()) if x.size else 1.0 for x in known)
        return {"dice": dice, "iou": iou}

    def verdict(self, summaries: np.ndarray, labels: np.ndarray) -> list[str]:
        _, true, predicted = summaries.sum(0) > 0
        never = [self.targets.names[k] for k in np.flatnonzero(true & ~predicted)]
        return [f"These classes are never predicted: {listed(never)}."] if never else []

    def headline(self, figures: Mapping[str, Any], examples: str) -> str:
        return f"Dice {figures['dice']:.4f}{examples}"

    def evaluation(
        self,
        summaries: np.ndarray,
        labels: np.ndarray,
        sources: Sequence[Any],
        out: Destination | None,
    ) -> MaskEvaluation:
        names, files = self.targets.names, []
        if out is not None:
            rows = [["file", *(f"dice {name}" for name in names)]]
            for source, counts in zip(sources, summaries, strict=True):
                dice = overlaps(counts[None])[0].round(6)
                rows.append([source, *("" if np.isnan(x) else x for x in dice)])
            files.append(out.outputs.table(out.folder / "examples.csv", rows))
        means, (dice, iou) = self.metrics(summaries, labels), overlaps(summaries)
        return MaskEvaluation(
            mean_dice=means["dice"],
            mean_iou=means["iou"],
            examples=len(sources),
            dice=by_class(names, dice),
            iou=by_class(names, iou),
            files=files,
        )

    def report(self, evaluation: MaskEvaluation) -> Report:
        columns = (evaluation.dice, evaluation.iou)
        rows = (
            [name, *("-" if x[name] is None else f"{x[name]:.4f}" for x in columns)]
            for name in evaluation.dice
        )
        return [
            f"Mean Dice {evaluation.mean_dice:.4f} and IoU {evaluation.mean_iou:.4f} on "
            f"{evaluation.examples:,} images, without the background.",
            Table(["class", "Dice", "IoU"], rows),
        ]

    def predictions(
        self, score: Scorer, inputs: Inputs, out: Destination | None
    ) -> Iterator[MaskPrediction]:
        stems = [str(k) if path is None else path.stem for k, path in enumerate(inputs.paths)]
        files: list[list[Path]] = [[] for _ in stems]
        if out is not None:
            kinds = ("mask", "overlay")
            files = [
                [out.folder / f"{x}_{kind}.png" for kind in kinds] for x in distinct_names(stems)
            ]
            out.outputs.claim(*(path for pair in files for path in pair))
        for k, scores in enumerate(score(inputs.reader(), len(stems))):
            ids = _enlarged_classes(scores, inputs.size(k))
            mask = self.targets.picture(ids)
            if out is not None:
                shown = np.uint8(255 * pictures.overlay(inputs.whole(k), ids))
                out.outputs.picture(files[k][0], mask)
                out.outputs.picture(files[k][1], Image.fromarray(shown))
            yield MaskPrediction(path=inputs.paths[k], mask=np.asarray(mask), files=files[k])

    def tabulate(self, predictions: Iterable[MaskPrediction], scores: bool) -> Table:
        if scores:
            raise InputError("--scores is for a run that gives labels. This run writes masks.")
        return Table(["path", "mask", "overlay"], ([x.path, *x.files] for x in predictions), 2)

    def record(self, prediction: MaskPrediction) -> dict[str, Any]:
        mask, overlay = prediction.files
        return {"path": prediction.path, "mask": mask, "overlay": overlay}

    def examples(self, split: Split) -> Image.Image:
        rows = np.unique(np.linspace(0, len(split) - 1, 8, dtype=int))
        return pictures.plot_masks(split.images(rows), {"mask": split.labels[rows]})

    def telling_rows(self, labels: np.ndarray) -> np.ndarray:
        return np.arange(min(len(labels), 6))

    def description(self) -> dict[str, Any]:
        return {
            "mask_values": {
                name: getattr(self.targets, name) for name in ("names", "values", "palette")
            }
        }

    def answers(self, images: Any, labels: Any, activations: np.ndarray) -> dict[str, Image.Image]:
        masks = {} if labels is None else {"true": labels}
        masks["predicted"] = activations.argmax(-1)
        return {"masks.png": pictures.plot_masks(np.asarray(images), masks)}


def _enlarged_classes(scores: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Enlarge the scores, not the classes, so that edges are smooth and never blended."""
    ids, best = np.zeros(size, np.uint8), np.full(size, -np.inf, np.float32)
    for class_id, plane in enumerate(np.moveaxis(scores, -1, 0)):
        plane = np.asarray(Image.fromarray(plane).resize([*size[::-1]], Image.Resampling.BILINEAR))
        ids[plane > best] = class_id
        np.maximum(plane, best, out=best)
    return ids
