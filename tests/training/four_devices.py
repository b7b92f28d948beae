"""Run with four devices: one step of a network with batch norm, on one device and on all."""

import jax
import numpy as np
from capsjax.training._devices import make_mesh, replicate, shard
from capsjax.training._run import build_from, outline

import capsjax
from capsjax import data, training
from capsjax.training._config import describe_run
from capsjax.training._step import Batch, initial_state, make_step
from tests.helpers import assert_close, stripes

dataset = data.load(stripes())
requested = training.Settings(preset="efficient", batch_size=16, reconstruction_weight=0)
config = describe_run(requested, dataset, "stripes", None)
start = jax.jit(lambda: initial_state(build_from(config)))()
batch = Batch(dataset.train.images(range(16)), dataset.train.labels[:16])
results, flops = [], []
for count in (1, 4):
    mesh = make_mesh(jax.devices()[:count])
    settings = training.Settings(**config["settings"])
    step = make_step(outline(config)[0], settings, dataset.preprocessing, mesh)
    args = replicate(mesh, start), shard(mesh, batch), np.uint32(0)
    # XLA counts a loop's body once, and the CPU's convolutions loop over the batch. So count the
    # work of the accelerators' plan, and compare the values of the CPU's.
    with capsjax.chunking(platform="gpu"):
        flops.append(step.lower(*args).compile().cost_analysis()["flops"])
    state, loss = step(*args)
    results.append(jax.device_get((loss, state.first_moments, state.batch_stats)))
assert_close(*results)
assert flops[1] < 0.3 * flops[0], flops
print("all equal")
