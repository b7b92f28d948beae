from types import SimpleNamespace

import jax
import numpy as np
import pytest
from PIL import Image

from capsjax import training
from tests.helpers import TINY, stripes, write_folder

# Scripts that the tests run in processes of their own.
collect_ignore = [
    "routing/sharded.py",
    "routing/ungathered.py",
    "training/four_devices.py",
    "training/interrupted.py",
]

jax.config.update("jax_numpy_rank_promotion", "raise")

_BLANK = SimpleNamespace(plot_curves=lambda *_: Image.new("RGB", (32, 32)))


@pytest.fixture(scope="session")
def stripes_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "stripes.npz"
    images, labels = stripes(60)
    np.savez(path, images=images, labels=labels)
    return path


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A run that has learnt a folder of images with awkward class names. Do not change it."""
    root = tmp_path_factory.mktemp("trained")
    write_folder(root / "data", *stripes(90), names=("=1+1", "[bold]é $x^$", "b\x1b[31m"))
    settings = TINY | {"steps": 40, "checkpoint_every": 20, "learning_rate": 0.01, "shift": 0}
    return training.train(root / "data", root / "run", progress=False, **settings)


@pytest.fixture(autouse=True)
def _blank_curves(request, monkeypatch):
    """Drawing is a tenth of a tiny run. The shared runs and the whole tests draw their curves."""
    if request.node.get_closest_marker("whole") is None:
        monkeypatch.setattr("capsjax.training._loop.pictures", _BLANK)
