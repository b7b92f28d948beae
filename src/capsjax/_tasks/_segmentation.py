"""A class for each pixel."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array
from PIL import Image

from capsjax import _pictures as pictures
from capsjax._tasks import _baselines as baselines
from capsjax._tasks._mask_files import MaskWriter
from capsjax._tasks._overlaps import (
    MaskEvaluation,
    MaskPrediction,
    class_mean,
    count,
    evaluation_of,
    overlaps,
    report_of,
    shown,
)
from capsjax._tasks._task import Change, Destination, Figures, Output, Scorer, Task
from capsjax._tasks._tiles import TILE_OVERLAP, classes_of
from capsjax._text import PrintedTable, Report, listed
from capsjax.data import Preprocessing, Split
from capsjax.data._dataset import Batch, whole_masks_of
from capsjax.data._inputs import Inputs
from capsjax.data._masks import Masks

_FILES = ("mask", "overlay", "probabilities")


class Segmentation(Task):
    """Labels are class ids `[n, *grid]`. The number of classes marks an ignored pixel."""

    targets: Masks

    preset, backbone_preset = "segcaps", "backbone-masks"
    advice = "segments images. Name their --masks."
    networks = "segmentation"
    writes_predictions = assesses_apart = True
    metric = weighted_metric = headline_metric = "dice"
    selectable = ("dice", "loss")
    losses = ("dice", "cross-entropy")

    @property
    def _is_counted(self) -> np.ndarray:
        """Which classes the means are over."""
        return np.arange(self.classes) != self.targets.background

    def augmented(self, batch: Batch, change: Change) -> Batch:
        # A user's own loss need not know of ignored pixels, unless the masks have some.
        knows_ignored = isinstance(self.objective.loss, str) or self.targets.ignored is not None
        is_ignored = self.targets.ignores_outside and knows_ignored
        outside = self.classes if is_ignored else self.targets.background or 0
        moved = change(batch.labels[..., None].astype(jnp.int32) + 1)[..., 0]
        return Batch(change(batch.images), jnp.where(moved > 0, moved - 1, outside))

    def _named_loss(
        self, model: nnx.Module, output: Output, labels: Array, progress: Array
    ) -> Array:
        """Cross-entropy; `dice` adds 1 less the soft Dice, in which a small class counts fully."""
        truth = self._one_hot(labels)
        logs = jax.nn.log_softmax(self.logits(model, output)).reshape(truth.shape)
        weights = jnp.array(self.objective.class_weights or (1.0,) * self.classes, jnp.float32)
        values = -((truth * logs).sum(1) @ weights) / jnp.maximum(truth.sum((1, 2)), 1)
        if self.objective.loss == "cross-entropy":
            return values
        shares = jnp.exp(logs) * truth.sum(-1, keepdims=True)
        dice = (2 * (shares * truth).sum(1) + 1) / ((shares + truth).sum(1) + 1)
        return values + 1 - dice.mean(-1, where=self._is_counted[None])

    def _weights(self, labels: Array) -> Array:
        if self.objective.class_weights is None:
            return jnp.ones(())
        return self._one_hot(labels).mean(1) @ jnp.array(self.objective.class_weights)

    def _one_hot(self, ids: Array) -> Array:
        """`[n, pixels, classes]`."""
        return jax.nn.one_hot(
            ids.reshape(len(ids), -1).astype(jnp.int32), self.classes, dtype=jnp.float32
        )

    def summarize(self, activations: Array, labels: Array) -> Array:
        """`[n, 3, classes]`: the pixels that are right, those in the mask and those predicted."""
        truth = self._one_hot(labels)
        predicted = self._one_hot(activations.argmax(-1)) * truth.sum(-1, keepdims=True)
        return jnp.stack([x.sum(1) for x in (truth * predicted, truth, predicted)], 1)

    def score(self, activations: Array, labels: Array) -> Array:
        """The mean Dice of the classes that a batch has or is predicted to; 0 if there are none."""
        both, true, predicted = self.summarize(activations, labels).sum(0)
        is_defined = self._is_counted & (true + predicted > 0)
        dice = 2 * both / jnp.maximum(true + predicted, 1)
        return dice.sum(where=is_defined) / jnp.maximum(is_defined.sum(), 1).astype(dice.dtype)

    def assess(self, score: Scorer, split: Split) -> np.ndarray:
        wholes = whole_masks_of(split)
        rows = wholes.rows.tolist()
        found = classes_of(score, wholes.crops.loader, rows)
        pairs = zip(found, map(wholes.crops.mask, rows), strict=True)
        return np.stack([count(pixels.ids, mask, self.classes) for pixels, mask in pairs])

    def metrics(self, summaries: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        found = evaluation_of(summaries, self.targets)
        return {
            "dice": found.mean_dice,
            "iou": found.mean_iou,
            "baseline_dice": found.baseline_dice,
        }

    def baselines(self, train: Split, tested: Split, recipe: Preprocessing) -> Figures:
        values, truth = baselines.pixels(tested, self.classes)
        answers = baselines.pixel_answers(*baselines.pixels(train, self.classes), values)
        counts = whole_masks_of(tested).counts[:, None, :-1].repeat(3, 1)
        return {"constant": evaluation_of(counts, self.targets).baseline_dice} | {
            name: evaluation_of(count(x, truth, self.classes)[None], self.targets).mean_dice
            for name, x in answers.items()
        }

    def verdict(self, summaries: np.ndarray, labels: np.ndarray) -> list[str]:
        found = evaluation_of(summaries, self.targets)
        warnings = []
        _, true, predicted = summaries.sum(0) > 0
        if not (true & self._is_counted).any():
            warnings.append(
                "The held-out masks hold nothing but background, so their Dice says nothing."
            )
        elif (found.mean_dice or 0) <= (found.baseline_dice or 0):
            warnings.append(
                f"A mean Dice of {shown(found.mean_dice)} is no better than answering one class "
                f"for every pixel, which gets {shown(found.baseline_dice)}."
            )
        never = [self.targets.names[k] for k in np.flatnonzero(true & ~predicted)]
        if never:
            warnings.append(f"These classes are never predicted: {listed(never)}.")
        return warnings

    def headline(self, figures: Mapping[str, Any], examples: str) -> str:
        baseline = figures.get("baseline_dice")
        aside = "" if baseline is None else f", the best constant answer's Dice {baseline:.4f}"
        return f"Dice {shown(figures['dice'])}{examples} (IoU {shown(figures.get('iou'))}{aside})"

    def evaluation(
        self,
        summaries: np.ndarray,
        labels: np.ndarray,
        sources: Sequence[Path | int],
        out: Destination | None,
    ) -> MaskEvaluation:
        found = evaluation_of(summaries, self.targets)
        if out is None:
            return found
        each = overlaps(summaries)
        headings = (f"{kind} {name}" for kind in ("dice", "iou") for name in self.targets.names)
        header = ["file", *headings, "mean dice", "mean iou"]
        figures = np.column_stack([*each, *class_mean(each, self.targets)]).round(6)
        rows = (
            [source, *("" if np.isnan(x) else x for x in row)]
            for source, row in zip(sources, figures, strict=True)
        )
        table = out.outputs.table(out.folder / "examples.csv", [header, *rows])
        return dataclasses.replace(found, files=[table])

    def report(self, evaluation: MaskEvaluation) -> Report:
        return report_of(evaluation)

    def predictions(
        self, score: Scorer, inputs: Inputs, out: Destination | None, scores: bool
    ) -> Iterator[MaskPrediction]:
        files = MaskWriter(inputs, self.targets, out, scores)
        found = classes_of(score, inputs.loader, range(len(inputs.paths)), keeps_scores=scores)
        return map(files.prediction, range(len(inputs.paths)), found)

    def tabulate(self, predictions: Iterable[MaskPrediction], scores: bool) -> PrintedTable:
        header = ["path", *(_FILES if scores else _FILES[:2])]
        return PrintedTable(header, ([x.path, *x.files] for x in predictions), len(header))

    def record(self, prediction: MaskPrediction) -> dict[str, Any]:
        return {"path": prediction.path, **dict(zip(_FILES, prediction.files, strict=False))}

    def examples(self, split: Split) -> Image.Image:
        rows = np.unique(np.linspace(0, len(split) - 1, 8, dtype=int))
        return pictures.plot_masks(split.images(rows), {"mask": split.labels[rows]}, self.targets)

    def telling_rows(self, labels: np.ndarray) -> np.ndarray:
        return np.arange(min(len(labels), 6))

    def description(self) -> dict[str, Any]:
        return {
            "mask_values": {
                name: getattr(self.targets, name)
                for name in ("names", "values", "palette", "background", "ignored")
            },
            "overlap": TILE_OVERLAP,
        }

    def answers(
        self, images: np.ndarray | Array, labels: np.ndarray | None, activations: np.ndarray
    ) -> dict[str, Image.Image]:
        masks = {} if labels is None else {"true": labels}
        masks["predicted"] = activations.argmax(-1)
        return {"masks.png": pictures.plot_masks(np.asarray(images), masks, self.targets)}
