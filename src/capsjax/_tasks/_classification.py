"""One label, or several, for each image."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax
from jaxtyping import Array
from PIL import Image

from capsjax import _pictures as pictures
from capsjax import losses
from capsjax._tasks import _baselines as baselines
from capsjax._tasks._intervals import Interval, of_share
from capsjax._tasks._measures import (
    Evaluation,
    Measures,
    Prediction,
    answered,
    evaluation_of,
    one_hot,
    report_of,
)
from capsjax._tasks._pooling import find_background, strongest
from capsjax._tasks._task import Change, Destination, Figures, Output, Scorer, Task
from capsjax._text import PrintedTable, Report, listed
from capsjax.data import Preprocessing, Split
from capsjax.data._dataset import Batch
from capsjax.data._inputs import Inputs
from capsjax.data._labels import Labels

_SHOWN = 10


class Classification(Task):
    """Labels are class ids `[n]`, or 0/1 `[n, classes]`."""

    targets: Labels

    preset, backbone_preset = "demo", "backbone"
    networks = "classification"
    advice = "classifies images. With masks, use segcaps or unet, or backbone-masks."
    metric, weighted_metric = "accuracy", "balanced_accuracy"
    headline_metric = "accuracy"
    evaluation_files = ("examples.csv", "confusion.png", "roc.png")
    selectable = ("accuracy", "balanced_accuracy", "auroc", "loss")
    losses = ("cross-entropy", "margin", "spread")

    def augmented(self, batch: Batch, change: Change) -> Batch:
        parts = None if batch.parts is None else jax.vmap(change, 1, 1)(batch.parts)
        return Batch(change(batch.images), batch.labels, parts)

    def loss(self, model: Any, output: Output, batch: Batch, progress: Array) -> Array:
        values = self.main_loss(model, output, batch, progress)
        weight = self.objective.reconstruction_weight
        if not weight:
            return values
        if batch.parts is None:
            drawn = model.decoder(output, batch.labels)
            return values + weight * losses.reconstruction_loss(drawn, batch.images)
        drawn = model.decoder.each(output, lax.top_k(batch.labels, batch.parts.shape[1])[1])
        return values + weight * losses.reconstruction_loss(drawn, batch.parts).mean(-1)

    def _named_loss(
        self, model: nnx.Module, output: Output, labels: Array, progress: Array
    ) -> Array:
        if self.objective.loss == "margin":
            values = losses.margin_loss(self.activations(output), labels)
        elif self.objective.loss == "spread":
            margin = losses.spread_margin(progress, 1)
            values = losses.spread_loss(self.activations(output), labels, margin)
        elif self.targets.multi_label:
            values = optax.sigmoid_binary_cross_entropy(self.logits(model, output), labels).sum(-1)
        else:
            targets = jax.nn.one_hot(labels, self.classes)
            values = optax.softmax_cross_entropy(self.logits(model, output), targets)
        return values * self._weights(labels)

    def _weights(self, labels: Array) -> Array:
        """An example's weight is its class's, or the mean of its classes'."""
        if self.objective.class_weights is None:
            return jnp.ones(())
        weights = jnp.array(self.objective.class_weights, jnp.float32)
        if not self.targets.multi_label:
            return weights[labels]
        labels = labels.astype(jnp.float32)
        counts = labels.sum(-1)
        return jnp.where(counts > 0, labels @ weights / jnp.maximum(counts, 1), 1)

    def score(self, activations: Array, labels: Array) -> Array:
        if labels.ndim == 1:
            return (activations.argmax(-1) == labels).mean(dtype=jnp.float32)
        is_right = answered(activations, self._count(labels)) == (labels > 0)
        return is_right.all(-1).mean(dtype=jnp.float32)

    def pooled(self, output: Output, background: int | None = None) -> Output:
        return strongest(output, background)

    def background(self, train: Split, score: Callable[[Split], np.ndarray]) -> int | None:
        return None if self.targets.multi_label else find_background(train, score)

    def _count(self, labels: Any) -> Any:
        """How many classes are answered for the figures of training."""
        return labels.sum(-1, keepdims=True) if self.targets.tells_count else self.targets.per_image

    def _measure(self, activations: np.ndarray, labels: np.ndarray) -> Measures:
        truth = labels > 0 if labels.ndim == 2 else one_hot(labels, self.classes)
        return Measures(truth, answered(activations, self.targets.per_image), activations)

    def _of_logits(self, logits: Array) -> Array:
        return jax.nn.sigmoid(logits) if self.targets.multi_label else jax.nn.softmax(logits)

    def metrics(self, summaries: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        found = self._measure(summaries, labels)
        found = dataclasses.replace(found, predicted=answered(summaries, self._count(labels)))
        figures = {"accuracy": found.accuracy, "balanced_accuracy": found.balanced_accuracy}
        if self.objective.select_by == "auroc":
            aurocs = found.aurocs
            figures["auroc"] = 0.5 if np.isnan(aurocs).all() else float(np.nanmean(aurocs))
        return figures

    def interval(self, summaries: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> Interval:
        return of_share(self._measure(summaries, labels).is_right, groups)

    def baselines(self, train: Split, tested: Split, recipe: Preprocessing) -> Figures:
        labels = train.labels if train.labels.ndim == 2 else one_hot(train.labels, self.classes)
        rows, answers = baselines.answers(train, labels.astype(np.float32), tested, recipe)
        _, firsts, counts = np.unique(np.packbits(labels, -1), True, return_counts=True, axis=0)
        commonest = np.tile(labels[firsts[counts.argmax()]].astype(np.float32), (len(tested), 1))
        figures: Figures = {"constant": self._measure(commonest, tested.labels).accuracy}
        for name, scores in answers.items():
            figures[name] = self._measure(scores, tested.labels[rows]).accuracy
        return figures

    def shown(self, value: float | None) -> str:
        return "undefined" if value is None else f"{value:.1%}"

    def verdict(self, summaries: np.ndarray, labels: np.ndarray) -> list[str]:
        found = self._measure(summaries, labels)
        warnings = []
        if found.accuracy <= found.baseline:
            warnings.append(
                f"An accuracy of {found.accuracy:.2%} is no better than always answering the "
                f"commonest class, which gets {found.baseline:.2%}."
            )
        never = np.flatnonzero(found.truth.any(0) & ~found.predicted.any(0))
        if never.size:
            names = listed([self.targets.names[k] for k in never])
            warnings.append(f"These classes are never predicted: {names}. {self._remedy()}")
        return warnings

    def _remedy(self) -> str:
        if self.objective.class_weights is None:
            return "If they are rare, try --class-weights balanced."
        if self.objective.select_by == "accuracy":
            return "If they are rare, try --select-by balanced_accuracy."
        return "Train for longer, or add examples of them."

    def headline(self, figures: Mapping[str, Any], examples: str) -> str:
        balanced = figures.get("balanced_accuracy")
        aside = "" if balanced is None else f" (balanced {balanced:.2%})"
        return f"accuracy {figures['accuracy']:.2%}{examples}{aside}"

    def evaluation(
        self,
        summaries: np.ndarray,
        labels: np.ndarray,
        sources: Sequence[Path | int],
        out: Destination | None,
    ) -> Evaluation:
        names = self.targets.names
        found = self._measure(summaries, labels)
        figures = evaluation_of(found, names)
        if labels.shape == summaries.shape:
            figures = dataclasses.replace(figures, threshold_accuracy=figures.accuracy)
        if out is None:
            return figures
        table, confusion, roc = (out.folder / name for name in self.evaluation_files)
        named = (
            [";".join(names[k] for k in np.flatnonzero(row)) for row in x]
            for x in (found.truth, found.predicted)
        )
        header = ["file", "label", "predicted", *(f"score {name}" for name in names)]
        rows = zip(sources, *named, *summaries.T.round(6), strict=True)
        out.outputs.table(table, [header, *rows])
        out.outputs.picture(confusion, pictures.plot_confusion(figures.confusion, names))
        out.outputs.picture(roc, pictures.plot_roc(found.truth, summaries, found.aurocs, names))
        return dataclasses.replace(figures, files=[table, confusion, roc])

    def report(self, evaluation: Evaluation) -> Report:
        return report_of(evaluation)

    def predictions(
        self, score: Scorer, inputs: Inputs, out: Destination | None, scores: bool
    ) -> Iterator[Prediction]:
        names = self.targets.names
        for path, row in zip(inputs.paths, score(inputs.examples, len(inputs.paths)), strict=True):
            order = np.argsort(-row, kind="stable")
            found = answered(row, self.targets.per_image)
            yield Prediction(
                path=path,
                label=names[order[0]],
                labels=tuple(names[k] for k in order if found[k]),
                activations=dict(zip(names, row.tolist(), strict=True)),
            )

    def tabulate(self, predictions: Iterable[Prediction], scores: bool) -> PrintedTable:
        names = self.targets.names if scores else ()
        rows = (
            [x.path, ";".join(x.labels), *(f"{x.activations[k]:.4f}" for k in (x.label, *names))]
            for x in predictions
        )
        return PrintedTable(
            ["path", "label", "activation", *(f"score {name}" for name in names)], rows, 2
        )

    def examples(self, split: Split) -> Image.Image:
        truth = split.labels if self.targets.multi_label else one_hot(split.labels, self.classes)
        return pictures.plot_examples(split, truth, self.targets.names)

    def description(self) -> dict[str, Any]:
        return super().description() | {"multi_label": self.targets.multi_label}

    def telling_rows(self, labels: np.ndarray) -> np.ndarray:
        return np.sort(np.unique(labels, axis=0, return_index=True)[1])[:_SHOWN]
