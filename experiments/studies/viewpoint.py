"""Train on shifted digits and test on affine ones, against a CNN of the same plain accuracy.

The test set is generated here, from MNIST's test digits. It is not affNIST.
"""

from experiments.bench.tables import table
from experiments.studies._lab import Lab, command
from experiments.studies._measures import matched_cnn
from experiments.studies._recipes import PAPER, QUICK_CAPSNET, short, stack
from experiments.studies._tables import Results, by_model, spread

_NETWORKS = {
    "quick": QUICK_CAPSNET,
    "cpu": stack("cpu") | short(800),
    "paper": {"preset": "capsnet"} | PAPER["capsnet"],
}
_FIRST_CNN_STEPS = {"quick": 2, "cpu": 300, "paper": 5000}
_MODELS = {"capsules": "Capsules", "cnn": "CNN, matched"}


def main(lab: Lab) -> None:
    """For each seed, train the capsule network and then find its match."""
    for name, _, seed in lab.with_seeds(["capsules"]):
        # The data set does the shifting.
        _, result = lab.train("affine_mnist", **_NETWORKS[lab.budget], shift=0, seed=seed)
        lab.save("viewpoint", name, result)
        cnn = matched_cnn(lab, "affine_mnist", result, _FIRST_CNN_STEPS[lab.budget])
        lab.save("viewpoint", f"cnn-seed{seed}", cnn)


def render(results: Results) -> str:
    """The accuracy on familiar and on new viewpoints."""
    rows = (
        [
            _MODELS[model],
            f"{runs[0]['parameters']:,}",
            " / ".join(f"{x['steps'] * x['settings']['batch_size']:,}" for x in runs),
            spread(runs, "validation_accuracy"),
            spread(runs, "test_accuracy"),
        ]
        for model, runs in by_model(results, list(_MODELS)).items()
    )
    return table(["Network", "Parameters", "Images seen, by seed", "Shifted, %", "Affine, %"], rows)


if __name__ == "__main__":
    command("viewpoint", main, render, __doc__)
