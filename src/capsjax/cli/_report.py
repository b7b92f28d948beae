"""Prints results on standard output. Nothing that a user wrote is read as markup."""

import csv
import dataclasses
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from rich import box, filesize
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from capsjax._text import csv_cell, printable
from capsjax.training import (
    Comparison,
    CrossValidation,
    Evaluation,
    Inspection,
    MaskEvaluation,
    MaskPrediction,
    Run,
)

_MAX_MATRIX_CLASSES = 20


def line(text: str) -> None:
    """Print one line."""
    print(printable(text))


def _table(header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    columns = (
        Column(Text(printable(name)), justify="left" if k < text_columns else "right")
        for k, name in enumerate(header)
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=10_000).print(table)  # Wide enough that no path or number is cut short.


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def result(run: Run | CrossValidation) -> None:
    """Print how a training run ended."""
    figures = run.result or {}
    if isinstance(run, CrossValidation):
        rows = (
            [
                name.removeprefix("test_"),
                *(f"{x:.4f}" for x in (each["mean"], each["std"], *each["values"])),
            ]
            for name, each in figures.items()
            if name.startswith("test_")
        )
        _table(["on each fold", "mean", "std", *(x.path.name for x in run.runs)], rows)
        line(f"The runs are in {run.path}")
        return
    split = "test" if figures["test_examples"] else "validation"
    if "test_dice" in figures:
        text = f"Dice {figures[f'{split}_dice']:.4f}"
    else:
        text = f"accuracy {figures[f'{split}_accuracy']:.2%}"
    count = f" on {figures['test_examples']:,} examples" if figures["test_examples"] else ""
    balanced = figures.get(f"{split}_balanced_accuracy")
    count += "" if balanced is None else f" (balanced {balanced:.2%})"
    line(
        f"{split.title()} {text}{count}, with the checkpoint of step {run.step}. The run is in "
        f"{run.path}"
    )


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else str(value)


def evaluation(found: Evaluation | MaskEvaluation, format: str) -> None:
    """Print the overall figures, each class's, and the confusions."""
    if format == "json":
        print(json.dumps(dataclasses.asdict(found), default=_plain))
        return
    if isinstance(found, Evaluation):
        _accuracies(found)
        _confusions(found)
    else:
        line(
            f"Mean Dice {found.mean_dice:.4f} and IoU {found.mean_iou:.4f} on {found.examples:,} "
            "images, without the background."
        )
        rows = (
            [name, *("-" if x[name] is None else f"{x[name]:.4f}" for x in (found.dice, found.iou))]
            for name in found.dice
        )
        _table(["class", "Dice", "IoU"], rows)
    for path in found.files:
        line(f"Wrote {path}")


def _accuracies(found: Evaluation) -> None:
    low, high = found.interval or (None, None)
    line(
        f"Accuracy {found.accuracy:.2%} on {found.examples:,} examples (95% interval "
        f"{_share(low)} to {_share(high)})."
    )
    line(
        f"Balanced accuracy {_share(found.balanced_accuracy)}. Always answering the commonest "
        f"class gets {_share(found.baseline)}."
    )
    if found.threshold_accuracy is not None:
        line(
            "Those figures are told how many labels each image has. predict is not, and gets "
            f"{found.threshold_accuracy:.2%} exactly right; precision, recall and F1 are its own."
        )
    columns = (found.precision, found.recall, found.f1, found.auroc)
    rows = [
        [name, int(counts.sum()), *(_share(column[name]) for column in columns)]
        for name, counts in zip(found.class_names, found.confusion, strict=True)
    ]
    rows.append(["mean", "", *map(_share, found.averages.values())])
    _table(["class", "examples", "precision", "recall", "F1", "AUROC"], rows)


def _confusions(found: Evaluation) -> None:
    names, confusion = found.class_names, found.confusion
    if len(names) <= _MAX_MATRIX_CLASSES:
        rows = ([name, *counts] for name, counts in zip(names, confusion.tolist(), strict=True))
        _table(["true class", *(f"as {name}" for name in names)], rows)
        return
    wrong = zip(names, confusion - np.diag(confusion.diagonal()), strict=True)
    _table(
        ["true class", "most taken for", "times"],
        ([name, names[x.argmax()], x.max()] for name, x in wrong if x.any()),
        2,
    )
    line("--format json gives the whole confusion matrix.")


def predictions(found: Sequence[Any], format: str, scores: bool) -> None:
    """Print each file's classes and the highest activation, or where its mask is."""
    if isinstance(found[0], MaskPrediction):
        header, rows = ["path", "mask", "overlay"], [[*map(str, (x.path, *x.files))] for x in found]
        records = [dict(zip(header, row, strict=True)) for row in rows]
    else:
        names = list(found[0].activations) if scores else []
        header = ["path", "label", "activation", *(f"score {name}" for name in names)]
        rows = [
            [
                str(x.path),
                ";".join(x.labels),
                *(f"{x.activations[k]:.4f}" for k in (x.label, *names)),
            ]
            for x in found
        ]
        records = [dataclasses.asdict(x) for x in found] if format == "json" else []
    if format == "json":
        print(json.dumps(records, indent=2, default=str))
    elif format == "csv":
        csv.writer(sys.stdout, lineterminator="\n").writerows(
            map(csv_cell, row) for row in (header, *rows)
        )
    else:
        _table(header, rows, text_columns=2)


def comparison(found: Comparison) -> None:
    """Print one column for each run."""

    def cell(value: Any) -> str:
        if isinstance(value, list):
            return " ".join(map(cell, value))
        return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)

    rows = [*found.settings.items(), *found.metrics.items()]
    _table(["", *map(str, found.runs)], ([name, *map(cell, values)] for name, values in rows))
    for text in (*found.notes, f"Wrote {found.picture}"):
        line(text)


def inspection(found: Inspection) -> None:
    """Print the layers and where the pictures are."""
    rows = (
        (
            layer.name,
            "x".join(map(str, layer.shape)),
            f"{layer.parameters:,}",
            filesize.decimal(layer.output_bytes),
            filesize.decimal(layer.vote_bytes) if layer.vote_bytes else "-",
            "-" if layer.entropy is None else f"{layer.entropy:.3f}",
        )
        for layer in found.layers
    )
    header = ("layer", "shape", "parameters", "output/image", "votes/image", "coupling entropy")
    _table(header, rows, text_columns=2)
    line(
        f"{sum(layer.parameters for layer in found.layers):,} parameters; a training step needs "
        f"about {filesize.decimal(found.training_bytes)}."
    )
    if any(layer.entropy is not None for layer in found.layers):
        line("An entropy of 1 is uniform couplings; 0 is every child choosing one parent.")
    for text in (*(f"Wrote {path}" for path in found.pictures), *found.notes):
        line(text)
