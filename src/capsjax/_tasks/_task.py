"""The base class of the tasks."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array
from PIL import Image

from capsjax._checks import at_least_float32
from capsjax._errors import InputError
from capsjax._outputs import Outputs
from capsjax._tasks._baselines import NAMES
from capsjax._tasks._intervals import Interval, by_jackknife
from capsjax._tasks._pooling import averaged
from capsjax._text import PrintedTable, Report
from capsjax.data import Preprocessing, Split
from capsjax.data._dataset import Batch, windows_of
from capsjax.data._inputs import Inputs
from capsjax.data._targets import Targets
from capsjax.data._windows import WINDOW_OVERLAP, Windows
from capsjax.models._classifier import has_logits_as_poses
from capsjax.nn import Capsules

# What a network returns: class capsules, or else logits or numbers.
Output = Capsules | Array

# A name, or a function of the model's output and the labels that gives one loss per example.
Loss = str | Callable[[Any, Array], Array]
# Changes images `[n, height, width, channels]` at random, alike on every call.
Change = Callable[[Array], Array]
# A function from indices to examples, or the windows that cover them.
Examples = Callable[[np.ndarray], np.ndarray] | Windows
# Takes those and their count. Yields each example's activations.
Scorer = Callable[[Examples, int], Iterator[np.ndarray]]
Figures = dict[str, float | None]


class Destination(NamedTuple):
    """A folder for a command's files."""

    folder: Path
    outputs: Outputs


@dataclasses.dataclass(frozen=True)
class Objective:
    """The loss, and the metric that picks the best checkpoint."""

    loss: Loss
    class_weights: tuple[float, ...] | None = None
    reconstruction_weight: float = 0.0
    select_by: str = "loss"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class BaseEvaluation:
    """What `evaluate` returns for any task.

    Attributes:
        examples: How many were measured.
        interval: The 95% confidence interval of the headline figure, by groups if there are any.
        groups: How many groups there are.
        baselines: The baselines of `result.json`, on these examples. They need the training data.
        files: What was written to `out`.
        notes: Why the figures may flatter the network, such as examples that it was trained on.
    """

    examples: int
    interval: Interval | None = None
    groups: int | None = None
    baselines: Figures = dataclasses.field(default_factory=dict)
    files: Sequence[Path] = ()
    notes: Sequence[str] = ()


def named_figures(names: Sequence[str], values: Iterable[float]) -> Figures:
    """Figures by name, with None for those that are undefined."""
    return {k: None if np.isnan(x) else float(x) for k, x in zip(names, values, strict=True)}


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """A task's loss, metrics and outputs. It is hashable, since the compiled step depends on it."""

    targets: Targets
    objective: Objective

    preset: ClassVar[str]  # The default, and the default with a backbone.
    backbone_preset: ClassVar[str]
    advice: ClassVar[str]  # For somebody who has chosen a preset of this task for other data.
    metric: ClassVar[str]  # The figure that each training step reports.
    headline_metric: ClassVar[str]  # The one that has an interval and baselines.
    is_error: ClassVar[bool] = False  # Whether that is better when it is lower.
    weighted_metric: ClassVar[str]  # The one that picks a checkpoint under class weights.
    selectable: ClassVar[tuple[str, ...]]  # All that can pick one.
    losses: ClassVar[tuple[str, ...]]  # The first is the default.
    networks: ClassVar[str]  # The task whose networks it takes.
    defaults: ClassVar[Mapping[str, Any]] = {}  # Its own, in place of a preset's.
    unusable: ClassVar[tuple[str, ...]] = ()  # The settings that mean nothing to it.
    evaluation_files: ClassVar[tuple[str, ...]] = ("examples.csv",)
    writes_predictions: ClassVar[bool] = False
    assesses_apart: ClassVar[bool] = False  # Whether `assess` sees more than `summarize` does.

    @property
    def classes(self) -> int:
        """The number of classes or targets."""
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

    def pooled(self, output: Output, background: int | None = None) -> Output:
        """The model's output for whole examples, from that for `[n, windows]` of them."""
        return averaged(output)

    def background(self, train: Split, score: Callable[[Split], np.ndarray]) -> int | None:
        """A class that any other answer of an example's windows overrules."""
        return None

    def summarize(self, activations: Array, labels: Array) -> Array:
        """All that `metrics` needs of each example, which should be little."""
        return activations

    def assess(self, score: Scorer, split: Split) -> np.ndarray:
        """The summaries of a split's examples, for the figures that are reported."""
        return np.stack(list(score(windows_of(split) or split.images, len(split))))

    @abc.abstractmethod
    def metrics(self, summaries: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        """A split's figures by name: the usual ones, and the one that picks a checkpoint."""

    def interval(
        self, summaries: np.ndarray, labels: np.ndarray, groups: np.ndarray
    ) -> Interval | None:
        """The 95% interval of `headline_metric`. Examples of one group are not independent."""

        def figure(rows: np.ndarray) -> float | None:
            own = labels if self.assesses_apart else labels[rows]  # Masks are not copied.
            return self.metrics(summaries[rows], own)[self.headline_metric]

        return by_jackknife(figure, groups, np.inf if self.is_error else 1)

    @abc.abstractmethod
    def baselines(self, train: Split, tested: Split, recipe: Preprocessing) -> Figures:
        """The `headline_metric` of a constant, the nearest neighbour and a linear model."""

    def shown(self, value: float | None) -> str:
        """A value of `headline_metric` in words."""
        return "undefined" if value is None else f"{value:.4g}"

    def beside(
        self, interval: Sequence[float] | None, groups: int | None, baselines: Figures
    ) -> list[str]:
        """The lines that follow a headline."""
        by = f", by {groups:,} group(s)" if groups else ""
        lines = [f"There are too few examples{' or groups' if groups else ''} for an interval."]
        if interval:
            lines = [f"95% interval{by}: {self.shown(interval[0])} to {self.shown(interval[1])}."]
        figures = ", ".join(f"{NAMES[name]} gets {self.shown(x)}" for name, x in baselines.items())
        return [*lines, f"On the same splits, {figures}."] if baselines else lines

    def beaten(self, value: float | None, baselines: Figures) -> list[str]:
        """A warning for each baseline that wins."""
        return [
            f"{NAMES[name].capitalize()} beats this network: {self.headline_metric} "
            f"{self.shown(x)} against {self.shown(value)}."
            for name, x in baselines.items()
            if x is not None and value is not None
            if (x < value if self.is_error else x > value)
        ]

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
        sources: Sequence[Path | int],
        out: Destination | None,
    ) -> BaseEvaluation:
        """What `evaluate` returns, after writing `evaluation_files`."""

    @abc.abstractmethod
    def report(self, evaluation: Any) -> Report:
        """An evaluation as lines and tables for a terminal."""

    @abc.abstractmethod
    def predictions(
        self, score: Scorer, inputs: Inputs, out: Destination | None, scores: bool
    ) -> Iterator[Any]:
        """What `predict` returns for each example. `scores` asks for every class's."""

    @abc.abstractmethod
    def tabulate(self, predictions: Iterable[Any], scores: bool) -> PrintedTable:
        """Predictions as a table, with a row each."""

    def record(self, prediction: Any) -> dict[str, Any]:
        """One prediction as a dictionary for JSON."""
        fields = dataclasses.asdict(prediction)
        return {name: x for name, x in fields.items() if name != "window" or x is not None}

    @abc.abstractmethod
    def examples(self, split: Split) -> Image.Image:
        """A picture of some examples and their targets."""

    @abc.abstractmethod
    def telling_rows(self, labels: np.ndarray) -> np.ndarray:
        """A few examples that show what a network does."""

    def exported(self, output: Output) -> dict[str, Array]:
        """What an export returns."""
        if isinstance(output, Capsules):
            return {"poses": at_least_float32(output.poses), "activations": output.activations}
        return {"activations": self.activations(output), "logits": output}

    def description(self) -> dict[str, Any]:
        """What the user of an export must know, beside the classes' names."""
        return {"overlap": WINDOW_OVERLAP}

    def answers(
        self, images: np.ndarray | Array, labels: np.ndarray | None, activations: np.ndarray
    ) -> dict[str, Image.Image]:
        """Pictures of a network's answers by their files' names, if the task has any of its own."""
        return {}

    @abc.abstractmethod
    def _named_loss(
        self, model: nnx.Module, output: Output, labels: Array, progress: Array
    ) -> Array: ...

    @abc.abstractmethod
    def _weights(self, labels: Array) -> Array: ...

    def loss(self, model: nnx.Module, output: Output, batch: Batch, progress: Array) -> Array:
        """One loss per example, when the share `progress` of the run is done."""
        return self.main_loss(model, output, batch, progress)

    def main_loss(self, model: nnx.Module, output: Output, batch: Batch, progress: Array) -> Array:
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

    def activations(self, output: Output) -> Array:
        """Each class's score between 0 and 1."""
        if isinstance(output, Capsules):
            return at_least_float32(output.activations)
        return self._of_logits(at_least_float32(output))

    def _of_logits(self, logits: Array) -> Array:
        return jax.nn.softmax(logits)

    def logits(self, model: nnx.Module, output: Output) -> Array:
        """What cross-entropy takes: the model's logits, or those of its activations."""
        if not isinstance(output, Capsules):
            return at_least_float32(output)
        if has_logits_as_poses(model):
            return output.poses[..., 0, 0]
        return jax.scipy.special.logit(self.activations(output).clip(1e-6, 1 - 1e-6))

    def check_output(self, output: Output, input_shape: Sequence[int]) -> None:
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
