"""One label, or several, for each image."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array

from capsjax import losses
from capsjax._tasks._task import Batch, Change, Task
from capsjax._text import listed


def top_classes(activations: Any, labels: Any) -> Any:
    """Mark as many of the most active classes as each 0/1 row of labels has ones."""
    ranks = (-activations).argsort(-1, stable=True).argsort(-1)
    return ranks < labels.sum(-1, keepdims=True)


def _is_correct(activations: Any, labels: Any) -> Any:
    """Whether the label is the most active class, or the k labels are the k most active."""
    if labels.ndim < activations.ndim:
        return activations.argmax(-1) == labels
    return (top_classes(activations, labels) == (labels > 0)).all(-1)


def _one_hot(ids: np.ndarray, classes: int) -> np.ndarray:
    return ids[:, None] == np.arange(classes)


@dataclasses.dataclass(frozen=True)
class Measures:
    """A split's examples as right or wrong."""

    truth: np.ndarray  # [n, classes]
    predicted: np.ndarray  # Likewise: as many classes as each example has labels.
    scores: np.ndarray

    @property
    def accuracy(self) -> float:
        return float((self.truth == self.predicted).all(-1).mean())

    @property
    def recalls(self) -> np.ndarray:
        """Each class's; NaN for one with no examples."""
        totals = self.truth.sum(0)
        return (self.truth & self.predicted).sum(0) / np.where(totals, totals, np.nan)

    @property
    def balanced_accuracy(self) -> float:
        return float(np.nanmean(self.recalls)) if self.truth.any() else self.accuracy

    @property
    def baseline(self) -> float:
        """The accuracy of always answering the commonest classes."""
        counts = np.broadcast_to(self.truth.sum(0), self.truth.shape)
        return dataclasses.replace(self, predicted=top_classes(counts, self.truth)).accuracy

    @property
    def aurocs(self) -> np.ndarray:
        """Each class's against the rest; NaN for one that no example has, or all have."""
        from sklearn.metrics import roc_auc_score

        pairs = zip(self.truth.T, self.scores.T, strict=True)
        return np.array([roc_auc_score(y, x) if 0 < y.sum() < len(y) else np.nan for y, x in pairs])


def measure(activations: np.ndarray, labels: np.ndarray) -> Measures:
    """Compare activations `[n, classes]` with class ids or 0/1 rows."""
    classes = activations.shape[-1]
    if labels.ndim == 2:
        return Measures(labels > 0, top_classes(activations, labels), activations)
    truth, predicted = (_one_hot(x, classes) for x in (labels, activations.argmax(-1)))
    return Measures(truth, predicted, activations)


class Classification(Task):
    """Labels are class ids `[n]`, or 0/1 `[n, classes]`."""

    metric = "accuracy"
    selectable = ("accuracy", "balanced_accuracy", "auroc", "loss")
    losses = ("margin", "spread", "cross-entropy")

    def augmented(self, batch: Batch, change: Change) -> Batch:
        parts = None if batch.parts is None else jax.vmap(change, 1, 1)(batch.parts)
        return Batch(change(batch.images), batch.labels, parts)

    def loss(self, model: Any, output: Any, batch: Batch, progress: Array) -> Array:
        values = super().loss(model, output, batch, progress)
        if not (weight := self.objective.reconstruction_weight):
            return values
        if batch.parts is None:
            drawn = model.decoder(output, batch.labels)
            return values + weight * losses.reconstruction_loss(drawn, batch.images)
        drawn = model.decoder.each(output, lax.top_k(batch.labels, batch.parts.shape[1])[1])
        return values + weight * losses.reconstruction_loss(drawn, batch.parts).mean(-1)

    def _named_loss(self, model: Any, output: Any, labels: Array, progress: Array) -> Array:
        if self.objective.loss == "margin":
            values = losses.margin_loss(self.activations(output), labels)
        elif self.objective.loss == "spread":
            margin = losses.spread_margin(progress, 1)
            values = losses.spread_loss(self.activations(output), labels, margin)
        elif self.multi_label:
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
        if not self.multi_label:
            return weights[labels]
        counts = (labels := labels.astype(jnp.float32)).sum(-1)
        return jnp.where(counts > 0, labels @ weights / jnp.maximum(counts, 1), 1)

    def score(self, activations: Array, labels: Array) -> Array:
        return _is_correct(activations, labels).mean(dtype=jnp.float32)

    def summarize(self, activations: Array, labels: Array) -> Array:
        return activations

    def metrics(self, summaries: np.ndarray, labels: np.ndarray, wanted: str) -> dict[str, float]:
        found = measure(summaries, labels)
        figures = {"accuracy": found.accuracy, "balanced_accuracy": found.balanced_accuracy}
        if wanted == "auroc":
            known = (aurocs := found.aurocs)[~np.isnan(aurocs)]
            figures["auroc"] = float(known.mean()) if known.size else 0.5
        return figures

    def verdict(self, summaries: np.ndarray, labels: np.ndarray, names: Any) -> list[str]:
        found, warnings = measure(summaries, labels), []
        if found.accuracy <= found.baseline:
            warnings.append(
                f"An accuracy of {found.accuracy:.2%} is no better than always answering the "
                f"commonest class, which gets {found.baseline:.2%}."
            )
        if never := [
            names[k] for k in np.flatnonzero(found.truth.any(0) & ~found.predicted.any(0))
        ]:
            warnings.append(
                f"These classes are never predicted: {listed(never)}. If they are rare, try "
                "--class-weights balanced and --select-by balanced_accuracy."
            )
        return warnings
