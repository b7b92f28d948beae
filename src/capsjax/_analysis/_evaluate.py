"""How well a trained network does on a split."""

import csv
import dataclasses
import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from capsjax._analysis import _plots as plots
from capsjax._analysis._forward import summaries_of
from capsjax._analysis._predict import found_classes
from capsjax._analysis._splits import SplitName, split_for
from capsjax._checks import InputError
from capsjax._runs import Run, RunLike, as_run, local_path, write_atomically
from capsjax._tasks import Segmentation, measure, overlaps
from capsjax._text import csv_cell
from capsjax.data import Split

ByClass = dict[str, float | None]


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


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class MaskEvaluation:
    """The overlap of predicted and true masks, over all of a split's pixels at the run's size.

    Attributes:
        mean_dice: The mean over the classes other than the background, which is the first.
        mean_iou: Likewise.
        examples: How many images there are.
        dice: Each class's; None for one that is in no mask and no prediction.
        iou: Each class's intersection over union.
        files: What was written to `out`.
    """

    mean_dice: float
    mean_iou: float
    examples: int
    dice: ByClass
    iou: ByClass
    files: Sequence[Path] = ()


def evaluate(
    run: RunLike,
    data: Any = None,
    *,
    split: SplitName = "test",
    data_dir: str | os.PathLike[str] | None = None,
    multi_crop: bool = False,
    out: str | os.PathLike[str] | None = None,
    masks: Any = None,
    path_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
    split_column: str | None = None,
) -> Any:
    """Measure a run, per class too.

    Args:
        run: A run, or its folder.
        data: By default the run's own data. Other data is matched to it by class name, and is
            used whole if it has no splits of its own. A pretrained network's default is the
            bundled digits; pass `"mnist"` for all of them.
        split: The split to measure on.
        data_dir: A folder with a named set's files; by default the one used in training.
        multi_crop: Average the activations of 13 crops, for a run that was trained on crops.
        out: A folder for `examples.csv`, with each example's file, label and scores, and for
            `confusion.png` and `roc.png`. By default nothing is written.
        masks: The masks of other data, as in `capsjax.data.load`.
        path_column: As in `capsjax.data.load`; by default the run's own, if the table has it.
        label_column: Likewise.
        split_column: Likewise.

    Returns:
        An `Evaluation`, or for a run with masks a `MaskEvaluation`.
    """
    run, folder = as_run(run), None if out is None else local_path(out)
    if multi_crop and run.preprocessing.crop is None:
        raise InputError(
            "Multi-crop evaluation needs a run that was trained on crops; this was not."
        )
    columns = {
        "path_column": path_column,
        "label_column": label_column,
        "split_column": split_column,
    }
    examples = split_for(run, data, split, data_dir, masks, **columns)
    report = _of_masks if isinstance(run._task, Segmentation) else _of_labels
    return report(run, examples, summaries_of(run, examples, multi_crop), folder)


def _by_class(names: Sequence[str], values: np.ndarray) -> ByClass:
    return {k: None if np.isnan(x) else float(x) for k, x in zip(names, values, strict=True)}


def _of_labels(run: Run, examples: Split, scores: np.ndarray, out: Path | None) -> Evaluation:
    from scipy.stats import binomtest
    from sklearn.metrics import precision_recall_fscore_support

    names, found = run.class_names, measure(scores, examples.labels)
    truth, predicted, answered = found.truth, found.predicted, found_classes(run, scores)
    confusion = np.diag((truth & predicted).sum(0))
    np.add.at(confusion, (np.nonzero(truth & ~predicted)[1], np.nonzero(predicted & ~truth)[1]), 1)
    *rates, _ = precision_recall_fscore_support(truth, answered, average=None, zero_division=np.nan)
    figures = dict(zip(("precision", "recall", "f1", "auroc"), (*rates, found.aurocs), strict=True))
    # A class that is never predicted has no precision, but must not raise the mean by its absence.
    figures["precision"][truth.any(0) & ~answered.any(0)] = 0
    means = [np.nan if np.isnan(x).all() else np.nanmean(x) for x in figures.values()]
    low, high = binomtest(round(found.accuracy * len(truth)), len(truth)).proportion_ci(
        method="wilson"
    )
    files = []
    if out is not None:
        labels = (
            [";".join(names[k] for k in np.flatnonzero(row)) for row in x]
            for x in (truth, answered)
        )
        rows = zip(examples.sources, *labels, *scores.T.round(6), strict=True)
        files = [
            _write_csv(out, ["label", "predicted", *(f"score {name}" for name in names)], rows),
            plots.plot_confusion(confusion, names, out / "confusion.png"),
            plots.plot_roc(truth, scores, figures["auroc"], names, out / "roc.png"),
        ]
    is_multi_label = run._task.multi_label or examples.labels.ndim == 2
    return Evaluation(
        accuracy=found.accuracy,
        examples=len(examples),
        class_names=names,
        per_class=_by_class(names, found.recalls),
        confusion=confusion,
        interval=(float(low), float(high)),
        baseline=found.baseline,
        balanced_accuracy=found.balanced_accuracy,
        precision=_by_class(names, figures["precision"]),
        recall=_by_class(names, figures["recall"]),
        f1=_by_class(names, figures["f1"]),
        auroc=_by_class(names, figures["auroc"]),
        averages=_by_class(list(figures), np.array(means)),
        threshold_accuracy=float((truth == answered).all(-1).mean()) if is_multi_label else None,
        files=files,
    )


def _of_masks(run: Run, examples: Split, counts: np.ndarray, out: Path | None) -> MaskEvaluation:
    names, files = run.class_names, []
    if out is not None:
        each = ([x if x == x else "" for x in overlaps(one[None])[0].round(6)] for one in counts)
        rows = ([source, *dice] for source, dice in zip(examples.sources, each, strict=True))
        files = [_write_csv(out, [f"dice {name}" for name in names], rows)]
    means, (dice, iou) = run._task.metrics(counts, examples.labels, "dice"), overlaps(counts)
    return MaskEvaluation(
        mean_dice=means["dice"],
        mean_iou=means["iou"],
        examples=len(examples),
        dice=_by_class(names, dice),
        iou=_by_class(names, iou),
        files=files,
    )


def _write_csv(folder: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Path:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerows([csv_cell(str(cell)) for cell in row] for row in (["file", *header], *rows))
    write_atomically(path := folder / "examples.csv", text.getvalue().encode())
    return path
