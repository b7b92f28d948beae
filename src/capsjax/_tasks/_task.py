"""What the loop asks of a task, and what the tasks share."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from PIL import Image

from capsjax._checks import at_least_float32
from capsjax._errors import InputError
from capsjax._outputs import Outputs
from capsjax._text import Report, Table
from capsjax.data import Split
from capsjax.data._internal import Batch, Inputs
from capsjax.models._internal import has_logits_as_poses
from capsjax.nn import Capsules

# A name, or a function of the model's output and the labels that gives one loss per example.
Loss = str | Callable[[Any, Array], Array]
# Changes images `[n, height, width, channels]` at random, alike on every call.
Change = Callable[[Array], Array]
# Takes a function from indices to images, and a count. Yields each image's activations.
Scorer = Callable[[Callable[[np.ndarray], np.ndarray], int], Iterator[np.ndarray]]
ByClass = dict[str, float | None]


class Destination(NamedTuple):
    """A folder for a command's files."""

    folder: Path
    outputs: Outputs


@dataclasses.dataclass(frozen=True)
class Objective:
    """What is minimised, and which figure picks the best checkpoint."""

    loss: Loss
    class_weights: tuple[float, ...] | None = None
    reconstruction_weight: float = 0.0
    select_by: str = "loss"


def by_class(names: Sequence[str], values: Iterable[float]) -> ByClass:
    """Figures by name, with None for those that are undefined."""
    return {k: None if np.isnan(x) else float(x) for k, x in zip(names, values, strict=True)}


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """A task is hashable, because it is part of the compiled step."""

    targets: Any
    objective: Objective

    preset: ClassVar[str]  # The default, and the default with a backbone.
    backbone_preset: ClassVar[str]
    advice: ClassVar[str]  # For somebody who has chosen a preset of this task for other data.
    metric: ClassVar[str]  # The figure that each training step reports.
    weighted_metric: ClassVar[str]  # The one that picks a checkpoint under class weights.
    selectable: ClassVar[tuple[str, ...]]  # All that can pick one.
    losses: ClassVar[tuple[str, ...]]  # The first is the default.
    networks: ClassVar[str]  # The task whose networks it takes.
    unusable: ClassVar[tuple[str, ...]] = ()  # The settings that mean nothing to it.
    evaluation_files: ClassVar[tuple[str, ...]] = ("examples.csv",)
    writes_predictions: ClassVar[bool] = False
    assesses_apart: ClassVar[bool] = False  # Whether `assess` sees more than `summarize` does.

    @property
    def classes(self) -> int:
        """How many there are."""
        return len(self.targets.names)

    def rank(self, figures: Mapping[str, Any]) -> float:
        """The validation figure that picks the best checkpoint, signed so that higher is better."""
        value = figures.get(self.objective.select_by)
        if value is None:
            return -np.inf
        return -value if self.objective.select_by == "loss" else value

    @abc.abstractmethod
    def augmented(self, batch: Batch, change: Change) -> Batch:
        """Change the images, and any targets that must follow them."""

    @abc.abstractmethod
    def score(self, activations: Array, labels: Array) -> Array:
        """`metric` for a batch."""

    def summarize(self, activations: Array, labels: Array) -> Array:
        """All that `metrics` needs of each example, which should be little."""
        return activations

    def assess(self, score: Scorer, split: Split) -> np.ndarray:
        """The summaries of a split's examples, for the figures that are reported."""
        return np.stack(list(score(split.images, len(split))))

    @abc.abstractmethod
    def metrics(self, summaries: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        """A split's figures by name: the usual ones, and the one that picks a checkpoint."""

    @abc.abstractmethod
    def verdict(self, summaries: np.ndarray, labels: np.ndarray) -> list[str]:
        """Warnings about a finished network."""

    @abc.abstractmethod
    def headline(self, figures: Mapping[str, Any], examples: str) -> str:
        """The main figures of `metrics` in words, with some words on the examples."""

    @abc.abstractmethod
    def evaluation(
        self,
        summaries: np.ndarray,
        labels: np.ndarray,
        sources: Sequence[Any],
        out: Destination | None,
    ) -> Any:
        """What `evaluate` returns, after writing `evaluation_files`."""

    @abc.abstractmethod
    def report(self, evaluation: Any) -> Report:
        """That, for a terminal."""

    @abc.abstractmethod
    def predictions(self, score: Scorer, inputs: Inputs, out: Destination | None) -> Iterator[Any]:
        """What `predict` returns for each image."""

    @abc.abstractmethod
    def tabulate(self, predictions: Iterable[Any], scores: bool) -> Table:
        """Those, with a row each. `scores` asks for every class's."""

    def _refuse_scores(self, scores: bool) -> None:
        if scores:
            raise InputError("--scores is for a run that gives labels. This run does not.")

    def record(self, prediction: Any) -> dict[str, Any]:
        """One of them, for JSON."""
        return dataclasses.asdict(prediction)

    @abc.abstractmethod
    def examples(self, split: Split) -> Image.Image:
        """A picture of some examples and their targets."""

    @abc.abstractmethod
    def telling_rows(self, labels: np.ndarray) -> np.ndarray:
        """A few examples that show what a network does."""

    def exported(self, output: Any) -> dict[str, Array]:
        """What an export returns."""
        if isinstance(output, Capsules):
            return {"poses": at_least_float32(output.poses), "activations": output.activations}
        return {"activations": self.activations(output), "logits": output}

    def description(self) -> dict[str, Any]:
        """What the user of an export must know, beside the classes' names."""
        return {}

    def answers(self, images: Any, labels: Any, activations: np.ndarray) -> dict[str, Image.Image]:
        """Pictures of a network's answers by their files' names, if the task has any of its own."""
        return {}

    @abc.abstractmethod
    def _named_loss(self, model: Any, output: Any, labels: Array, progress: Array) -> Array: ...

    @abc.abstractmethod
    def _weights(self, labels: Array) -> Array: ...

    def loss(self, model: Any, output: Any, batch: Batch, progress: Array) -> Array:
        """One loss per example, when the share `progress` of the run is done."""
        return self.main_loss(model, output, batch, progress)

    def main_loss(self, model: Any, output: Any, batch: Batch, progress: Array) -> Array:
        """The named loss or the user's own, with nothing added."""
        loss = self.objective.loss
        if isinstance(loss, str):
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
        return self._of_logits(at_least_float32(output))

    def _of_logits(self, logits: Array) -> Array:
        return jax.nn.softmax(logits)

    def logits(self, model: Any, output: Any) -> Array:
        """What cross-entropy takes: the model's logits, or those of its activations."""
        if not isinstance(output, Capsules):
            return at_least_float32(output)
        if has_logits_as_poses(model):
            return output.poses[..., 0, 0]
        return jax.scipy.special.logit(self.activations(output).clip(1e-6, 1 - 1e-6))

    def check_output(self, output: Any, input_shape: Sequence[int]) -> None:
        """Require scores with the task's axes, for a batch of inputs of a shape."""
        scores = output.activations if isinstance(output, Capsules) else output
        is_dense = self.networks == "segmentation"
        expected = (*input_shape[: -1 if is_dense else 1], self.classes)
        if getattr(scores, "shape", None) != expected:
            raise InputError(
                f"The model must return logits, or nn.Capsules with activations, of shape "
                f"[batch, {'*grid, ' if is_dense else ''}classes] = {expected}, but returns "
                f"{getattr(scores, 'shape', type(output).__name__)}."
            )
