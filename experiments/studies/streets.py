"""A capsule decoder beside a plain one, on a ResNet-18 and CamVid's street scenes."""

from pathlib import Path

import numpy as np
from PIL import Image

from capsjax import data, training
from experiments.bench.tables import table
from experiments.studies._lab import Lab, command
from experiments.studies._recipes import QUICK
from experiments.studies._tables import Results

_VOID = 11
_HEADS = {"capsules": {}, "plain": {"head": "plain"}}
_RECIPE = {"preset": "backbone-masks", "steps": 1200, "checkpoint_every": 300, "flip": True}


def iou_of_files(predicted: list[Path], true: list[Path]) -> float:
    """The mean IoU by NumPy alone, as a check of `evaluate`."""
    confusion = np.zeros((_VOID + 1, _VOID))
    for pair in zip(true, predicted, strict=True):
        np.add.at(confusion, tuple(np.asarray(Image.open(path)) for path in pair), 1)
    confusion = confusion[:_VOID]
    both = confusion.diagonal()
    return float(np.mean(both / (confusion.sum(0) + confusion.sum(1) - both)))


def main(lab: Lab) -> None:
    """Train each decoder with its backbone, and check the figure from the predicted files."""
    folder = lab.data_folder("streets")
    dataset = data.load(
        folder, masks=folder, ignore_label=_VOID, background="none", holdout="random"
    )
    recipe = _RECIPE | (QUICK if lab.budget == "quick" else {})
    for name in lab.chosen(_HEADS):
        run, result = lab.train("streets", dataset, **recipe, **_HEADS[name])
        found = training.predict(run, folder / "test", out=run.path / "predict")
        true = [folder / "testannot" / x.path.name for x in found]
        checked = iou_of_files([x.files[0] for x in found], true)
        lab.save("streets", name, result | {"iou_of_files": checked})


def render(results: Results) -> str:
    """One row per decoder."""
    keys = ("validation_iou", "test_iou", "iou_of_files", "test_dice")
    rows = (
        [name.title(), *(f"{x[key]:.3f}" for key in keys), f"{x['cpu_seconds'] / 60:.0f}"]
        for name, x in results.items()
    )
    header = ["Decoder", "Validation IoU", "Test IoU", "From the files", "Test Dice"]
    return table([*header, "Core minutes"], rows)


if __name__ == "__main__":
    command("streets", main, render, __doc__)
