"""Train on shifted digits and test on affine ones, against a CNN of the same plain accuracy.

The test set is generated here, from MNIST's test digits. It is not affNIST.
"""

from capsjax import training
from experiments.bench.tables import table
from experiments.studies._lab import Lab, command
from experiments.studies._measures import matched_cnn
from experiments.studies._recipes import PAPER, QUICK_CAPSNET, QUICK_MATRIX, Recipe
from experiments.studies._tables import Result, Results, minutes, percent

_NETWORKS: dict[str, dict[str, Recipe]] = {
    "quick": {"em": QUICK_MATRIX, "dynamic": QUICK_CAPSNET},
    # At 29 pixels there are half as many votes, and the last windows take in a whole digit.
    "cpu": {
        "em": {"preset": "matrix-small", "image_size": 29},
        "dynamic": {"preset": "capsnet-small", "image_size": 29, "epochs": 1},
    },
    "paper": {
        "em": {"preset": "matrix"} | PAPER["matrix"],
        "dynamic": {"preset": "capsnet"} | PAPER["capsnet"],
    },
}
_FIRST_CNN_STEPS = {"quick": 2, "cpu": 3000, "paper": 5000}
MODELS = ("em", "cnn-em", "dynamic", "cnn-dynamic")


def train(lab: Lab, name: str) -> tuple[training.Run, Result]:
    """The network of a rule, or with `cnn-RULE` the CNN that matches it."""
    rule = name.removeprefix("cnn-")
    # The data set does the shifting.
    run, result = lab.train("affine_mnist", **_NETWORKS[lab.budget][rule], shift=0)
    if name == rule:
        return run, result
    return matched_cnn(lab, "affine_mnist", result, _FIRST_CNN_STEPS[lab.budget])


def label(name: str, result: Result) -> str:
    """A network in words."""
    rule = name.removeprefix("cnn-")
    return f"`{result['preset']}`, {'matched to ' * (name != rule)}`{rule}`"


def main(lab: Lab) -> None:
    """Train each capsule network, and then find its match."""
    for name in lab.chosen(MODELS):
        lab.save("viewpoint", name, train(lab, name)[1])


def render(results: Results) -> str:
    """The accuracy on familiar and on new viewpoints."""
    rows = (
        [
            label(name, x),
            f"{x['parameters']:,}",
            f"{x['steps'] * x['settings']['batch_size']:,}",
            minutes(x),
            percent(x["validation_accuracy"]),
            percent(x["test_accuracy"]),
        ]
        for name in MODELS
        if (x := results.get(name))
    )
    header = ["Network", "Parameters", "Images seen", "Core minutes", "Shifted, %", "Affine, %"]
    return table(header, rows)


if __name__ == "__main__":
    command("viewpoint", main, render, __doc__)
