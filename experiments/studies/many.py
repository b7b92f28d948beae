"""A hundred classes: ordered pairs of MNIST digits, side by side."""

import numpy as np

from capsjax import data
from experiments.bench.tables import table
from experiments.studies._lab import Lab, command
from experiments.studies._recipes import QUICK_CAPSNET, QUICK_MATRIX, Recipe, cnn_like, short
from experiments.studies._tables import Results, percent

# MNIST leaves an empty margin, nearly all of which is cut off.
_BOX = slice(3, 25)
_NETWORKS: dict[str, Recipe] = {
    "em": {"preset": "matrix-small"},
    "dynamic": {"preset": "capsnet", "channels": 32, "types": (8,)}
    | {"learning_rate": 2e-3, "reconstruction_weight": 0.0},
}
_COMMON: Recipe = {"batch_size": 32, "shift": 1, "standardize": False} | short(2400)
_MODELS = (*_NETWORKS, "cnn")
_QUICK = {"em": QUICK_MATRIX, "dynamic": QUICK_CAPSNET}


def pairs(digits: data.Dataset) -> data.Dataset:
    """Every digit once on the left and once on the right of a digit of its own split."""
    splits = {}
    random = np.random.default_rng(0)
    for name in ("train", "validation", "test"):
        split = getattr(digits, name)
        images = np.rint(255 * split.images(np.arange(len(split)))[:, _BOX, _BOX]).astype(np.uint8)
        right = random.permutation(len(split))
        labels = 10 * split.labels.astype(int) + split.labels[right]
        splits[name] = np.concatenate([images, images[right]], 2), labels
    return data.load(splits, class_names=[f"{k:02}" for k in range(100)], holdout="random")


def main(lab: Lab) -> None:
    """Train both papers' networks, and the CNN, on the same images."""
    dataset = pairs(lab.load("mnist"))
    for name in lab.chosen(_MODELS):
        rule = "dynamic" if name == "cnn" else name
        recipe = _COMMON | (_QUICK if lab.budget == "quick" else _NETWORKS)[rule]
        run, result = lab.train("pairs", dataset, **recipe)
        if name == "cnn":
            _, result = lab.train("pairs", dataset, **cnn_like(run.settings), standardize=False)
        lab.save("many", name, result)


def render(results: Results) -> str:
    """One row per network."""
    rows = (
        [
            f"`{x['preset']}`",
            "-" if name == "cnn" else f"`{name}`",
            f"{x['parameters']:,}",
            *(percent(x[f"{split}_accuracy"]) for split in ("validation", "test")),
            f"{x['cpu_seconds'] / 60:.0f}",
        ]
        for name in _MODELS
        if (x := results.get(name))
    )
    header = ["Preset", "Rule", "Parameters", "Validation, %", "Test, %", "Core minutes"]
    return table(header, rows, 2)


if __name__ == "__main__":
    command("many", main, render, __doc__)
