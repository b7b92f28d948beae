"""A head on frozen token vectors. One word of a padded sequence decides its class."""

import jax
import numpy as np
import optax
from flax import nnx

from capsjax import nn

random = np.random.default_rng(0)
WORDS = random.standard_normal((200, 16), np.float32)  # In place of a transformer's output.


def make_texts(count: int) -> tuple[np.ndarray, ...]:
    """Words 0 to 2 name the class, and the others say nothing."""
    labels, lengths = random.integers(3, size=count), random.integers(8, 41, count)
    words = random.integers(3, len(WORDS), (count, 40))
    words[np.arange(count), random.integers(lengths)] = labels
    return WORDS[words], np.arange(40) < lengths[:, None], labels


class Routed(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.topics = nn.SequenceCapsules(16, 8, 16, rngs=rngs)
        self.classes = nnx.Linear(8 * 16, 3, rngs=rngs)

    def __call__(self, tokens: jax.Array, mask: jax.Array) -> jax.Array:
        return self.classes(self.topics(tokens, mask=mask).poses.reshape(len(tokens), -1))


class Averaged(nnx.Module):
    """The control."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.classes = nnx.Linear(16, 3, rngs=rngs)

    def __call__(self, tokens: jax.Array, mask: jax.Array) -> jax.Array:
        return self.classes(tokens.mean(1, where=mask[..., None]))


@jax.jit
def step(model: nnx.Module, optimizer: nnx.Optimizer, texts: tuple[jax.Array, ...]) -> tuple:
    def loss(model: nnx.Module) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(*texts[:2]), texts[2]).mean()

    optimizer.update(model, jax.grad(loss)(model))
    return model, optimizer


def accuracy(model: nnx.Module) -> float:
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    for _ in range(800):
        model, optimizer = step(model, optimizer, make_texts(64))
    *inputs, labels = make_texts(1000)
    return float((model(*inputs).argmax(-1) == labels).mean())


found, control = accuracy(Routed(nnx.Rngs(0))), accuracy(Averaged(nnx.Rngs(0)))
print(f"Accuracy on new texts: {found:.0%} by routing, {control:.0%} by the mean token")
assert found > 0.85 and found > control + 0.2
