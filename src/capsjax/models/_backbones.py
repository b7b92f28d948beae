"""The table of pretrained networks that `--backbone` takes."""

import functools
import importlib.util
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flax import nnx

from capsjax._errors import InputError
from capsjax.models._resnet import ResNet, from_torch


class Backbone(NamedTuple):
    """A network that maps grey or colour images from 0 to 1 to a grid of features.

    Its method `stages` gives that grid after two others, each twice as fine and half as wide.
    """

    build: Callable[..., ResNet]  # It takes `dtype` and `rngs`.
    load: Callable[
        [Mapping[str, np.ndarray]], dict[str, np.ndarray]
    ]  # Renames the published arrays.
    width: int  # The features of a cell.
    stride: int  # The pixels from one cell to the next.
    repository: str  # At huggingface.co, with the file model.safetensors.
    revision: str


BACKBONES = {
    "resnet18": Backbone(
        functools.partial(ResNet, (2, 2, 2, 2), False),
        from_torch,
        512,
        32,
        "timm/resnet18.a1_in1k",
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    ),
    "resnet50": Backbone(
        functools.partial(ResNet, (3, 4, 6, 3), True),
        from_torch,
        2048,
        32,
        "timm/resnet50.a1_in1k",
        "767268603ca0cb0bfe326fa87277f19c419566ef",
    ),
}


def kind_of_backbone(name: str) -> str:
    """The entry of the table that a name or a file is."""
    if name in BACKBONES:
        return name
    published = _read(name)
    for kind, backbone in BACKBONES.items():
        if {k: x.shape for k, x in backbone.load(published).items()} == _shapes(backbone):
            return kind
    raise InputError(f"{name} holds the weights of none of {', '.join(BACKBONES)}.")


def backbone_arrays(name: str, kind: str) -> dict[str, np.ndarray]:
    """The published weights, under their names in a network whose `backbone` they are."""
    arrays = BACKBONES[kind].load(_read(name))
    return {f"backbone/{key}": x.astype(np.float32) for key, x in arrays.items()}


def _shapes(backbone: Backbone) -> dict[str, tuple[int, ...]]:
    state = nnx.state(nnx.eval_shape(lambda: backbone.build(dtype=None, rngs=nnx.Rngs(0))))
    return {"/".join(map(str, path)): x.shape for path, x in nnx.to_flat_state(state)}


def _read(name: str) -> dict[str, np.ndarray]:
    path = Path(name).expanduser()
    if name not in BACKBONES and not path.is_file():
        raise InputError(
            f"backbone must be {', '.join(BACKBONES)} or a .safetensors file, but there is no "
            f"file {name}."
        )
    if not all(map(importlib.util.find_spec, ("safetensors", "huggingface_hub"))):
        raise InputError("A backbone needs the extra of that name: pip install 'capsjax[backbone]'")
    import huggingface_hub
    import safetensors.numpy

    if name in BACKBONES:
        *_, repository, revision = BACKBONES[name]
        try:
            path = Path(
                huggingface_hub.hf_hub_download(repository, "model.safetensors", revision=revision)
            )
        except Exception as error:  # Its own kinds, and those of its HTTP library.
            raise OSError(
                f"Could not download {repository} ({type(error).__name__}). On another machine, "
                f"get https://huggingface.co/{repository}/resolve/{revision}/model.safetensors and "
                "give that file as --backbone."
            ) from None
    try:
        return safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is no safetensors file: {error}") from None
