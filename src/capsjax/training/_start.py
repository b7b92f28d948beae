"""The weights that a run starts from, and which of them it trains."""

import dataclasses
import importlib.util
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from capsjax import nn
from capsjax._analysis import Forward, map_examples, sizes_of
from capsjax._checks import InputError
from capsjax._runs import Arrays, Network, Run, Skeleton, arrays_of
from capsjax._text import listed
from capsjax.data import Dataset, Preprocessing, Split
from capsjax.training._step import Learner

_BACKBONES = {"resnet18": (18, "timm/resnet18.a1_in1k"), "resnet50": (50, "timm/resnet50.a1_in1k")}
_TORCH_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_FEATURE_BYTES = 2 << 30


def backbone_depth(name: str) -> int:
    """18 or 50, for a backbone's name or file."""
    if name in _BACKBONES:
        return _BACKBONES[name][0]
    return 50 if "layer1.0.conv3.weight" in _read_backbone(name) else 18


def _read_backbone(name: str) -> dict[str, np.ndarray]:
    path = Path(name).expanduser()
    if name not in _BACKBONES and not path.is_file():
        raise InputError(
            f"backbone must be {', '.join(_BACKBONES)} or a .safetensors file, but there is no "
            f"file {name}."
        )
    if not all(map(importlib.util.find_spec, ("safetensors", "huggingface_hub"))):
        raise InputError("A backbone needs the extra of that name: pip install 'capsjax[backbone]'")
    import huggingface_hub
    import safetensors.numpy

    if name in _BACKBONES:
        repository = _BACKBONES[name][1]
        try:
            path = Path(huggingface_hub.hf_hub_download(repository, "model.safetensors"))
        except Exception as error:  # Its own kinds, and those of its HTTP library.
            raise OSError(
                f"Could not download {repository} ({type(error).__name__}). On another machine, "
                "get "
                f"https://huggingface.co/{repository}/resolve/main/model.safetensors and give that "
                "file as --backbone."
            ) from None
    try:
        return safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is no safetensors file: {error}") from None


def _backbone_arrays(name: str, like: Arrays) -> Arrays:
    weights, found = _read_backbone(name), {}
    for ours in (x for x in like if x.startswith("backbone/")):
        _, *path, kind = ours.split("/")
        x = weights.pop(theirs := ".".join([*path, _TORCH_NAMES.get(kind, kind)]), np.zeros(0))
        found[ours] = (x.transpose(2, 3, 1, 0) if x.ndim == 4 else x).astype(np.float32)
        if found[ours].shape != like[ours].shape:
            raise InputError(
                f"{name} is no ResNet-18 or ResNet-50: its {theirs} is missing or has another "
                "shape."
            )
    if spare := [x for x in weights if re.match(r"layer.*weight$", x)]:
        raise InputError(f"{name} is no ResNet-18 or ResNet-50: it also has {listed(spare)}.")
    return found


def first_arrays(
    network: Network, config: Mapping[str, Any], parent: Run | None, say: Callable[[str], None]
) -> Arrays:
    """Random weights, under those of the run of `init_from` or else of the backbone."""
    kept, lines = {} if parent is None else _kept(parent, network, config), []
    backbone = config["settings"].get("backbone")
    if backbone and not all(x in kept for x in network.shapes if x.startswith("backbone/")):
        kept |= _backbone_arrays(backbone, network.shapes)
    if parent is not None:
        params = arrays_of(network.template, nnx.Param)
        layers = [name for name, _ in nn._layers_of(network.template)]
        for title, is_kept in ((f"Kept from {parent.path}", True), ("Started anew", False)):
            names = [x for x in params if (x in kept) == is_kept]
            owners = dict.fromkeys(
                next((y for y in layers if x.startswith(f"{y}/")), x) for x in names
            )
            lines += [
                f"{title}: {', '.join(owners)} ({sum(params[x].size for x in names):,} parameters)."
            ] * bool(names)
        say("\n".join(lines))
    return network.first_arrays() | kept


def _kept(parent: Run, network: Network, config: Mapping[str, Any]) -> Arrays:
    theirs, shapes = {k: np.asarray(x) for k, x in arrays_of(parent.model).items()}, network.shapes
    if parent.preprocessing.channels == 1:  # The first convolution sees the mean of the colours.
        channels = network.input_shape[-1]
        for name, x in theirs.items():
            if (
                x.ndim == 4
                and x.shape[2] == 1
                and name in shapes
                and shapes[name].shape[2:3] == (channels,)
            ):
                theirs[name] = x.repeat(channels, 2) / channels
    kept = {
        name: x.astype(shapes[name].dtype)
        for name, x in theirs.items()
        if name in shapes and x.shape == shapes[name].shape
    }
    if parent.class_names != tuple(config["class_names"]):
        layers = [
            x.name
            for x in sizes_of(network.template, network.input_shape)
            if x.parameters and x.shape and x.name != "decoder"
        ]
        new = tuple(f"{name}/" for name in (*layers[-1:], "decoder"))
        kept = {name: x for name, x in kept.items() if not name.startswith(new)}
    if not kept.keys() & arrays_of(network.template, nnx.Param).keys():
        raise InputError(
            f"No weight of {parent.path} fits this network. Leave out the settings that change it."
        )
    return kept


def trained_names(model: nnx.Module, freeze: bool | None) -> frozenset[str]:
    """The names of the parameters to train: all, or with `freeze` those of the capsules."""
    names = set(arrays_of(model, nnx.Param))
    if freeze:
        kinds = (nn.PrimaryCapsules, nn._RoutedLayer, nn.Decoder)
        paths = [path for path, layer in nnx.iter_modules(model) if isinstance(layer, kinds)]
        starts = ("primary/", "classes/", *("/".join(map(str, path)) + "/" for path in paths))
        names = {name for name in names if name.startswith(starts)}
    if not names:
        raise InputError(f"The model has no {'capsule layer' if freeze else 'nnx.Param'} to train.")
    return frozenset(names)


def sees_fixed_features(learner: Learner, dataset: Dataset) -> bool:
    """Whether a frozen backbone would give each image the same features at every step."""
    settings, (height, width, _) = learner.settings, dataset.preprocessing.input_shape
    varies = any((settings.shift, settings.rotate, settings.zoom, settings.flip, settings.jitter))
    if varies or dataset.preprocessing.crop or settings.reconstruction_weight:
        return False
    count = len(dataset.train) + len(dataset.validation) + len(dataset.test)
    fits = count * (height // 32 + 1) * (width // 32 + 1) * 2048 * 4 <= 4 * _FEATURE_BYTES
    return bool(settings.freeze and settings.backbone and fits)


def on_features(learner: Learner, dataset: Dataset, arrays: Arrays) -> tuple[Learner, Dataset]:
    """Compute the backbone's features once, and return what trains the rest on them."""
    forward = Forward(learner.skeleton, dataset.preprocessing, learner.task, "features")

    def computed(split: Split) -> Split:
        if not len(split):
            return split
        features = map_examples(forward, arrays, split, learner.settings.batch_size)
        return dataclasses.replace(split, _read=features.__getitem__)

    splits: Any = {x: computed(getattr(dataset, x)) for x in ("train", "validation", "test")}
    _, rows, columns, channels = splits["train"].images([0]).shape
    model = learner.skeleton.fill(arrays)
    model._takes_features = True
    shape = Preprocessing(size=(rows, columns), channels=channels)
    learner = dataclasses.replace(learner, skeleton=Skeleton.of(model), preprocessing=shape)
    return learner, dataclasses.replace(dataset, **splits)
