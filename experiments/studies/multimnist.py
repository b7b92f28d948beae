"""Two overlapping digits: CapsNet, which also draws each of them, against the CNN."""

import shutil
import tempfile
from pathlib import Path

from capsjax import training
from experiments.bench.tables import table
from experiments.studies._lab import Lab, command
from experiments.studies._recipes import PAPER, QUICK_CAPSNET, cnn_like
from experiments.studies._tables import Results, percent

_NETWORKS = {
    "quick": QUICK_CAPSNET,
    # At 28 pixels a network twice as wide is quicker than at 36, and learns as much per image.
    "cpu": {"preset": "capsnet-small", "image_size": 28},
    "paper": {"preset": "capsnet"} | PAPER["capsnet"],
}
_PUBLISHED = {"capsnet": "94.8", "cnn": "91.9"}


def main(lab: Lab) -> None:
    """Train both networks on the same images, and draw the first ten test images' digits."""
    for name in lab.chosen(_PUBLISHED):
        # The data set does the shifting.
        run, result = lab.train("multimnist", **_NETWORKS[lab.budget], shift=0)
        if name == "cnn":
            _, result = lab.train("multimnist", **cnn_like(run.settings))
        else:
            with tempfile.TemporaryDirectory() as scratch:
                training.inspect(run, lab.load("multimnist").test.images(range(10)), out=scratch)
                shutil.copy(Path(scratch, "reconstructions.png"), lab.folder("multimnist"))
        lab.save("multimnist", name, result)


def render(results: Results) -> str:
    """The share of the images in which both digits are found."""
    rows = (
        [
            f"`{x['preset']}`",
            f"{x['parameters']:,}",
            f"{x['steps'] * x['settings']['batch_size']:,}",
            f"{x['cpu_seconds'] / 60:.0f}",
            *(percent(x[f"{split}_accuracy"]) for split in ("validation", "test")),
            _PUBLISHED[name],
        ]
        for name, x in results.items()
    )
    header = ["Network", "Parameters", "Images seen", "Core minutes", "Validation, %", "Test, %"]
    return table([*header, "Published, %"], rows)


if __name__ == "__main__":
    command("multimnist", main, render, __doc__)
