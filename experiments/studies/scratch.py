"""The presets from scratch, on brain MRI and on a part of CIFAR-10."""

import functools

import numpy as np

from capsjax import data
from experiments.bench.tables import table
from experiments.studies._lab import Lab, command
from experiments.studies._recipes import QUICK, QUICK_MATRIX
from experiments.studies._tables import Results, percent

_CIFAR_IMAGES = 2000
_AS_ON_DIGITS = {"steps": 300, "learning_rate": 0.01, "weight_decay": 0, "standardize": False}
_RUNS = {
    "brain-matrix-small": ("brain", "matrix-small", {}),
    "brain-cnn": ("brain", "cnn", {}),
    "cifar-digits-recipe": ("cifar", "matrix-small", _AS_ON_DIGITS),
    "cifar-matrix-small": ("cifar", "matrix-small", {}),
    "cifar-cnn": ("cifar", "cnn", {}),
}


@functools.cache
def _load(lab: Lab, name: str) -> data.Dataset:
    """CIFAR-10 is cut to the size of a user's own set."""
    whole = lab.load_folder(name)
    if name != "cifar":
        return whole
    splits = {}
    random = np.random.default_rng(0)
    for key, count in (("train", _CIFAR_IMAGES), ("validation", 1000), ("test", 2000)):
        rows = random.permutation(len(split := getattr(whole, key)))[:count]
        splits[key] = split.images(rows), split.labels[rows]
    return data.load(splits, class_names=whole.class_names, holdout="random")


def main(lab: Lab) -> None:
    """Train each preset on each set."""
    for name in lab.chosen(_RUNS):
        source, preset, changes = _RUNS[name]
        quick = QUICK_MATRIX if preset == "matrix-small" else QUICK
        recipe = {"preset": preset} | changes | (quick if lab.budget == "quick" else {})
        lab.save("scratch", name, lab.train(source, _load(lab, source), **recipe)[1])


def render(results: Results) -> str:
    """One row per run."""
    rows = (
        [
            "Brain MRI" if source == "brain" else f"CIFAR-10, {_CIFAR_IMAGES:,} images",
            f"`{preset}`" + ", as on digits" * (changes == _AS_ON_DIGITS),
            f"{x['steps']:,} x {x['settings']['batch_size']}",
            *(percent(x[f"{split}_accuracy"]) for split in ("validation", "test")),
            f"{x['cpu_seconds'] / 60:.0f}",
        ]
        for name, (source, preset, changes) in _RUNS.items()
        if (x := results.get(name))
    )
    header = ["Data", "Preset", "Steps x batch", "Validation, %", "Test, %", "Core minutes"]
    return table(header, rows, 2)


if __name__ == "__main__":
    command("scratch", main, render, __doc__)
