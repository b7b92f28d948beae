"""A preset's real training step on the bundled digits, without running it."""

import functools

import jax
import numpy as np

from capsjax import data
from capsjax._runs import RunNetwork
from capsjax._spec import PRESETS, Code, Request, resolve
from capsjax.data._dataset import Batch
from capsjax.data._source import Source
from capsjax.models._table import BLUEPRINTS
from capsjax.training._job import make_learner


def segments(preset):
    return BLUEPRINTS[PRESETS[preset].network].task == "segmentation"


@functools.cache
def _digits(with_masks):
    if not with_masks:
        return data.load()
    images = _digits(False).train.images(range(30))
    return data.load(images, masks=images[..., 0] > 0.5)


CLOUDS = np.random.default_rng(0).random((30, 600, 3)), np.arange(30) % 3


def configure(dataset=None, **settings):
    """The data, the network and the learner."""
    if dataset is None and settings.get("preset") == "points":
        dataset = data.load(CLOUDS, axes="npc")
    dataset = dataset or _digits(segments(settings.get("preset", "demo")))
    spec = resolve(Request.of(Source(dataset), settings), dataset)
    network = RunNetwork(spec, Code())
    return dataset, network, make_learner(spec, network, Code())


def step_and_arguments(mesh, **settings):
    digits, network, learner = configure(**settings)
    rows = range(learner.settings.batch_size)
    batch = Batch(digits.train.images(rows), digits.train.labels[rows])
    state = jax.eval_shape(learner.first_state, network.shapes)
    return learner.make_step(mesh), (state, batch, np.uint32(0))
