"""A model, an optimiser and a loss of one's own, in capsjax's trainer."""

from collections.abc import Sequence

import jax
import optax
from flax import nnx

import capsjax
from capsjax import nn, training


def make_model(input_shape: Sequence[int], num_classes: int, *, rngs: nnx.Rngs) -> nnx.Module:
    return nnx.Sequential(
        nnx.Conv(input_shape[-1], 16, (7, 7), 4, rngs=rngs),
        nnx.BatchNorm(16, momentum=0.9, rngs=rngs),
        nnx.relu,
        nnx.Dropout(0.1, rngs=rngs),
        nn.PrimaryCapsules(16, 8, (3, 3), 2, rngs=rngs),
        nn.ClassCapsules(8, num_classes, routing=nn.EMRouting(iterations=2), rngs=rngs),
    )


def loss(classes: nn.Capsules, labels: jax.Array) -> jax.Array:
    return capsjax.spread_loss(classes.activations, labels, margin=0.5)


losses = []
training.train(
    "sample",
    "runs/own",
    model=make_model,
    optimizer=optax.lion(3e-3),
    loss=loss,
    callbacks=[lambda row: losses.append(row["loss"])],
    steps=200,
)
run = training.load_run("runs/own", model=make_model)
print(training.evaluate(run).accuracy)
