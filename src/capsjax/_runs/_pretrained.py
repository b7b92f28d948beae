"""The trained networks that ship with the package, named `pretrained:PRESET`.

Each is a folder with a run's `config.json` and `result.json`, and `weights.npz` in place of
checkpoints. An array `NAME` with a `NAME:scale` beside it is stored as integers times that scale.
"""

from pathlib import Path

import numpy as np

from capsjax._errors import InputError

PREFIX = "pretrained:"
_FOLDER = Path(__file__).parents[1] / "pretrained"


def find(name: str) -> Path:
    """The folder of `pretrained:PRESET`."""
    folders = {PREFIX + path.parent.name: path.parent for path in _FOLDER.glob("*/weights.npz")}
    if name not in folders:
        raise InputError(f"There is no {name}. There are: {', '.join(sorted(folders))}.")
    return folders[name]


def is_pretrained(folder: Path) -> bool:
    """Whether a run's folder is one of the package's."""
    return folder.parent == _FOLDER


def read_weights(folder: Path) -> dict[str, np.ndarray]:
    """A network's variables by name."""
    with np.load(folder / "weights.npz") as file:
        names = (name for name in file if not name.endswith(":scale"))
        return {name: file[name] * file.get(f"{name}:scale", np.float32(1)) for name in names}
