"""Put the studies' MNIST networks into the package, as `pretrained:PRESET`."""

import json
import shutil
from pathlib import Path

import numpy as np
import tyro

from capsjax import training
from capsjax._runs import arrays_of
from experiments.studies import accuracy, turning
from experiments.studies._lab import Lab

# Each preset and its result. A shipped network is frozen: a better one gets a new name.
PRESETS = {
    "matrix-small": "accuracy/matrix-small-mnist",
    "efficient": "accuracy/efficient-mnist",
    "oriented": "turning/all-oriented",
}
_PACKAGE = Path(__file__).parents[2] / "src" / "capsjax" / "pretrained"
# A decoder is nine times the size of its classifier and only draws pictures, so its kernels are
# rounded to whole steps, this many either side of zero. The classifier is stored exactly.
_DECODER_STEPS = 15


def pack(run: training.Run, folder: Path) -> None:
    """Write a run without its optimiser state, and without the place of its data."""
    arrays = {name: np.asarray(x) for name, x in arrays_of(run.model).items()}
    for name in [x for x in arrays if x.startswith("decoder/") and x.endswith("/kernel")]:
        arrays[f"{name}:scale"] = scale = np.abs(arrays[name]).max(0) / _DECODER_STEPS
        arrays[name] = np.round(arrays[name] / scale).astype(np.int8)
    config = json.loads((run.path / "config.json").read_text())
    config["data"]["place"][1:] = None, None
    folder.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(folder / "weights.npz", **arrays)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    shutil.copy(run.path / "result.json", folder)


def main(data_dir: Path | None = None, runs: Path = Lab.runs) -> None:
    """Pack the runs that are not shipped yet, training them first if need be.

    Args:
        data_dir: A folder with the subfolder mnist, in place of downloading it.
        runs: Where the accuracy study keeps its run folders.
    """
    lab = Lab(data_dir=data_dir, runs=runs)
    for preset, result in PRESETS.items():
        study, name = result.split("/")
        if not (_PACKAGE / preset).exists():
            train = {"accuracy": accuracy.train, "turning": turning.train}[study]
            pack(train(lab, name)[0], _PACKAGE / preset)


if __name__ == "__main__":
    tyro.cli(main)
