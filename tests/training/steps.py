"""A preset's real training step on the bundled digits, without running it."""

import functools

import numpy as np
from capsjax.training._run import outline

from capsjax import data, training
from capsjax.training._config import describe_run
from capsjax.training._step import Batch, make_step

_digits = functools.cache(data.load)


def configure(**settings):
    return _digits(), describe_run(training.Settings(**settings), _digits(), "sample", None)


def step_and_arguments(mesh, **settings):
    digits, config = configure(**settings)
    settings, (template, state) = training.Settings(**config["settings"]), outline(config)
    rows = range(settings.batch_size)
    batch = Batch(digits.train.images(rows), digits.train.labels[rows])
    return make_step(template, settings, digits.preprocessing, mesh), (state, batch, np.uint32(0))
