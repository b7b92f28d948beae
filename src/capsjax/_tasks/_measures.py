"""The figures of a classifier, and the form in which `evaluate` and `predict` return them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from capsjax._tasks._task import ByClass, by_class
from capsjax._text import Report, Table

_MAX_MATRIX_CLASSES = 20


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Evaluation:
    """The results on every example of a split. A figure that is undefined is None.

    An image with k labels is right if they are the k most active classes: top-two for MultiMNIST.

    Attributes:
        accuracy: The share of the examples that are right.
        examples: How many there are.
        class_names: The name of each class id.
        per_class: For each class, the share of its examples in which it was found.
        confusion: `[true class, predicted class]` counts. With several labels, each missed one is
            paired with a wrongly predicted class, in the order of their ids.
        interval: Wilson's 95% confidence interval of the accuracy, for independent examples.
        baseline: The accuracy of always answering this split's commonest class.
        balanced_accuracy: The mean of `per_class`.
        precision: Each class's, for the labels that `predict` gives.
        recall: Likewise.
        f1: Likewise.
        auroc: The area under each class's ROC curve, against the rest.
        averages: The mean of each of those four over the classes.
        threshold_accuracy: With several labels, the share of the examples for which `predict`,
            which is not told how many there are, gives exactly the right ones.
        files: What was written to `out`.
        notes: Why the figures may flatter the network, such as examples that it was trained on.
    """

    accuracy: float
    examples: int
    class_names: tuple[str, ...]
    per_class: ByClass
    confusion: np.ndarray
    interval: tuple[float, float] | None = None
    baseline: float | None = None
    balanced_accuracy: float | None = None
    precision: ByClass = dataclasses.field(default_factory=dict)
    recall: ByClass = dataclasses.field(default_factory=dict)
    f1: ByClass = dataclasses.field(default_factory=dict)
    auroc: ByClass = dataclasses.field(default_factory=dict)
    averages: ByClass = dataclasses.field(default_factory=dict)
    threshold_accuracy: float | None = None
    files: Sequence[Path] = ()
    notes: Sequence[str] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prediction:
    """What a network makes of one image.

    Attributes:
        path: The file; None for an array.
        label: The most active class.
        labels: All the classes found, the most active first: as many as every training image
            had or, if that varied, those with an activation above 0.5.
        activations: Each class's activation. They need not sum to 1.
    """

    path: Path | None
    label: str
    labels: tuple[str, ...]
    activations: dict[str, float]


def top_classes(activations: Any, labels: Any) -> Any:
    """Mark as many of the most active classes as each 0/1 row of labels has ones."""
    ranks = (-activations).argsort(-1, stable=True).argsort(-1)
    return ranks < labels.sum(-1, keepdims=True)


def is_correct(activations: Any, labels: Any) -> Any:
    """Whether the label is the most active class, or the k labels are the k most active."""
    if labels.ndim < activations.ndim:
        return activations.argmax(-1) == labels
    return (top_classes(activations, labels) == (labels > 0)).all(-1)


def one_hot(ids: np.ndarray, classes: int) -> np.ndarray:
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
    truth, predicted = (one_hot(x, classes) for x in (labels, activations.argmax(-1)))
    return Measures(truth, predicted, activations)


def evaluation_of(found: Measures, answered: np.ndarray, names: tuple[str, ...]) -> Evaluation:
    """All the figures. `answered` marks the classes that `predict` gives."""
    from scipy.stats import binomtest
    from sklearn.metrics import precision_recall_fscore_support

    truth, predicted = found.truth, found.predicted
    confusion = np.diag((truth & predicted).sum(0))
    np.add.at(confusion, (np.nonzero(truth & ~predicted)[1], np.nonzero(predicted & ~truth)[1]), 1)
    *rates, _ = precision_recall_fscore_support(truth, answered, average=None, zero_division=np.nan)
    figures = dict(zip(("precision", "recall", "f1", "auroc"), (*rates, found.aurocs), strict=True))
    # A class that is never predicted has no precision, but must not raise the mean by its absence.
    figures["precision"][truth.any(0) & ~answered.any(0)] = 0
    means = [np.nan if np.isnan(x).all() else np.nanmean(x) for x in figures.values()]
    test = binomtest(round(found.accuracy * len(truth)), len(truth))
    low, high = test.proportion_ci(method="wilson")
    each: Any = {name: by_class(names, values) for name, values in figures.items()}
    return Evaluation(
        accuracy=found.accuracy,
        examples=len(truth),
        class_names=names,
        per_class=by_class(names, found.recalls),
        confusion=confusion,
        interval=(float(low), float(high)),
        baseline=found.baseline,
        balanced_accuracy=found.balanced_accuracy,
        averages=by_class(list(figures), means),
        **each,
    )


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def report_of(found: Evaluation) -> Report:
    """The overall figures, each class's, and the confusions."""
    low, high = found.interval or (None, None)
    report: Report = [
        f"Accuracy {found.accuracy:.2%} on {found.examples:,} examples (95% interval "
        f"{_share(low)} to {_share(high)}).",
        f"Balanced accuracy {_share(found.balanced_accuracy)}. Always answering the commonest "
        f"class gets {_share(found.baseline)}.",
    ]
    if found.threshold_accuracy is not None:
        report.append(
            "Those figures are told how many labels each image has. predict is not, and gets "
            f"{found.threshold_accuracy:.2%} exactly right; precision, recall and F1 are its own."
        )
    names, confusion = found.class_names, found.confusion
    columns = (found.precision, found.recall, found.f1, found.auroc)
    rows = [
        [name, int(counts.sum()), *(_share(column[name]) for column in columns)]
        for name, counts in zip(names, confusion, strict=True)
    ]
    rows.append(["mean", "", *map(_share, found.averages.values())])
    report.append(Table(["class", "examples", "precision", "recall", "F1", "AUROC"], rows))
    if len(names) <= _MAX_MATRIX_CLASSES:
        rows = [[name, *counts] for name, counts in zip(names, confusion.tolist(), strict=True)]
        return [*report, Table(["true class", *(f"as {name}" for name in names)], rows)]
    wrong = zip(names, confusion - np.diag(confusion.diagonal()), strict=True)
    rows = [[name, names[x.argmax()], x.max()] for name, x in wrong if x.any()]
    report.append(Table(["true class", "most taken for", "times"], rows, 2))
    return [*report, "--format json gives the whole confusion matrix."]
