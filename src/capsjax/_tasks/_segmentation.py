"""A class for each pixel."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from capsjax._tasks._task import Batch, Change, Task
from capsjax._text import listed


def overlaps(summaries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each class's Dice and IoU over all pixels; NaN for one that is in no mask or prediction."""
    both, true, predicted = summaries.sum(0, dtype=np.float64)
    total = np.where(true + predicted, true + predicted, np.nan)
    return 2 * both / total, both / (total - both)


class Segmentation(Task):
    """Labels are class ids `[n, height, width]`. Means leave out class 0, the background."""

    metric = "dice"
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

    def summarize(self, activations: Array, labels: Array) -> Array:
        """`[n, 3, classes]`: the pixels that are right, those in the mask and those predicted."""
        truth, predicted = self._one_hot(labels), self._one_hot(activations.argmax(-1))
        return jnp.stack([x.sum((1, 2)) for x in (truth * predicted, truth, predicted)], 1)

    def score(self, activations: Array, labels: Array) -> Array:
        both, true, predicted = self.summarize(activations, labels).sum(0)[:, 1:]
        return ((2 * both + 1e-6) / (true + predicted + 1e-6)).mean()

    def metrics(self, summaries: np.ndarray, labels: np.ndarray, wanted: str) -> dict[str, float]:
        known = [x[1:][~np.isnan(x[1:])] for x in overlaps(summaries)]
        dice, iou = (float(x.mean()) if x.size else 1.0 for x in known)
        return {"dice": dice, "iou": iou}

    def verdict(self, summaries: np.ndarray, labels: np.ndarray, names: Any) -> list[str]:
        _, true, predicted = summaries.sum(0) > 0
        never = [names[k] for k in np.flatnonzero(true & ~predicted)]
        return [f"These classes are never predicted: {listed(never)}."] * bool(never)
