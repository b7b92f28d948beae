"""Matrix capsules on smallNORB: all views, then unseen azimuths and elevations against a CNN.

Preparing the data needs TensorFlow, once.
"""

from capsjax import training
from experiments.bench.tables import table
from experiments.studies._lab import Lab, command
from experiments.studies._measures import matched_cnn
from experiments.studies._recipes import PAPER, QUICK_MATRIX
from experiments.studies._tables import Results, percent

_NETWORKS = {
    "quick": QUICK_MATRIX,
    "cpu": {"preset": "matrix-small", "epochs": 15},
    "paper": {"preset": "matrix"} | PAPER["matrix"],
}
_FIRST_CNN_STEPS = {"quick": 2, "cpu": 1000, "paper": 10_000}
_VIEWS = {"all": "", "azimuth": ":azimuth", "elevation": ":elevation"}
_PUBLISHED = {
    "all": "98.2",
    "azimuth": "86.5",
    "azimuth-cnn": "80.0",
    "elevation": "87.7",
    "elevation-cnn": "82.2",
}


def main(lab: Lab) -> None:
    """Train on each choice of views; where some are held out, match a CNN on the familiar ones."""
    for name in lab.chosen(_VIEWS):
        data = f"tfds:smallnorb{_VIEWS[name]}"
        run, result = lab.train(data, **_NETWORKS[lab.budget])
        crops = training.evaluate(run, lab.load(data), multi_crop=True).accuracy
        lab.save("smallnorb", name, result | {"multi_crop_accuracy": crops})
        if name != "all":
            _, cnn = matched_cnn(lab, data, result, _FIRST_CNN_STEPS[lab.budget])
            lab.save("smallnorb", f"{name}-cnn", cnn)


def render(results: Results) -> str:
    """The accuracy on the familiar views of the validation split, and on the test views."""
    keys = ("validation_accuracy", "test_accuracy", "multi_crop_accuracy")
    rows = (
        [name, *(percent(x[key]) if key in x else "-" for key in keys), _PUBLISHED[name]]
        for name, x in results.items()
    )
    return table(["Views", "Validation, %", "Test, %", "With 13 crops, %", "Published, %"], rows)


if __name__ == "__main__":
    command("smallnorb", main, render, __doc__)
