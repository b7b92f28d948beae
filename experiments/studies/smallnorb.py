"""The matrix capsule paper's tests on smallNORB: new objects, and then new viewpoints.

The subfolder smallnorb of --data-dir holds the six original files, or the JPEG copy.
"""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx

from capsjax import data, training
from capsjax._settings import NAMED_SETS
from capsjax.data._dataset import entries_of, subset
from experiments.bench.tables import table
from experiments.studies._lab import Lab, command
from experiments.studies._measures import matched_cnn
from experiments.studies._norb_copy import write_files
from experiments.studies._recipes import PAPER, QUICK, QUICK_MATRIX, Recipe, short
from experiments.studies._tables import Result, Results, by_model, minutes, percent


class SmallCNN(nnx.Module):
    """The control: the windows of `matrix-small`, and about as many parameters."""

    def __init__(self, input_shape: Sequence[int], num_classes: int, *, rngs: nnx.Rngs) -> None:
        self.conv_1 = nnx.Conv(input_shape[-1], 32, (5, 5), 2, padding="VALID", rngs=rngs)
        self.conv_2 = nnx.Conv(32, 64, (3, 3), 2, padding="VALID", rngs=rngs)
        self.conv_3 = nnx.Conv(64, 80, (3, 3), padding="VALID", rngs=rngs)
        self.classes = nnx.Linear(80, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for conv in (self.conv_1, self.conv_2, self.conv_3):
            x = jax.nn.relu(conv(x))
        return self.classes(x.mean((-3, -2)))


_CAPSULES: dict[str, Recipe] = {
    "quick": QUICK_MATRIX,
    "cpu": {"preset": "matrix-small"},
    "paper": {"preset": "matrix"} | PAPER["matrix"],
}
_CNN: Recipe = {"model": SmallCNN, "muon": True, "loss": "margin", "learning_rate": 8e-3}
_MODELS = {
    "capsules": "Capsules",
    "cnn": "CNN",
    "shorter": "Capsules, shorter",
    "once": "Capsules, shorter, one iteration",
}
_NEW_OBJECTS = [
    "capsules-seed0",
    "capsules-seed1",
    "cnn-seed0",
    "cnn-seed1",
    "shorter-seed0",
    "shorter-seed1",
    "once-seed0",
]
_SHORTER_STEPS = {"quick": 2, "cpu": 12_000, "paper": 200_000}
_VIEW_STEPS = {"quick": 2, "cpu": 2500, "paper": 200_000}
_PUBLISHED = {"capsules": "97.8"}
_PUBLISHED_VIEWS = {
    "azimuth": "86.5",
    "azimuth-cnn": "80.0",
    "elevation": "87.7",
    "elevation-cnn": "82.2",
}


def _with_files(lab: Lab, *, with_angles: bool) -> Lab:
    """A lab whose data is in the original format."""
    if lab.data_dir is None or not (lab.data_dir / "smallnorb" / "test").is_dir():
        return lab
    root = lab.runs / ("test-objects" if with_angles else "all-objects")
    if not (root / "smallnorb").exists():
        write_files(lab.data_dir / "smallnorb", root / "unfinished", with_angles=with_angles)
        (root / "unfinished").rename(root / "smallnorb")
    return dataclasses.replace(lab, data_dir=root)


def _like_capsules(lab: Lab) -> Recipe:
    """The length, the augmentation and the weight decay that the capsules have."""
    recipe = NAMED_SETS["smallnorb"].recipes["matrix-small"]
    names = ("steps", "rotate", "zoom", "jitter", "weight_decay")
    return {name: recipe[name] for name in names} | (QUICK if lab.budget == "quick" else {})


def _new_objects(lab: Lab, name: str) -> Result:
    model, seed = name.split("-seed")
    shorter = _CAPSULES[lab.budget] | {"steps": _SHORTER_STEPS[lab.budget]}
    recipe = {
        "capsules": _CAPSULES[lab.budget],
        "cnn": _CNN | _like_capsules(lab),
        "shorter": shorter,
        "once": shorter | {"iterations": 1},
    }[model]
    run, result = lab.train("smallnorb", **recipe, validation_share=0, seed=int(seed))
    return result | {"multi_crop_accuracy": training.evaluate(run, multi_crop=True).accuracy}


def _with_familiar_validation(lab: Lab, name: str) -> data.Dataset:
    """As in the paper, networks are matched on the familiar views of the test objects."""
    folder = lab.data_dir and lab.data_dir / "smallnorb"
    dataset = data.load(name, data_dir=folder, validation_share=0)
    all_views = data.load("smallnorb", data_dir=folder, validation_share=0).test
    new = {entry.identity for entry in entries_of(dataset.test)}
    is_familiar = [entry.identity not in new for entry in entries_of(all_views)]
    familiar = subset(all_views, np.flatnonzero(is_familiar), "the test objects' familiar views")
    return dataclasses.replace(dataset, validation=familiar)


def _new_views(lab: Lab, views: str) -> None:
    name = f"smallnorb:{views}"
    dataset = _with_familiar_validation(lab, name)
    steps = _VIEW_STEPS[lab.budget]
    _, capsules = lab.train(name, dataset, **_CAPSULES[lab.budget] | short(steps))
    lab.save("smallnorb", views, capsules)
    recipe = _CNN | _like_capsules(lab) | {"preset": None, "dataset": dataset}
    lab.save("smallnorb", f"{views}-cnn", matched_cnn(lab, name, capsules, steps, recipe)[1])


def main(lab: Lab) -> None:
    """Train on all 25 objects for a fixed length; then on some views, with a matched CNN."""
    for name in lab.chosen([*_NEW_OBJECTS, "azimuth", "elevation"]):
        if name in _NEW_OBJECTS:
            lab.save("smallnorb", name, _new_objects(_with_files(lab, with_angles=False), name))
        else:
            _new_views(_with_files(lab, with_angles=True), name)


def _each_seed(runs: Sequence[Result], key: str) -> str:
    mean = percent(float(np.mean([x[key] for x in runs])))
    return f"{mean} ({', '.join(percent(x[key]) for x in runs)})" if len(runs) > 1 else mean


def render(results: Results) -> str:
    """The accuracy on new objects, with each seed's; and that in familiar and in new views."""
    objects = (
        [
            _MODELS[model],
            f"{runs[0]['parameters']:,}",
            f"{runs[0]['steps']:,}",
            _each_seed(runs, "test_accuracy"),
            _each_seed(runs, "multi_crop_accuracy"),
            minutes(runs[0]),
            _PUBLISHED.get(model, "-"),
        ]
        for model, runs in by_model(results, list(_MODELS)).items()
    )
    views = (
        [
            f"{name.removesuffix('-cnn').title()}s",
            "CNN" if name.endswith("-cnn") else "Capsules",
            f"{results[name]['steps']:,}",
            percent(results[name]["validation_accuracy"]),
            percent(results[name]["test_accuracy"]),
            published,
        ]
        for name, published in _PUBLISHED_VIEWS.items()
        if name in results
    )
    header = ["Steps", "Centre crop, %", "13 crops, %", "Core minutes", "Published, %"]
    first = table(["New objects", "Parameters", *header], objects)
    header = ["Steps", "Familiar views, %", "New views, %", "Published new views, %"]
    return f"{first}\n{table(['Unseen', 'Network', *header], views, 2)}"


if __name__ == "__main__":
    command("smallnorb", main, render, __doc__)
