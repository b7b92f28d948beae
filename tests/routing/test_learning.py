"""With their defaults, the functions learn in a small hand-made model about as their layers do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import capsjax
from capsjax import data, routing

pytestmark = pytest.mark.whole

SIZES = ((49, 12), (12, 10))  # Each layer's children and parents.


@functools.cache
def digits():
    """Each digit as 49 patches of 4x4 pixels."""
    dataset = data.load()

    def patches(split):
        images = split.images(range(len(split))).reshape(-1, 7, 4, 7, 4)
        return images.swapaxes(2, 3).reshape(-1, 49, 16), split.labels

    return patches(dataset.train), patches(dataset.validation)


def by_function(name, children, kernel, params):
    votes = jnp.einsum("nipq,ijqr->nijpr", children.poses, kernel)
    votes = votes.reshape(*votes.shape[:3], 16)
    if name == "em":
        parents = capsjax.em_routing(votes, children.activations, **params)
    else:
        parents = capsjax.inverted_attention_routing(votes)
    return capsjax.Capsules(parents.poses.reshape(len(votes), -1, 4, 4), parents.activations)


def accuracy(layer, params, steps=1000):
    """Train `layer(children, kernel, params)` twice over, from the same plain first weights."""
    random = np.random.default_rng(0)
    weights = {
        "primary": random.standard_normal((16, 17)) / 4,
        "kernels": [random.standard_normal((*size, 4, 4)) / 2 for size in SIZES],
        "params": params,
    }

    def classify(weights, patches):
        features = patches @ weights["primary"]
        poses = features[..., 1:].reshape(-1, 49, 4, 4)
        capsules = capsjax.Capsules(poses, jax.nn.sigmoid(features[..., 0]))
        for kernel, params in zip(weights["kernels"], weights["params"], strict=True):
            capsules = layer(capsules, kernel, params)
        return capsules.activations

    @jax.jit
    def step(weights, state, x, y):
        grads = jax.grad(lambda w: capsjax.margin_loss(classify(w, x), y).mean())(weights)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(weights, updates), state

    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, steps))
    state, (train, validation) = optimizer.init(weights), digits()
    for rows in random.integers(len(train[0]), size=(steps, 32)):
        weights, state = step(weights, state, train[0][rows], train[1][rows])
    return (jax.jit(classify)(weights, validation[0]).argmax(-1) == validation[1]).mean()


def first_params(rule):
    shapes = (
        capsjax.LayerShape(
            own_weights=i, parents=j, rows=4, in_columns=4, out_columns=4, shared=False
        )
        for i, j in SIZES
    )
    return [rule.init(jax.random.key(0), shape) for shape in shapes]


@pytest.mark.parametrize("name", ["em", "inverted-attention"])
def test_a_functions_defaults_come_within_ten_points_of_its_layer(name):
    rule = routing.RULES[name]()
    layer = accuracy(functools.partial(capsjax.route_dense, rule), first_params(rule))
    function = accuracy(functools.partial(by_function, name), first_params(rule.paper()))
    assert function > max(layer - 0.1, 0.7)
