"""How well a trained network does on a split."""

import dataclasses
import os
from typing import Any, Literal

import numpy as np

from capsjax.data import Dataset, Split, load
from capsjax.data._dataset import Found, whole_splits, with_held_out
from capsjax.data._load import find, is_generated
from capsjax.training._forward import class_activations
from capsjax.training._run import Run, RunLike, as_run
from capsjax.training._step import is_correct, top_classes

SplitName = Literal["train", "validation", "test"]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Evaluation:
    """The results on every example of a split.

    An image with k labels is right if they are the k most active classes: top-two for MultiMNIST.

    Attributes:
        accuracy: The share of the examples that are right.
        examples: How many there are.
        class_names: The name of each class id.
        per_class: For each class, the share of its examples in which it was found; None if it
            has none.
        confusion: `[true class, predicted class]` counts. With several labels, each missed one is
            paired with a wrongly predicted class, in the order of their ids.
    """

    accuracy: float
    examples: int
    class_names: tuple[str, ...]
    per_class: dict[str, float | None]
    confusion: np.ndarray


def evaluate(
    run: RunLike,
    data: Any = None,
    *,
    split: SplitName = "test",
    data_dir: str | os.PathLike[str] | None = None,
    multi_crop: bool = False,
) -> Evaluation:
    """Measure a run's accuracy, per class too.

    Args:
        run: A run, or its folder.
        data: By default the run's own data. Other data is matched to it by class name, and is
            used whole if it has no splits of its own. A pretrained network's default is the
            bundled digits; pass `"mnist"` for all of them.
        split: The split to measure on.
        data_dir: A folder with a named set's files; by default the one used in training.
        multi_crop: Average the activations of 13 crops, for a run that was trained on crops.
    """
    run = as_run(run)
    if multi_crop and run.preprocessing.crop is None:
        raise ValueError(
            "Multi-crop evaluation needs a run that was trained on crops; this was not."
        )
    examples = split_for(run, data, split, data_dir)
    activations = activations_for(run, examples.images, len(examples), multi_crop=multi_crop)
    classes = len(run.class_names)
    labels = examples.labels
    truth = np.eye(classes, dtype=bool)[labels] if labels.ndim == 1 else labels > 0
    predicted = top_classes(activations, truth)
    confusion = np.diag((truth & predicted).sum(0))
    np.add.at(confusion, (np.nonzero(truth & ~predicted)[1], np.nonzero(predicted & ~truth)[1]), 1)
    rows = zip(
        run.class_names, confusion.diagonal().tolist(), confusion.sum(1).tolist(), strict=True
    )
    return Evaluation(
        accuracy=float(is_correct(activations, labels).mean()),
        examples=len(examples),
        class_names=run.class_names,
        per_class={name: found / total if total else None for name, found, total in rows},
        confusion=confusion,
    )


def activations_for(run: Run, read: Any, count: int, *, multi_crop: bool = False) -> np.ndarray:
    """A run's class activations, in batches no larger than those it was trained with."""
    settings: Any = run.settings
    size = min(count, settings.batch_size // settings.accumulate)
    return class_activations(run.model, read, count, run.preprocessing, size, multi_crop=multi_crop)


def split_for(
    run: Run, data: Any, split: SplitName, data_dir: str | os.PathLike[str] | None
) -> Split:
    """A split of the run's own data or of other data, in the run's terms."""
    if split not in ("train", "validation", "test"):
        raise ValueError(f"split must be train, validation or test, but is {split!r}.")
    if run._is_pretrained and data is None and data_dir is None:
        data = "sample"  # The part of MNIST that needs no download.
    if is_own := data is None:
        if (data := run._data["source"]) is None:
            raise ValueError(f"{run.path} was trained on data from Python. Pass that data in.")
        data_dir = data_dir or run._data["data_dir"]
    size = run.preprocessing.size

    if is_own or is_generated(data):
        data = load(data, data_dir=data_dir, image_size=size, seed=run.settings.seed or 0)
        if is_own and data._fingerprint != run._data["fingerprint"]:
            raise ValueError(
                f"{run._data['source']} has changed since {run.path} was trained on it, so its "
                "held-out examples are unknown. Name the examples to use with --data."
            )
    elif not isinstance(data, Dataset):
        return _other_split(run, find(data, data_dir), split)

    shape = (data.preprocessing.size, data.preprocessing.channels)
    if data.class_names != run.class_names or shape != (size, run.preprocessing.channels):
        raise ValueError(
            f"The data has the classes {list(data.class_names)[:12]} and images of {shape}, but "
            f"the run has {list(run.class_names)[:12]} and {(size, run.preprocessing.channels)}."
        )
    return getattr(data, split)


def _other_split(run: Run, found: Found, split: SplitName) -> Split:
    names = {name for x in found.splits.values() for label in x.labels for name in label}
    if unknown := sorted(names - set(run.class_names)):
        raise ValueError(
            f"The data has the classes {unknown[:12]}, which the run does not know. "
            f"Its classes are {list(run.class_names)[:12]}."
        )
    splits, fingerprint = whole_splits(found, run.class_names, run.preprocessing)
    if fingerprint == run._data["fingerprint"]:  # The training data, moved: split it as then.
        return with_held_out(splits)[split]
    if len(splits) == 1:
        return next(iter(splits.values()))
    if split not in splits:
        raise ValueError(f"The data has no {split} split. Choose one of: {', '.join(splits)}.")
    return splits[split]
