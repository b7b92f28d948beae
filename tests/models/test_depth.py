"""SegCaps, and deep stacks with skips."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from capsjax import margin_loss, models, nn
from tests.helpers import RULES, assert_close, build, random_capsules, rule_name
from tests.training.steps import configure


@pytest.mark.parametrize(("grid", "classes"), [((13, 22), 3), ((5, 9, 6), 2), ((1, 1), 1)])
def test_segcaps_returns_the_inputs_grid(grid, classes):
    shape = (*[8] * len(grid), 2)
    model = nnx.eval_shape(lambda: models.SegCaps(shape, classes, width=0.25, rngs=nnx.Rngs(0)))
    found = jax.eval_shape(lambda m, x: m(x), model, np.ones((2, *grid, 2)))
    assert found.activations.shape == (2, *grid, classes)


def test_segcaps_keeps_the_images_of_a_batch_apart():
    routing = nn.DynamicRouting(iterations=2)
    model = build(lambda r: models.SegCaps((9, 7, 1), 3, width=0.125, routing=routing, rngs=r))
    images, call = np.random.default_rng(0).random((4, 9, 7, 1)), jax.jit(lambda m, x: m(x))
    first, second = (call(model, images[rows]).activations for rows in ([0, 1, 2], [3, 3, 0]))
    assert_close(first[0], second[2], 1e-6)
    assert np.abs(first[0] - first[1]).max() > 1e-3


@pytest.mark.parametrize("rule", RULES, ids=rule_name)
def test_residual_takes_any_rule(rule):
    _, network, _ = configure(preset="residual", routing=rule, depth=2)
    call = lambda x: network.skeleton.fill(x)(np.ones((1, 28, 28, 1)), return_couplings=True)  # noqa: E731
    assert set(jax.eval_shape(call, network.shapes)[1]) == {
        "strided",
        "skipped/0",
        "skipped/1",
        "classes",
    }


def test_the_control_has_the_same_stem_and_no_routing():
    routed, pooled = (
        configure(preset="residual", head=x)[1].shapes for x in (None, "average_pool")
    )
    assert pooled.keys() - routed.keys() == {"classes/bias"}
    assert {name for name in routed if name.startswith("stem/")} < pooled.keys()


@pytest.mark.parametrize("rule", [nn.EMRouting(), nn.DynamicRouting()], ids=rule_name)
def test_twelve_routed_layers_with_skips_train(rule):
    def make(rngs):
        options = {"routing": rule, "rngs": rngs}

        def layer(key):
            return nn.ConvCapsules(3, 3, 3, padding="SAME", routing=rule, rngs=nnx.Rngs(key))

        return nnx.vmap(layer)(jax.random.split(rngs(), 12)), nn.ClassCapsules(
            3, 4, grid_rank=1, **options
        )

    def loss(model):
        skipping = lambda x, layer: (nn.add_skip(layer(x), x), None)  # noqa: E731
        activations = model[1](jax.lax.scan(skipping, children, model[0])[0]).activations
        return margin_loss(activations, labels).mean(), activations.argmax(-1)

    @jax.jit
    def step(model, moments):
        grads, predicted = jax.grad(loss, has_aux=True)(model)
        updates, moments = adam.update(grads, moments)
        return optax.apply_updates(model, updates), moments, predicted, grads[0].kernel[...]

    children, labels = (
        jax.device_put(random_capsules(16, 4, 3, pose_shape=(4, 4))),
        np.arange(16) % 4,
    )
    model, adam = build(make), optax.adam(3e-3)
    model, moments, _, grads = step(model, adam.init(model))
    sizes = np.linalg.norm(grads.reshape(12, -1), axis=-1)
    assert 0 < sizes.max() < 100 * sizes.min()
    for _ in range(100):
        model, moments, predicted, _ = step(model, moments)
    assert predicted.tolist() == labels.tolist()
