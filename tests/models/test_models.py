import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import capsjax
from capsjax import models
from tests.helpers import assert_close, build, weigh

SMALL = {
    "capsnet": functools.partial(models.CapsNet, channels=16, types=4),
    "matrix": functools.partial(models.MatrixCapsNet, channels=16, types=(4, 4, 4), decoder=True),
    "max_pool": functools.partial(
        models.MatrixCapsNet, channels=16, types=(4, 4, 4), head="max_pool", decoder=True
    ),
    "efficient": models.EfficientCapsNet,
    "cnn": models.CNN,
}


def abstract(network, *args, **options):
    return nnx.eval_shape(lambda: network(*args, **options, rngs=nnx.Rngs(0)))


def count(model):
    return sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.Param)))


@pytest.mark.parametrize(
    ("network", "shape", "classes", "options", "parameters"),
    [
        (models.CapsNet, (28, 28, 1), 10, {}, 8_215_728),
        (models.CapsNet, (28, 28, 1), 10, {"decoder": False}, 6_804_384),
        (models.MatrixCapsNet, (32, 32, 2), 5, {}, 316_650),
        (models.MatrixCapsNet, (32, 32, 2), 5, {"head": "max_pool"}, 316_650),
        (models.MatrixCapsNet, (32, 32, 2), 5, {"channels": 64, "types": (8, 16, 16)}, 68_618),
        (models.EfficientCapsNet, (28, 28, 1), 10, {"decoder": False}, 161_824),
    ],
)
def test_parameter_counts(network, shape, classes, options, parameters):
    assert count(abstract(network, shape, classes, **options)) == parameters


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize(("shape", "classes"), [((48, 48, 3), 68), ((28, 40, 3), 2)])
def test_any_size_channels_and_classes(name, shape, classes):
    model = abstract(SMALL[name], shape, classes)
    capsules = jax.eval_shape(lambda m, x: m(x), model, np.ones((2, 3, *shape)))
    assert capsules.activations.shape == (2, 3, classes)
    if model.decoder is not None:
        assert jax.eval_shape(lambda m, x: m.decoder(x), model, capsules).shape == (2, 3, *shape)


@pytest.mark.parametrize(
    ("name", "side"), [("capsnet", 17), ("matrix", 17), ("efficient", 11), ("cnn", 16)]
)
def test_too_small_an_image_names_the_smallest(name, side):
    with pytest.raises(ValueError, match=f"at least {side}x{side}"):
        abstract(SMALL[name], (side - 1, 40, 1), 3)
    model = abstract(SMALL[name], (side, side, 1), 3)
    assert jax.eval_shape(lambda m, x: m(x), model, np.ones((side, side, 1))).activations.shape == (
        3,
    )
    with pytest.raises(ValueError, match=r"Expected images .* received \(2, 1, 28, 28\)"):
        model(np.ones((2, 1, 28, 28)))


@pytest.mark.parametrize("name", ["capsnet", "max_pool", "efficient"])
def test_any_batch_size_gives_the_same_examples(name):
    model = build(lambda rngs: SMALL[name]((20, 20, 1), 3, rngs=rngs))
    images, call = np.random.default_rng(0).random((100, 20, 20, 1)), jax.jit(lambda m, x: m(x))
    whole = jax.device_get(call(model, images))
    for size in (37, 1):
        assert_close(call(model, images[:size]), jax.tree.map(lambda x, n=size: x[:n], whole), 1e-4)


def test_couplings_can_be_read_and_sum_to_one():
    model = build(lambda rngs: SMALL["matrix"]((18, 18, 1), 3, rngs=rngs))
    images = np.random.default_rng(0).random((2, 18, 18, 1))
    couplings = jax.jit(lambda m, x: m(x, return_couplings=True)[1])(model, images)
    assert set(couplings) == {"conv_capsules_1", "conv_capsules_2", "classes"}
    assert_close(couplings["classes"].sum(-1), np.ones((2, 1, 1, 4)))
    assert_close(couplings["conv_capsules_2"].sum(-1), np.ones((2, 1, 1, 3, 3, 4)))
    totals = np.zeros((2, 7, 7, 4))
    for y, x in np.ndindex(3, 3):
        totals[:, 2 * y : 2 * y + 3, 2 * x : 2 * x + 3] += couplings["conv_capsules_1"][
            :, y, x
        ].sum(-1)
    assert_close(totals, np.ones_like(totals))


@pytest.mark.parametrize("name", ["capsnet", "matrix"])
def test_fits_one_example_of_each_of_26_classes(name):
    model = build(lambda rngs: SMALL[name]((17, 17, 1), 26, rngs=rngs))
    images = (np.random.default_rng(0).random((26, 17, 17, 1)) > 0.8).astype(np.float32)
    adam = optax.adam(3e-3 if name == "capsnet" else 1e-2)

    @jax.jit
    def step(model, moments):
        def loss(model):
            activations = model(images).activations
            if name == "capsnet":
                return capsjax.margin_loss(activations, np.arange(26)).mean(), activations
            return capsjax.spread_loss(activations, np.arange(26), 0.3).mean(), activations

        grads, activations = jax.grad(loss, has_aux=True)(model)
        updates, moments = adam.update(grads, moments)
        return optax.apply_updates(model, updates), moments, activations.argmax(-1)

    moments = adam.init(model)
    for _ in range(150):
        model, moments, predicted = step(model, moments)
        if predicted.tolist() == list(range(26)):
            break
    assert predicted.tolist() == list(range(26))


def temporary_bytes(function, model, batch):
    images = jax.ShapeDtypeStruct((batch, *model.input_shape), jnp.float32)
    return jax.jit(function).lower(model, images).compile().memory_analysis().temp_size_in_bytes


def test_weights_are_not_copied_per_example():
    model = abstract(models.CapsNet, (224, 224, 1), 10)
    gradient = jax.grad(lambda m, x: m(x).activations.sum())
    assert temporary_bytes(gradient, model, 16) < 6 * 4 * count(model)


def test_a_large_batch_never_holds_its_votes():
    model = abstract(models.MatrixCapsNet, (32, 32, 2), 5)
    all_votes = 4 * 1000 * 36 * 288 * 32 * 16
    with capsjax.chunking(platform="cpu"):
        assert temporary_bytes(lambda m, x: m(x), model, 1000) < all_votes / 10
        assert temporary_bytes(jax.grad(lambda m, x: weigh(m(x))), model, 1000) < all_votes / 5


@pytest.mark.parametrize("shape", [(40, 2), (18, 19, 20, 1)])
@pytest.mark.parametrize("name", ["CapsNet", "EfficientCapsNet", "MatrixCapsNet", "CNN"])
def test_a_classifier_takes_any_rank(name, shape):
    def scores(x):
        output = getattr(models, name)(shape, 3, rngs=nnx.Rngs(0))(x)
        return getattr(output, "activations", output)

    assert jax.eval_shape(scores, np.zeros((2, *shape), np.float32)).shape == (2, 3)
