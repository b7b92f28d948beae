"""One number, or several, for each example."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array
from PIL import Image

from capsjax import _pictures as pictures
from capsjax._checks import at_least_float32
from capsjax._errors import InputError
from capsjax._tasks import _baselines as baselines
from capsjax._tasks._task import (
    BaseEvaluation,
    Change,
    Destination,
    Figures,
    Output,
    Scorer,
    Task,
    named_figures,
)
from capsjax._text import PrintedTable, Report
from capsjax.data import Preprocessing, Split
from capsjax.data._dataset import Batch
from capsjax.data._inputs import Inputs
from capsjax.data._values import Values
from capsjax.nn import Capsules

_FIGURES = ("mae", "rmse", "r2", "baseline_mae", "baseline_rmse")
_SHOWN = 8


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class RegressionEvaluation(BaseEvaluation):
    """The errors on a split, in the targets' own units. With several, these are their means.

    Its `interval` and `baselines` are those of `mae`.

    Attributes:
        mae: The mean absolute error.
        rmse: The root of the mean squared error.
        r2: The share of the split's variance that is explained; None if it has none.
        baseline_mae: That of always answering the training split's mean.
        baseline_rmse: Likewise.
        per_target: Those five figures for each target.
    """

    mae: float
    rmse: float
    r2: float | None
    baseline_mae: float
    baseline_rmse: float
    per_target: dict[str, Figures]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RegressionPrediction:
    """The numbers that are predicted for one example.

    Attributes:
        path: The file; None for an array.
        values: Each target's, in its own units.
        window: With `windows=True`, where the window starts along each axis.
    """

    path: Path | None
    values: dict[str, float]
    window: tuple[int, ...] | None = None


def _shown(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.4g}"


class Regression(Task):
    """Labels are numbers `[n, targets]`. The network answers in deviations from their means."""

    targets: Values

    preset, backbone_preset = "matrix-small", "backbone"
    networks = "classification"
    advice = "predicts numbers."
    metric = weighted_metric = "r2"
    headline_metric, is_error = "mae", True
    evaluation_files = ("examples.csv", "predictions.png")
    selectable = ("r2", "loss")
    losses = ("squared-error", "absolute-error")
    # Moving an example may change its target, as it does its place or its angle.
    defaults: ClassVar = {"shift": 0, "rotate": 0.0, "zoom": 0.0, "flip": False, "jitter": 0.0}
    unusable = ("class_weights", "reconstruction_weight")

    def activations(self, output: Output) -> Array:
        """Each capsule's first pose entry, stretched since a rule may keep it below 1."""
        if isinstance(output, Capsules):
            row = 3 if output.symmetry == "rotations" else 0  # The others turn with the object.
            output = self.targets.reach * output.poses[..., row, 0]
        deviations, means = (jnp.float32(x)[None] for x in self._scale)
        return at_least_float32(output) * deviations + means

    @property
    def _scale(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.targets.deviations), np.array(self.targets.means)

    def _errors(self, answers: Array, labels: Array) -> Array:
        return (answers - labels.astype(answers.dtype)) / jnp.float32(self._scale[0])[None]

    def augmented(self, batch: Batch, change: Change) -> Batch:
        return Batch(change(batch.images), batch.labels)

    def _named_loss(
        self, model: nnx.Module, output: Output, labels: Array, progress: Array
    ) -> Array:
        errors = self._errors(self.activations(output), labels)
        is_squared = self.objective.loss == "squared-error"
        return (optax.squared_error(errors) if is_squared else jnp.abs(errors)).mean(-1)

    def _weights(self, labels: Array) -> Array:
        return jnp.ones(())

    def score(self, activations: Array, labels: Array) -> Array:
        """R², against the variance of the whole training split."""
        return 1 - jnp.square(self._errors(activations, labels)).mean(dtype=jnp.float32)

    def _figures(self, answers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Each of `_FIGURES` for each target."""
        errors, constant = answers - labels, self._scale[1] - labels
        squared = np.square(errors).mean(0)
        variance = labels.var(0)
        explained = 1 - squared / np.where(np.ptp(labels, axis=0) > 0, variance, np.nan)
        baselines = np.abs(constant).mean(0), np.sqrt(np.square(constant).mean(0))
        return np.stack([np.abs(errors).mean(0), np.sqrt(squared), explained, *baselines])

    def metrics(self, summaries: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        return named_figures(_FIGURES, self._figures(summaries, labels).mean(1))

    def baselines(self, train: Split, tested: Split, recipe: Preprocessing) -> Figures:
        rows, answers = baselines.answers(train, train.labels, tested, recipe)
        figures: Figures = {"constant": float(np.abs(tested.labels - train.labels.mean(0)).mean())}
        for name, values in answers.items():
            figures[name] = float(np.abs(values - tested.labels[rows]).mean())
        return figures

    def verdict(self, summaries: np.ndarray, labels: np.ndarray) -> list[str]:
        errors, _, _, constant, _ = self._figures(summaries, labels)
        return [
            f"For {name}, a mean error of {error:.4g} is no better than always answering the mean, "
            f"which gets {baseline:.4g}."
            for name, error, baseline in zip(self.targets.names, errors, constant, strict=True)
            if error >= baseline
        ]

    def headline(self, figures: Mapping[str, Any], examples: str) -> str:
        mae, rmse, r2, baseline = (_shown(figures[name]) for name in _FIGURES[:4])
        return (
            f"MAE {mae}{examples} (RMSE {rmse}, R² {r2}; always answering the mean: MAE {baseline})"
        )

    def evaluation(
        self,
        summaries: np.ndarray,
        labels: np.ndarray,
        sources: Sequence[Path | int],
        out: Destination | None,
    ) -> RegressionEvaluation:
        names, files = self.targets.names, []
        if out is not None:
            table, plot = (out.folder / name for name in self.evaluation_files)
            headings = (f"{kind} {name}" for kind in ("true", "predicted") for name in names)
            rows = zip(sources, *labels.T, *summaries.T, strict=True)
            out.outputs.table(table, [["file", *headings], *rows])
            out.outputs.picture(plot, pictures.plot_against_truth(labels, summaries, names))
            files = [table, plot]
        each = zip(names, self._figures(summaries, labels).T, strict=True)
        return RegressionEvaluation(
            examples=len(labels),
            per_target={name: named_figures(_FIGURES, figures) for name, figures in each},
            files=files,
            **self.metrics(summaries, labels),
        )

    def report(self, evaluation: RegressionEvaluation) -> Report:
        rows = ([name, *map(_shown, x.values())] for name, x in evaluation.per_target.items())
        header = ["target", "MAE", "RMSE", "R²", "the mean's MAE", "the mean's RMSE"]
        return [
            f"{self.headline(vars(evaluation), f' on {evaluation.examples:,} examples')}.",
            PrintedTable(header, rows),
        ]

    def predictions(
        self, score: Scorer, inputs: Inputs, out: Destination | None, scores: bool
    ) -> Iterator[RegressionPrediction]:
        if scores:
            raise InputError("--scores is for a run that gives classes. This run gives numbers.")
        for path, row in zip(inputs.paths, score(inputs.examples, len(inputs.paths)), strict=True):
            values = dict(zip(self.targets.names, row.tolist(), strict=True))
            yield RegressionPrediction(path=path, values=values)

    def tabulate(self, predictions: Iterable[RegressionPrediction], scores: bool) -> PrintedTable:
        rows = ([x.path, *(f"{value:.7g}" for value in x.values.values())] for x in predictions)
        return PrintedTable(["path", *self.targets.names], rows)

    def examples(self, split: Split) -> Image.Image:
        rows = self.telling_rows(split.labels)
        return pictures.plot_captioned(
            split.images(rows), _captions(split.labels[rows]), "Training examples"
        )

    def telling_rows(self, labels: np.ndarray) -> np.ndarray:
        return labels[:, 0].argsort()[np.unique(np.linspace(0, len(labels) - 1, _SHOWN, dtype=int))]

    def exported(self, output: Output) -> dict[str, Array]:
        poses = {"poses": at_least_float32(output.poses)} if isinstance(output, Capsules) else {}
        return {"values": self.activations(output), **poses}

    def answers(
        self, images: np.ndarray | Array, labels: np.ndarray | None, activations: np.ndarray
    ) -> dict[str, Image.Image]:
        captions = _captions(activations)
        if labels is not None:
            captions = [f"{x}\ntrue: {y}" for x, y in zip(captions, _captions(labels), strict=True)]
        return {
            "answers.png": pictures.plot_captioned(images, captions, "Examples and their answers")
        }


def _captions(values: np.ndarray) -> list[str]:
    return [", ".join(map(_shown, row[:3])) for row in values]
