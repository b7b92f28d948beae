"""Run with four devices: networks with batch norm, on one device and on all."""

import tempfile

import jax
import numpy as np

import capsjax
from capsjax import data, training
from capsjax._devices import make_mesh, replicate, shard
from capsjax.data._dataset import Batch
from tests.helpers import assert_close, stripes
from tests.training import own
from tests.training.steps import configure

settings = {"preset": "efficient", "batch_size": 16, "reconstruction_weight": 0}
dataset, network, learner = configure(data.load(stripes()), **settings)
start = jax.jit(learner.first_state)(network.first_arrays())
batch = Batch(dataset.train.images(range(16)), dataset.train.labels[:16])
results, flops = [], []
for count in (1, 4):
    mesh = make_mesh(jax.devices()[:count])
    step = learner.make_step(mesh)
    args = replicate(mesh, start), shard(mesh, batch), np.uint32(0)
    # XLA counts a loop's body once, and the CPU's convolutions loop over the batch. So count the
    # work of the accelerators' plan, and compare the values of the CPU's.
    with capsjax.chunking(platform="gpu"):
        flops.append(step.lower(*args).compile().cost_analysis()["flops"])
    state, loss = step(*args)
    results.append(jax.device_get((loss, state.optimizer[1][0].mu, state.others)))
assert_close(*results)
assert flops[1] < 0.3 * flops[0], flops

# A user's model: each device draws its own dropout, and the model stays the same on all.
with tempfile.TemporaryDirectory() as out:
    options = {"optimizer": own.optimizer(), "steps": 4, "batch_size": 8, "progress": False}
    run = training.train(dataset, out, model=own.Net, **options)
    assert run.model.dropout.rngs.count[...] == 4
    assert training.evaluate(run).accuracy == run.result["test_accuracy"]
print("all equal")
