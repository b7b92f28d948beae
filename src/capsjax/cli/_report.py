"""Prints results on standard output. Nothing that a user wrote is read as markup."""

import csv
import dataclasses
import json
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import rich.table
from rich import box, filesize
from rich.console import Console
from rich.text import Text

from capsjax._runs import spec_of
from capsjax._tasks import BaseEvaluation, Task
from capsjax._text import PrintedTable, csv_cell, printable
from capsjax.training import Comparison, CrossValidation, Inspection, Run


def show(*items: str | PrintedTable) -> None:
    """Print lines and tables."""
    for item in items:
        if isinstance(item, str):
            print(printable(item))
            continue
        table = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for k, name in enumerate(item.header):
            table.add_column(
                Text(printable(name)), justify="left" if k < item.text_columns else "right"
            )
        for row in item.rows:
            table.add_row(*(Text(printable(str(cell))) for cell in row))
        Console(width=10_000).print(table)  # Wide enough that no path or number is cut short.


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
        header = ["on each fold", "mean", "std", *(x.path.name for x in run.runs)]
        baselines = spec_of(run.runs[0]).task().beside(None, None, figures.get("baselines", {}))[1:]
        return show(PrintedTable(header, rows), *baselines, f"The runs are in {run.path}")
    count = figures["test_examples"]
    split = "test" if count else "validation"
    own = {name.removeprefix(f"{split}_"): x for name, x in figures.items()}
    task = spec_of(run).task()
    headline = task.headline(own, f" on {count:,} examples" if count else "")
    show(
        f"{split.title()} {headline}, with the checkpoint of step {figures['best_step']}. The run "
        f"is in {run.path}"
    )
    if "baselines" in figures:
        show(*task.beside(figures["interval"], figures["groups"], figures["baselines"]))


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray) else str(value)


def evaluation(task: Task, found: BaseEvaluation, format: str) -> None:
    """Print the task's report, or all the figures as JSON."""
    if format == "json":
        print(json.dumps(dataclasses.asdict(found), default=_plain))
    else:
        headline, *rest = task.report(found)
        beside = task.beside(found.interval, found.groups, found.baselines)
        show(headline, *beside, *rest, *(f"Wrote {path}" for path in found.files))


def predictions(task: Task, found: Iterable[Any], format: str, scores: bool, windows: bool) -> None:
    """Print what was found in each file, or in each of its windows."""
    found = list(found) if windows else found
    table = task.tabulate(found, scores)
    if windows:
        starts = (" ".join(map(str, x.window)) for x in found)
        cells = ([*row, start] for row, start in zip(table.rows, starts, strict=True))
        table = PrintedTable([*table.header, "window"], cells, table.text_columns)
    if format == "json":
        print(json.dumps([*map(task.record, found)], indent=2, default=str))
    elif format == "csv":
        rows = ([csv_cell(str(cell)) for cell in row] for row in (table.header, *table.rows))
        csv.writer(sys.stdout, lineterminator="\n").writerows(rows)
    else:
        show(table)


def comparison(found: Comparison) -> None:
    """Print one column for each run."""

    def cell(value: object) -> str:
        if isinstance(value, list):
            return " ".join(map(cell, value))
        return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)

    rows = [*found.settings.items(), *found.metrics.items()]
    cells = ([name, *map(cell, values)] for name, values in rows)
    show(PrintedTable(["", *map(str, found.runs)], cells), *found.notes, f"Wrote {found.picture}")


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
    header = ("layer", "shape", "parameters", "output each", "votes each", "coupling entropy")
    show(
        PrintedTable(header, rows, text_columns=2),
        f"{sum(layer.parameters for layer in found.layers):,} parameters; a training step needs "
        f"about {filesize.decimal(found.training_bytes)}.",
    )
    if any(layer.entropy is not None for layer in found.layers):
        show("An entropy of 1 is uniform couplings; 0 is every child choosing one parent.")
    show(*(f"Wrote {path}" for path in found.pictures), *found.notes)
