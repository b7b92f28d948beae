"""Capsules on top of a Flax NNX backbone."""

import jax
import optax
from flax import nnx

import capsjax
from capsjax import nn


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.backbone = nnx.Sequential(
            nnx.Conv(1, 16, (5, 5), 2, rngs=rngs),
            nnx.relu,
            nnx.Conv(16, 32, (5, 5), 2, rngs=rngs),
            nnx.relu,
        )
        self.primary = nn.PrimaryCapsules(32, 8, (3, 3), 2, rngs=rngs)
        self.classes = nn.ClassCapsules(8, 10, routing=nn.EMRouting(iterations=2), rngs=rngs)

    def __call__(self, images: jax.Array) -> nn.Capsules:
        return self.classes(self.primary(self.backbone(images)))


@nnx.jit
def step(model: Classifier, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array) -> jax.Array:
    def loss(model: Classifier) -> jax.Array:
        return capsjax.spread_loss(model(x).activations, y, margin=0.2).mean()

    value, grads = nnx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value


digits = capsjax.data.load().train
images = digits.images(range(16))
labels = digits.labels[:16]
model = Classifier(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
losses = [float(step(model, optimizer, images, labels)) for _ in range(30)]
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
