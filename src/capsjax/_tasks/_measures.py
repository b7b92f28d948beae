"""The figures of a classifier, and the form in which `evaluate` and `predict` return them."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from capsjax._tasks._task import BaseEvaluation, Figures, named_figures
from capsjax._text import PrintedTable, Report

_MAX_MATRIX_CLASSES = 20


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Evaluation(BaseEvaluation):
    """The results on every example of a split. A figure that is undefined is None.

    An example with several labels is right if `predict` gives exactly those.

    Its `interval` and `baselines` are those of `accuracy`.

    Attributes:
        accuracy: The share of the examples that are right.
        class_names: The name of each class id.
        per_class: For each class, the share of its examples in which it was found.
        confusion: `[true class, predicted class]` counts. With several labels, missed ones are
            paired with wrongly predicted ones in the order of their ids, as far as both go.
        baseline: The accuracy of always answering this split's commonest class.
        balanced_accuracy: The mean of `per_class`.
        precision: Each class's, for the labels that `predict` gives.
        recall: Likewise.
        f1: Likewise.
        auroc: The area under each class's ROC curve, against the rest.
        averages: The mean of each of those four over the classes.
        threshold_accuracy: With several labels, `accuracy` again.
    """

    accuracy: float
    class_names: tuple[str, ...]
    per_class: Figures
    confusion: np.ndarray
    baseline: float | None = None
    balanced_accuracy: float | None = None
    precision: Figures = dataclasses.field(default_factory=dict)
    recall: Figures = dataclasses.field(default_factory=dict)
    f1: Figures = dataclasses.field(default_factory=dict)
    auroc: Figures = dataclasses.field(default_factory=dict)
    averages: Figures = dataclasses.field(default_factory=dict)
    threshold_accuracy: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prediction:
    """The classes that are predicted for one example.

    Attributes:
        path: The file; None for an array.
        label: The most active class.
        labels: All the classes found, the most active first: as many as every training image
            had or, if that varied, those with an activation above 0.5.
        activations: Each class's activation. They need not sum to 1.
        window: With `windows=True`, where the window starts along each axis.
    """

    path: Path | None
    label: str
    labels: tuple[str, ...]
    activations: dict[str, float]
    window: tuple[int, ...] | None = None


def answered(activations: Any, count: Any) -> Any:
    """Mark the `count` most active classes or, with no count, those above a half."""
    if count is None:
        return activations > 0.5
    return (-activations).argsort(-1, stable=True).argsort(-1) < count


def one_hot(ids: np.ndarray, classes: int) -> np.ndarray:
    return ids[:, None] == np.arange(classes)


@dataclasses.dataclass(frozen=True)
class Measures:
    """A split's examples as right or wrong."""

    truth: np.ndarray  # [n, classes]
    predicted: np.ndarray  # Likewise: the classes that `predict` gives.
    scores: np.ndarray

    @property
    def is_right(self) -> np.ndarray:
        return (self.truth == self.predicted).all(-1)

    @property
    def accuracy(self) -> float:
        return float(self.is_right.mean())

    @property
    def recalls(self) -> np.ndarray:
        """Each class's recall; NaN for one with no examples."""
        totals = self.truth.sum(0)
        return (self.truth & self.predicted).sum(0) / np.where(totals, totals, np.nan)

    @property
    def balanced_accuracy(self) -> float:
        return float(np.nanmean(self.recalls)) if self.truth.any() else self.accuracy

    @property
    def baseline(self) -> float:
        """The accuracy of always answering the commonest classes."""
        _, counts = np.unique(np.packbits(self.truth, -1), axis=0, return_counts=True)
        return float(counts.max() / len(self.truth))

    @property
    def aurocs(self) -> np.ndarray:
        """Each class's AUROC against the rest; NaN for one that no example has, or all have."""
        from sklearn.metrics import roc_auc_score

        pairs = zip(self.truth.T, self.scores.T, strict=True)
        return np.array([roc_auc_score(y, x) if 0 < y.sum() < len(y) else np.nan for y, x in pairs])


def evaluation_of(found: Measures, names: tuple[str, ...]) -> Evaluation:
    """A split's accuracy, per-class figures and confusion matrix."""
    from sklearn.metrics import precision_recall_fscore_support

    truth, predicted = found.truth, found.predicted
    confusion = np.diag((truth & predicted).sum(0))
    missed, wrong = truth & ~predicted, predicted & ~truth
    pairs = np.minimum(missed.sum(-1), wrong.sum(-1))[:, None]
    np.add.at(
        confusion, tuple(np.nonzero(x & (x.cumsum(-1) <= pairs))[1] for x in (missed, wrong)), 1
    )
    *rates, _ = precision_recall_fscore_support(
        truth, predicted, average=None, zero_division=np.nan
    )
    figures = dict(zip(("precision", "recall", "f1", "auroc"), (*rates, found.aurocs), strict=True))
    # A class that is never predicted has no precision, but must not raise the mean by its absence.
    figures["precision"][truth.any(0) & ~predicted.any(0)] = 0
    means = [np.nan if np.isnan(x).all() else np.nanmean(x) for x in figures.values()]
    each: Any = {name: named_figures(names, values) for name, values in figures.items()}
    return Evaluation(
        accuracy=found.accuracy,
        examples=len(truth),
        class_names=names,
        per_class=named_figures(names, found.recalls),
        confusion=confusion,
        baseline=found.baseline,
        balanced_accuracy=found.balanced_accuracy,
        averages=named_figures(list(figures), means),
        **each,
    )


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def report_of(found: Evaluation) -> Report:
    """The overall figures, each class's, and the confusions."""
    report: Report = [
        f"Accuracy {found.accuracy:.2%} on {found.examples:,} examples.",
        f"Balanced accuracy {_share(found.balanced_accuracy)}. Always answering the commonest "
        f"class gets {_share(found.baseline)}.",
    ]
    names, confusion = found.class_names, found.confusion
    columns = (found.precision, found.recall, found.f1, found.auroc)
    rows = [
        [name, int(counts.sum()), *(_share(column[name]) for column in columns)]
        for name, counts in zip(names, confusion, strict=True)
    ]
    rows.append(["mean", "", *map(_share, found.averages.values())])
    report.append(PrintedTable(["class", "examples", "precision", "recall", "F1", "AUROC"], rows))
    if len(names) <= _MAX_MATRIX_CLASSES:
        rows = [[name, *counts] for name, counts in zip(names, confusion.tolist(), strict=True)]
        return [*report, PrintedTable(["true class", *(f"as {name}" for name in names)], rows)]
    wrong = zip(names, confusion - np.diag(confusion.diagonal()), strict=True)
    rows = [[name, names[x.argmax()], x.max()] for name, x in wrong if x.any()]
    report.append(PrintedTable(["true class", "most taken for", "times"], rows, 2))
    return [*report, "--format json gives the whole confusion matrix."]
