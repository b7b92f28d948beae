"""What the loop asks of a task, and what the tasks share."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from capsjax._checks import InputError, at_least_float32
from capsjax.nn import Capsules

# A name, or a function of the model's output and the labels that gives one loss per example.
Loss = str | Callable[[Any, Array], Array]
# Changes images `[n, height, width, channels]` at random, alike on every call.
Change = Callable[[Array], Array]


class Batch(NamedTuple):
    """Examples. `parts` holds each label's own image, if the images are overlays."""

    images: Any
    labels: Any
    parts: Any = None


@dataclasses.dataclass(frozen=True)
class Objective:
    """What is minimised."""

    loss: Loss
    class_weights: tuple[float, ...] | None = None
    reconstruction_weight: float = 0.0


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """A task is hashable, because it is part of the compiled step."""

    classes: int
    objective: Objective
    multi_label: bool = False

    metric: ClassVar[str]  # The figure that each training step reports.
    selectable: ClassVar[tuple[str, ...]]  # Those that can pick the best checkpoint.
    losses: ClassVar[tuple[str, ...]]

    @abc.abstractmethod
    def augmented(self, batch: Batch, change: Change) -> Batch:
        """Change the images, and any targets that must follow them."""

    @abc.abstractmethod
    def score(self, activations: Array, labels: Array) -> Array:
        """`metric` for a batch."""

    @abc.abstractmethod
    def summarize(self, activations: Array, labels: Array) -> Array:
        """All that `metrics` needs of each example, which should be little."""

    @abc.abstractmethod
    def metrics(self, summaries: np.ndarray, labels: np.ndarray, wanted: str) -> dict[str, float]:
        """A split's figures by name: the usual ones, and `wanted`."""

    def verdict(self, summaries: np.ndarray, labels: np.ndarray, names: Any) -> list[str]:
        """Warnings about a finished network."""
        return []

    @abc.abstractmethod
    def _named_loss(self, model: Any, output: Any, labels: Array, progress: Array) -> Array: ...

    @abc.abstractmethod
    def _weights(self, labels: Array) -> Array: ...

    def loss(self, model: Any, output: Any, batch: Batch, progress: Array) -> Array:
        """One loss per example, when the share `progress` of the run is done."""
        if isinstance(loss := self.objective.loss, str):
            return self._named_loss(model, output, batch.labels, progress)
        values = jnp.asarray(loss(output, batch.labels), jnp.float32)
        if values.shape != batch.labels.shape[:1]:
            raise InputError(
                f"The loss must return one value per example, {batch.labels.shape[:1]}, but "
                f"returns the shape {values.shape}."
            )
        return values * self._weights(batch.labels)

    def activations(self, output: Any) -> Array:
        """Each class's score between 0 and 1."""
        if isinstance(output, Capsules):
            return at_least_float32(output.activations)
        return (jax.nn.sigmoid if self.multi_label else jax.nn.softmax)(at_least_float32(output))

    def logits(self, model: Any, output: Any) -> Array:
        """What cross-entropy takes: the model's logits, or those of its activations."""
        if not isinstance(output, Capsules):
            return at_least_float32(output)
        if getattr(model, "_poses_are_logits", False):
            return output.poses[..., 0, 0]
        return jax.scipy.special.logit(self.activations(output).clip(1e-6, 1 - 1e-6))

    def check_output(self, output: Any, labels: Mapping[str, int]) -> None:
        """Require scores with the named leading axes, and one for each class."""
        scores = output.activations if isinstance(output, Capsules) else output
        if getattr(scores, "shape", None) != (expected := (*labels.values(), self.classes)):
            raise InputError(
                f"The model must return logits, or nn.Capsules with activations, of shape "
                f"[{', '.join(labels)}, classes] = {expected}, but returns "
                f"{getattr(scores, 'shape', type(output).__name__)}."
            )
