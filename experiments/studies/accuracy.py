"""The presets' accuracy on the whole test sets of MNIST and Fashion-MNIST."""

from typing import Any

from experiments.studies._lab import Lab, command

# On two cores, MNIST gets each preset as it is.
RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "matrix-small-mnist": ("mnist", {"preset": "matrix-small"}),
    "capsnet-mnist": ("mnist", {"preset": "capsnet"}),
    "efficient-mnist": ("mnist", {"preset": "efficient"}),
}


def main(lab: Lab) -> None:
    """Train each preset."""
    for name in lab.chosen(RUNS):
        data, settings = RUNS[name]
        lab.save("accuracy", name, lab.train(data, **settings)[1])


if __name__ == "__main__":
    command(main, __doc__)
