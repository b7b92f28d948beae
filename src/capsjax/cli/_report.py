"""Prints results on standard output. Nothing that a user wrote is read as markup."""

import csv
import dataclasses
import json
import sys
from collections.abc import Iterable, Sequence

import numpy as np
from rich import box, filesize
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from capsjax._text import csv_cell, printable
from capsjax.training import Evaluation, Inspection, Prediction, Run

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


def result(run: Run) -> None:
    """Print how a training run ended."""
    figures = run.result or {}
    line(
        f"Test accuracy {figures['test_accuracy']:.2%} on {figures['test_examples']:,} examples, "
        f"with the checkpoint of step {run.step}. The run is in {run.path}"
    )


def evaluation(found: Evaluation, format: str) -> None:
    """Print the accuracy, each class's, and the confusions."""
    if format == "json":
        print(json.dumps(dataclasses.asdict(found) | {"confusion": found.confusion.tolist()}))
        return
    line(f"Accuracy {found.accuracy:.2%} on {found.examples:,} examples.")
    names, confusion = found.class_names, found.confusion
    rows = [
        [name, int(counts.sum()), "-" if share is None else f"{share:.1%}"]
        for (name, share), counts in zip(found.per_class.items(), confusion, strict=True)
    ]
    header = ["true class", "examples", "accuracy"]
    if len(names) <= _MAX_MATRIX_CLASSES:
        _table(
            header + [f"as {name}" for name in names],
            (row + counts for row, counts in zip(rows, confusion.tolist(), strict=True)),
        )
        return
    wrong = confusion - np.diag(confusion.diagonal())
    mostly = (
        f"{names[counts.argmax()]} ({counts.max()})" if counts.any() else "-" for counts in wrong
    )
    _table([*header, "most taken for"], ([*row, x] for row, x in zip(rows, mostly, strict=True)))
    line("--format json gives the whole confusion matrix.")


def predictions(found: Sequence[Prediction], format: str) -> None:
    """Print each file's classes and the highest activation; JSON has every activation."""
    if format == "json":
        print(json.dumps([dataclasses.asdict(x) for x in found], indent=2, default=str))
        return
    header = ("path", "label", "activation")
    rows = [(str(x.path), ";".join(x.labels), f"{x.activations[x.label]:.4f}") for x in found]
    if format == "csv":
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerows([header, *(map(csv_cell, row) for row in rows)])
    else:
        _table(header, rows, text_columns=2)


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
