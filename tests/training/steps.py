"""A preset's real training step on the bundled digits, without running it."""

import functools

import jax
import numpy as np

from capsjax import data
from capsjax._runs import Code
from capsjax._tasks import Batch
from capsjax.training._config import describe_run
from capsjax.training._presets import PRESETS
from capsjax.training._request import Request
from capsjax.training._train import make_learner


@functools.cache
def _digits(with_masks):
    if not with_masks:
        return data.load()
    images = _digits(False).train.images(range(30))
    return data.load(images, masks=images[..., 0] > 0.5)


def configure(dataset=None, **settings):
    """The data, the network and the learner."""
    dataset = dataset or _digits(PRESETS[settings.get("preset", "demo")].segments)
    config, network = describe_run(Request.of(dataset, None, None, Code(), settings), dataset)
    return dataset, network, make_learner(config, network, Code())


def step_and_arguments(mesh, **settings):
    digits, network, learner = configure(**settings)
    rows = range(learner.settings.batch_size)
    batch = Batch(digits.train.images(rows), digits.train.labels[rows])
    state = jax.eval_shape(learner.first_state, network.shapes)
    return learner.make_step(mesh), (state, batch, np.uint32(0))
