"""The weights that a run starts from, and which of them it trains."""

import dataclasses
import functools
import tempfile
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from capsjax import nn
from capsjax._analysis import Forward, in_batches, layer_sizes
from capsjax._errors import InputError
from capsjax._files import cache_folder
from capsjax._runs import Arrays, Run, RunNetwork, Skeleton, arrays_of, modules_of
from capsjax._spec import RunSpec
from capsjax.data import Dataset, Preprocessing, Split
from capsjax.data._dataset import batch_of, with_reader
from capsjax.data._listing import SPLITS
from capsjax.models._backbones import backbone_arrays
from capsjax.models._classifier import has_backbone, take_features
from capsjax.nn._routed import RoutedLayer
from capsjax.nn._tracing import layers_of
from capsjax.training._step import Learner


class InitialWeights(NamedTuple):
    """The arrays that do not start at random, and lines that say which they are."""

    arrays: Arrays
    lines: list[str]


def take_weights(network: RunNetwork, spec: RunSpec, parent: Run | None) -> InitialWeights:
    """The initial weights from the run of `init_from`, or else from the backbone."""
    kept = {} if parent is None else _kept(parent, network, spec)
    lines = list[str]()
    backbone = spec.settings.backbone
    if backbone and not all(x in kept for x in network.shapes if x.startswith("backbone/")):
        kept |= backbone_arrays(backbone, spec.model.options["backbone"])
    if parent is None:
        return InitialWeights(kept, lines)
    params = arrays_of(network.template, nnx.Param)
    layers = [name for name, _ in layers_of(network.template)]
    for title, is_kept in ((f"Kept from {parent.path}", True), ("Started anew", False)):
        names = [x for x in params if (x in kept) == is_kept]
        owners = dict.fromkeys(next((y for y in layers if x.startswith(f"{y}/")), x) for x in names)
        if names:
            lines.append(
                f"{title}: {', '.join(owners)} ({sum(params[x].size for x in names):,} parameters)."
            )
    return InitialWeights(kept, lines)


def _kept(parent: Run, network: RunNetwork, spec: RunSpec) -> Arrays:
    theirs = {k: np.asarray(x) for k, x in arrays_of(parent.model).items()}
    shapes = network.shapes
    if parent.preprocessing.channels == 1:  # The first convolution sees the mean of the colours.
        channels = network.input_shape[-1]
        for name, x in theirs.items():
            takes_grey = x.ndim == 4 and x.shape[2] == 1
            if takes_grey and name in shapes and shapes[name].shape[2:3] == (channels,):
                theirs[name] = x.repeat(channels, 2) / channels
    kept = {
        name: x.astype(shapes[name].dtype)
        for name, x in theirs.items()
        if name in shapes and x.shape == shapes[name].shape
    }
    if parent.class_names != spec.targets.names:
        sizes = layer_sizes(network.template, network.preprocessing)
        layers = [x.name for x in sizes if x.parameters and x.shape and x.name != "decoder"]
        new = tuple(f"{name}/" for name in (*layers[-1:], "decoder"))
        kept = {name: x for name, x in kept.items() if not name.startswith(new)}
    if not kept.keys() & arrays_of(network.template, nnx.Param).keys():
        raise InputError(
            f"No weight of {parent.path} fits this network. Leave out the settings that change it."
        )
    return kept


def trained_names(model: nnx.Module, freeze: bool | None) -> frozenset[str]:
    """The names of the parameters to train: all, or with `freeze` those above a backbone.

    Without one of the table's backbones, those are the capsules.
    """
    names = set(arrays_of(model, nnx.Param))
    if freeze and has_backbone(model):
        names = {name for name in names if not name.startswith("backbone/")}
    elif freeze:
        kinds = (nn.PrimaryCapsules, nn.OrientedPrimaryCapsules, RoutedLayer, nn.Decoder)
        starts = ("primary/", "classes/", *modules_of(model, kinds))
        names = {name for name in names if name.startswith(starts)}
    if not names:
        raise InputError(f"The model has no {'capsule layer' if freeze else 'nnx.Param'} to train.")
    return frozenset(names)


def sees_fixed_features(learner: Learner) -> bool:
    """Whether a frozen backbone would give each image the same features at every step."""
    settings = learner.settings
    if learner.task.assesses_apart:  # It must be able to see the images again.
        return False
    varies = any(vars(learner.augmentation).values()) or learner.preprocessing.crop
    is_frozen = settings.freeze and settings.backbone
    return bool(is_frozen and not varies and not settings.reconstruction_weight)


def on_features(learner: Learner, dataset: Dataset, arrays: Arrays) -> tuple[Learner, Dataset]:
    """Compute the backbone's features once, and return what trains the rest on them."""
    forward = Forward(learner.skeleton, dataset.preprocessing, learner.task, "features")
    cache_folder().mkdir(parents=True, exist_ok=True)

    def computed(split: Split) -> Split:
        if not len(split):
            return split
        read = functools.partial(batch_of, split)
        size = learner.settings.batch_size
        # A file with no name, which the system keeps in memory as far as it fits.
        with tempfile.TemporaryFile(dir=cache_folder()) as file:
            for block in in_batches(forward, arrays, read, len(split), size):
                file.write(block.tobytes())
            file.flush()
            features = np.memmap(file, np.float32, "r", shape=(len(split), *block.shape[1:]))
        return with_reader(split, np.asarray(features).__getitem__)

    splits: Any = {name: computed(getattr(dataset, name)) for name in SPLITS}
    _, rows, columns, channels = splits["train"].images([0]).shape
    model = learner.skeleton.fill(arrays)
    take_features(model)
    shape = Preprocessing(size=(rows, columns), channels=channels)
    learner = dataclasses.replace(learner, skeleton=Skeleton.of(model), preprocessing=shape)
    return learner, dataclasses.replace(dataset, **splits)
