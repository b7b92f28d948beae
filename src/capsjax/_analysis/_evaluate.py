"""How well a trained network does on a split."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from capsjax._analysis._forward import scorer
from capsjax._analysis._splits import SplitName, examples_for, only_unseen
from capsjax._errors import InputError
from capsjax._files import local_path
from capsjax._runs import Run, RunsLike, as_runs, data_of, leak_notes, outputs_of, spec_of
from capsjax._tasks import Destination, count_groups, named_figures
from capsjax._text import warn
from capsjax.data import Dataset, Split
from capsjax.data._dataset import groups_of
from capsjax.data._source import Source


def evaluate(
    run: RunsLike,
    data: Any = None,
    *,
    split: SplitName = "test",
    data_dir: str | os.PathLike[str] | None = None,
    multi_crop: bool = False,
    out: str | os.PathLike[str] | None = None,
    masks: Any = None,
    path_column: str | Sequence[str] | None = None,
    label_column: str | Sequence[str] | None = None,
    split_column: str | None = None,
    pixel_range: Sequence[float] | None = None,
) -> Any:
    """Measure a run, per class too.

    Args:
        run: A run, or its folder. With a cross-validation or its folder, each fold is measured on
            its own examples and the figures are pooled; on other data, the folds' mean answers.
        data: By default the run's own data. Other data is matched to it by class name, and is
            used whole if it has no splits of its own, but for what the weights were trained on. A
            pretrained network's default is the bundled digits; pass `"mnist"` for all of them.
        split: The split to measure on.
        data_dir: A folder with a named set's files; by default the one used in training.
        multi_crop: Average the activations of 13 crops, for a run that was trained on crops.
        out: A folder for `examples.csv`, with each example's file, label and scores, and for
            `confusion.png` and `roc.png`. By default nothing is written.
        masks: The masks of other data, or other masks for the run's own, as in `capsjax.data.load`.
        path_column: As in `capsjax.data.load`; by default the run's own, if the table has it.
        label_column: Likewise.
        split_column: Likewise.
        pixel_range: The black and white of other data, if they are not the training images'.

    Returns:
        An `Evaluation`, a `MaskEvaluation` or a `RegressionEvaluation`.
    """
    runs = as_runs(run)
    task = spec_of(runs[0]).task()
    destination = None
    if multi_crop and runs[0].preprocessing.crop is None:
        raise InputError(
            "Multi-crop evaluation needs a run that was trained on crops; this was not."
        )
    if out is not None:
        destination = Destination(local_path(out), outputs_of(runs))
        destination.outputs.claim(*(destination.folder / name for name in task.evaluation_files))
    source = Source(data, data_dir, masks)
    columns = {
        "path_column": path_column,
        "label_column": label_column,
        "split_column": split_column,
    }
    if pixel_range is not None and (data is None or isinstance(data, Dataset)):
        raise InputError("pixel_range is for other data that is not loaded yet. Leave it out.")
    chosen = [examples_for(each, source, split, columns, pixel_range) for each in runs]
    notes = list[str]()
    if all(x.is_own for x in chosen):  # Each fold is measured on its own examples.
        parts = [([each], x.split) for each, x in zip(runs, chosen, strict=True)]
    else:
        unseen, notes = only_unseen(chosen)
        chosen = [x._replace(split=unseen) for x in chosen]
        parts = [(list(runs), unseen)]
    notes += [note for x in chosen for note in leak_notes(x.manifest, x.split, "evaluated")]
    summaries = np.concatenate([task.assess(scorer(x, multi_crop=multi_crop), y) for x, y in parts])
    labels = np.concatenate([examples.labels for _, examples in parts])
    sources = [name for _, examples in parts for name in examples.sources]
    for note in notes:
        warn(note)
    groups = groups_of(*(examples for _, examples in parts))
    result = runs[0].result or {}
    is_of_result = split == ("test" if result.get("test_examples") else "validation")
    if is_of_result and chosen[0].is_own and len(runs) == 1 and "baselines" in result:
        baselines = result["baselines"]
    elif split == "train" and chosen[0].is_own:  # Each example is its own nearest neighbour.
        baselines = {}
    else:
        baselines = _baselines(parts)
    for note in task.beaten(task.metrics(summaries, labels)[task.headline_metric], baselines):
        warn(note)
    return dataclasses.replace(
        task.evaluation(summaries, labels, sources, destination),
        interval=task.interval(summaries, labels, groups),
        groups=count_groups(groups),
        baselines=baselines,
        notes=notes,
    )


def _baselines(parts: Sequence[tuple[Sequence[Run], Split]]) -> dict[str, float | None]:
    """The baselines' means over some runs' examples, if each one's training split is at hand."""
    each = []
    for (run, *_), examples in parts:
        train = data_of(run).split_at_hand("train")
        if train is None:
            return {}
        each.append(spec_of(run).task().baselines(train, examples, run.preprocessing))
    sizes = [len(examples) for _, examples in parts]
    means = np.average(np.array([[*x.values()] for x in each], float), 0, sizes)
    return named_figures(list(each[0]), means)
