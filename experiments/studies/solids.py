"""ModelNet10 at any rotation: point capsules beside pooling, a PointNet and principal axes."""

import itertools
from collections.abc import Sequence

import numpy as np
from flax import nnx
from jaxtyping import Array
from scipy.spatial.transform import Rotation

import capsjax
from capsjax import data, training
from experiments.bench.tables import table
from experiments.studies._lab import Lab, command
from experiments.studies._recipes import QUICK, Recipe
from experiments.studies._solids import generated, read_modelnet
from experiments.studies._tables import Result, Results, percent

_TITLES = {
    "capsules": "`points`",
    "pooling": "Its stem with pooling",
    "pointnet": "A PointNet, at all rotations",
}
_POINTNET_POINTS = 512
_HALF_TURN_CLASSES = ("bathtub", "table")
_HALF_TURN = np.diag([-1.0, -1.0, 1.0])


class PointNet(nnx.Module):
    """The same small network on each of a cloud's first points, their maximum, and another."""

    def __init__(self, input_shape: Sequence[int], num_classes: int, *, rngs: nnx.Rngs) -> None:
        layers = []
        for inputs, outputs in itertools.pairwise((3, 32, 64, 128)):
            norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)
            layers += [nnx.Linear(inputs, outputs, rngs=rngs), norm, nnx.relu]
        self.each = nnx.Sequential(*layers)
        self.hidden = nnx.Linear(128, 256, rngs=rngs)
        self.norm = nnx.BatchNorm(256, momentum=0.9, rngs=rngs)
        self.classes = nnx.Linear(256, num_classes, rngs=rngs)

    def __call__(self, points: Array) -> Array:
        peaks = self.each(points[:, :_POINTNET_POINTS]).max(1)
        return self.classes(nnx.relu(self.norm(self.hidden(peaks))))


_SHARED: Recipe = {"zoom": 0.2, "flip": True, "class_weights": "balanced"}
_POINTS: Recipe = _SHARED | {
    "preset": "points",
    "channels": 128,
    "steps": 3500,
    "batch_size": 32,
    "learning_rate": 3e-3,
    "weight_decay": 0.2,
}
_RECIPES: dict[str, Recipe] = {
    "capsules": _POINTS,
    "pooling": _POINTS | {"head": "average_pool"},
    "pointnet": _SHARED
    | {"model": PointNet, "steps": 12_000, "rotate": 180, "learning_rate": 3e-3},
}


def _objects(lab: Lab, split: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    if lab.budget == "quick":
        return generated(12, 64, seed)
    return read_modelnet(lab.data_folder("modelnet") / "modelnet10.npz", split, seed)


def _principal_axes(clouds: np.ndarray) -> np.ndarray:
    """Each axis, times the cloud's third moment along it: a pose with no learning."""
    clouds = clouds - clouds.mean(1, keepdims=True)
    axes = np.linalg.eigh(clouds.mT @ clouds)[1]
    skews = ((clouds @ axes) ** 3).mean(1, keepdims=True)
    # The least lopsided axis has the least sure direction, so the other two settle it.
    return axes * np.sign(skews) * (np.abs(skews) > np.abs(skews).min(-1, keepdims=True))


def _errors(before: np.ndarray, after: np.ndarray, true: np.ndarray, names: np.ndarray) -> Result:
    """The medians, in degrees, by which the rotations between some poses miss the true ones."""
    left = true.mT @ np.asarray(capsjax.rotation_between(before, after), float)
    plain, halved = (
        np.degrees(Rotation.from_matrix(x).magnitude()) for x in (left, left @ _HALF_TURN)
    )
    allowed = np.where(np.isin(names, _HALF_TURN_CLASSES), np.minimum(plain, halved), plain)
    return {
        "all": float(np.median(allowed)),
        "all, plain": float(np.median(plain)),
        **{name: float(np.median(allowed[names == name])) for name in np.unique(names)},
    }


def at_any_rotation(lab: Lab, run: training.Run) -> Result:
    """Each test object's second sample is rotated at random, and compared with its first."""
    upright, names = _objects(lab, "test", 1)
    other, _ = _objects(lab, "test", 2)
    rotations = Rotation.from_quat(
        np.random.default_rng(0).normal(size=(len(names), 4))
    ).as_matrix()
    turned = np.float32(other @ rotations.mT)
    scores, unturned = (
        np.array([[*x.activations.values()] for x in training.predict(run, clouds)])
        for clouds in (turned, other)
    )
    changes = np.abs(scores - unturned).max(-1)
    found: Result = {
        "any_rotation_accuracy": float(
            (np.take(run.class_names, scores.argmax(-1)) == names).mean()
        ),
        "largest_change": float(changes.max()),
        "changes_over_1e-4": int((changes > 1e-4).sum()),
    }
    if run.settings.head == "shared":
        best = np.arange(len(names)), scores.argmax(-1)
        poses = (training.embed(run, x)[best] for x in (upright, turned))
        found["errors"] = _errors(*poses, rotations, names)
        found["axes_errors"] = _errors(*map(_principal_axes, (upright, turned)), rotations, names)
    return found


def main(lab: Lab) -> None:
    """Train for a fixed length on all of the training objects, and test at random rotations."""
    splits = {"train": _objects(lab, "train", 0), "test": _objects(lab, "test", 1)}
    dataset = data.load(splits, axes="npc", validation_share=0)
    for name in lab.chosen(_RECIPES):
        recipe = _RECIPES[name] | (QUICK if lab.budget == "quick" else {})
        run, result = lab.train("modelnet", dataset, **recipe)
        lab.save("solids", name, result | at_any_rotation(lab, run))


def render(results: Results) -> str:
    """One row per network, and then the rotations' errors."""
    rows = [
        [
            title,
            f"{x['parameters']:,}",
            percent(x["test_accuracy"]),
            percent(x["any_rotation_accuracy"]),
            f"{x['cpu_seconds'] / 60:.0f}",
        ]
        for name, title in _TITLES.items()
        if (x := results.get(name))
    ]
    text = table(
        ["Network", "Parameters", "Upright, %", "Any rotation, %", "Core minutes"], rows, 1
    )
    if "capsules" not in results:
        return text
    ours, axes = results["capsules"]["errors"], results["capsules"]["axes_errors"]
    errors = [[name, f"{ours[name]:.1f}", f"{axes[name]:.1f}"] for name in ours]
    return f"{text}\n{table(['Median error, degrees', 'Poses', 'Principal axes'], errors, 1)}"


if __name__ == "__main__":
    command("solids", main, render, __doc__)
