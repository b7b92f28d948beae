"""A classifier of point clouds, whose answer does not depend on the order of the points."""

import jax
import numpy as np
import optax
from flax import nnx

import capsjax
from capsjax import nn

random = np.random.default_rng(0)


def make_clouds(count: int) -> tuple[np.ndarray, np.ndarray]:
    """48 points of a sphere, a ring or a rod, in any direction."""
    labels = random.integers(3, size=count)
    points = random.standard_normal((count, 48, 3)) * (np.arange(3) >= labels[:, None, None])
    points /= np.linalg.norm(points, axis=-1, keepdims=True)
    points[labels == 2] *= random.random((np.sum(labels == 2), 48, 1)) ** 0.2
    turns = np.linalg.qr(random.standard_normal((count, 3, 3))).Q
    return points @ turns + 0.05 * random.standard_normal(points.shape), labels


class PointCapsules(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.features = nnx.Linear(3, 32, rngs=rngs)
        self.primary = nn.PrimaryCapsules(32, 4, 1, rngs=rngs)
        self.classes = nn.ClassCapsules(4, 3, grid_rank=1, rngs=rngs)

    def __call__(self, points: jax.Array) -> jax.Array:
        parts = self.primary(jax.nn.relu(self.features(points)))
        return self.classes(parts, coordinates=points).activations


class Flattened(nnx.Module):
    """The control, which reads the points in their order."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.features, self.classes = nnx.Linear(144, 16, rngs=rngs), nnx.Linear(16, 3, rngs=rngs)

    def __call__(self, points: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(self.classes(jax.nn.relu(self.features(points.reshape(-1, 144)))))


@jax.jit
def step(model: nnx.Module, optimizer: nnx.Optimizer, clouds: tuple[jax.Array, ...]) -> tuple:
    grads = jax.grad(lambda model: capsjax.spread_loss(model(clouds[0]), clouds[1], 0.5).mean())
    optimizer.update(model, grads(model))
    return model, optimizer


def score(model: nnx.Module) -> tuple[float, float]:
    """Train, and return the accuracy on new clouds and how far reversing their points moves it."""
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    for _ in range(600):
        model, optimizer = step(model, optimizer, make_clouds(32))
    points, labels = make_clouds(500)
    found = model(points)
    return (found.argmax(-1) == labels).mean(), np.abs(found - model(points[:, ::-1])).max()


accuracy, change = score(PointCapsules(nnx.Rngs(0)))
control, control_change = score(Flattened(nnx.Rngs(0)))
print(f"Accuracy on new clouds: {accuracy:.0%} by capsules, {control:.0%} by a flat network")
assert accuracy > 0.85 and accuracy > control + 0.2
assert change < 1e-4 < control_change
