"""A classifier of padded sequences: does a ramp of tokens rise or fall?"""

import jax
import numpy as np
import optax
from flax import nnx

import capsjax
from capsjax import nn


class SequenceClassifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(8, 16, rngs=rngs)
        self.primary = nn.PrimaryCapsules(16, 4, 1, rngs=rngs)
        self.phrases = nn.ConvCapsules(4, 4, 3, routing=nn.DynamicRouting(), rngs=rngs)
        # The default coordinates are shares of the padded length, so they would depend on it.
        self.classes = nn.ClassCapsules(4, 2, grid_rank=1, coordinate_addition=False, rngs=rngs)

    def __call__(self, tokens: jax.Array, mask: jax.Array) -> nn.Capsules:
        words = self.primary(self.embed(tokens), mask=mask)  # The capsules carry it from here.
        return self.classes(self.phrases(words))


random = np.random.default_rng(0)
labels = np.arange(16) % 2
tokens = (random.integers(8, size=(16, 1)) + (2 * labels[:, None] - 1) * np.arange(12)) % 8
mask = np.arange(12) < random.integers(4, 11, size=(16, 1))
model = SequenceClassifier(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)


@nnx.jit
def step(model: SequenceClassifier, optimizer: nnx.Optimizer) -> jax.Array:
    value, grads = nnx.value_and_grad(
        lambda model: capsjax.spread_loss(model(tokens, mask).activations, labels, 0.2).mean()
    )(model)
    optimizer.update(model, grads)
    return value


losses = [float(step(model, optimizer)) for _ in range(40)]
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
