"""The measurements that several studies make, and the examples that they make them on."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from capsjax import data, training
from capsjax._analysis import coupling_entropies
from experiments.studies._lab import Lab, Result
from experiments.studies._recipes import Recipe, short

_BATCH = 50
_MATCHING_TRIES = 4
# Error rates within this factor of each other count as matched.
_MATCHED = 1.1


def first_examples(lab: Lab, split: data.Split) -> tuple[np.ndarray, np.ndarray]:
    """The images and labels of as much of a split as the budget affords."""
    count = min(len(split), {"quick": _BATCH, "cpu": 2000, "paper": len(split)}[lab.budget])
    return split.images(np.arange(count)), split.labels[:count]


def thinned(dataset: data.Dataset, count: int, seed: int) -> data.Dataset:
    """The same validation and test splits, and `count` random training images of each class."""
    labels = dataset.train.labels
    random = np.random.default_rng(seed)
    rows = [random.permutation(np.flatnonzero(labels == k))[:count] for k in np.unique(labels)]
    chosen = {"train": np.concatenate(rows)}
    splits = {}
    for name in ("train", "validation", "test"):
        split = getattr(dataset, name)
        indices = chosen.get(name, np.arange(len(split)))
        splits[name] = split.images(indices), split.labels[indices]
    size = dataset.preprocessing.size
    return data.load(splits, class_names=dataset.class_names, image_size=size, holdout="random")


def in_batches(function: Callable[..., Any], model: Any, *arrays: np.ndarray) -> Any:
    """Join the results of `function(model, *batch)`, which should be jitted."""
    starts = range(0, len(arrays[0]), _BATCH)
    parts = [function(model, *(x[k : k + _BATCH] for x in arrays)) for k in starts]
    return jax.tree.map(lambda *xs: np.concatenate(xs), *parts)


@jax.jit
def classify(model: Any, images: jax.Array) -> Any:
    """The class capsules."""
    return model(images)


def entropy(run: training.Run, dataset: data.Dataset) -> Result:
    """Each routed layer's coupling entropy, as `capsjax inspect` gives it, on validation images."""
    rows = np.linspace(0, len(dataset.validation) - 1, _BATCH, dtype=int)
    return {"coupling_entropy": coupling_entropies(run.model, dataset.validation.images(rows))}


def matched_cnn(
    lab: Lab, name: str, capsules: Result, first_steps: int, recipe: Recipe | None = None
) -> tuple[training.Run, Result]:
    """The CNN, trained just long enough to match another run's validation accuracy."""
    common: Recipe = {"preset": "cnn", "seed": capsules["seed"]}
    common |= {key: capsules["settings"][key] for key in ("image_size", "shift", "muon")}
    common |= recipe or {}
    tries: list[tuple[training.Run, Result]] = []

    def gap(result: Result) -> float:
        error, aim = (max(1 - x["validation_accuracy"], 1e-3) for x in (result, capsules))
        return math.log(error / aim)

    steps = first_steps
    for _ in range(1 if lab.budget == "quick" else _MATCHING_TRIES):
        tries.append(lab.train(name, **common | short(steps)))
        if abs(last := gap(tries[-1][1])) < math.log(_MATCHED):
            break
        # Early in training, the error falls roughly as one over the steps.
        steps = max(1, round(steps * np.clip(math.exp(last), 1 / 4, 4)))
    summary = [{key: x[key] for key in ("steps", "validation_accuracy")} for _, x in tries]
    run, result = min(tries, key=lambda x: abs(gap(x[1])))
    return run, result | {"tries": summary}
