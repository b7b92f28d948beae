"""Digits at any angle: oriented capsules beside pooling on their stem, and beside a CNN."""

import numpy as np
from scipy.ndimage import rotate

import capsjax
from capsjax import data, training
from experiments.bench.tables import table
from experiments.studies._lab import Lab, command
from experiments.studies._measures import thinned
from experiments.studies._recipes import QUICK, Recipe
from experiments.studies._tables import Result, Results, percent

_FEW = 20
_TITLES = {
    "oriented": "`oriented`",
    "pooling": "Its stem with pooling",
    "upright": "`cnn`, upright",
    "turned": "`cnn`, at all angles",
}
_NAMES = [f"{size}-{model}" for size in ("all", "few") for model in _TITLES]
_CNN: Recipe = {"preset": "cnn", "zoom": 0.1, "shift": 1, "batch_size": 32, "muon": True}
# The steps of the oriented networks, and those that take the CNN as long.
_STEPS = {"all": (8000, 32_000), "few": (800, 3200)}


def _recipe(size: str, model: str) -> Recipe:
    steps, as_long = _STEPS[size]
    return {
        "oriented": {"preset": "oriented", "steps": steps},
        "pooling": {"preset": "oriented", "head": "average_pool", "steps": steps},
        "upright": _CNN | {"steps": steps, "rotate": 22.5},
        "turned": _CNN | {"steps": as_long, "rotate": 180},
    }[model]


def train(lab: Lab, name: str) -> tuple[training.Run, Result]:
    """One of the study's runs."""
    size, model = name.split("-")
    recipe = _recipe(size, model) | (QUICK if lab.budget == "quick" else {})
    if size == "all":
        return lab.train("mnist", **recipe)
    # One validation, so that no further labels pick the checkpoint.
    recipe |= {"checkpoint_every": recipe["steps"], "standardize": False}
    return lab.train("mnist-few", thinned(lab.load("mnist"), _FEW, 0), **recipe)


def at_any_angle(run: training.Run, split: data.Split, count: int) -> Result:
    """The accuracy at uniformly random angles, and how well the true class's pose tells them."""
    rows = np.arange(count)
    images = split.images(rows)
    labels = split.labels[rows]
    angles = np.random.default_rng(0).uniform(0, 360, count)
    turned = np.stack(
        [rotate(x, angle, reshape=False, order=1) for x, angle in zip(images, angles, strict=True)]
    )
    found: Result = {"any_angle_accuracy": training.evaluate(run, (turned, labels)).accuracy}
    if run.settings.head == "shared":
        before, after = (training.embed(run, x)[rows, labels] for x in (images, turned))
        errors = np.abs(
            (np.asarray(capsjax.angle_between(before, after)) - angles + 180) % 360 - 180
        )
        found |= {
            "median_error": float(np.median(errors)),
            "within_10": float((errors < 10).mean()),
        }
    return found


def main(lab: Lab) -> None:
    """Train on upright digits, except for the last CNN, and test at all angles."""
    test = lab.load("mnist").test
    for name in lab.chosen(_NAMES):
        run, result = train(lab, name)
        lab.save(
            "turning",
            name,
            result | at_any_angle(run, test, 50 if lab.budget == "quick" else len(test)),
        )


def render(results: Results) -> str:
    """One row per network and amount of data."""
    rows = []
    for name in (name for name in _NAMES if name in results):
        size, model = name.split("-")
        x = results[name]
        digits = "All" if size == "all" else f"{_FEW} a class"
        accuracies = percent(x["test_accuracy"]), percent(x["any_angle_accuracy"])
        error = f"{x['median_error']:.1f}" if "median_error" in x else "-"
        rows.append(
            [
                digits,
                _TITLES[model],
                f"{x['parameters']:,}",
                *accuracies,
                error,
                f"{x['cpu_seconds'] / 60:.0f}",
            ]
        )
    header = [
        "Digits",
        "Network",
        "Parameters",
        "Upright, %",
        "Any angle, %",
        "Median error, degrees",
        "Core minutes",
    ]
    return table(header, rows, 2)


if __name__ == "__main__":
    command("turning", main, render, __doc__)
