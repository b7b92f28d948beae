import jax.numpy as jnp
import numpy as np
import pytest

from capsjax import margin_loss, reconstruction_loss, spread_loss, spread_margin
from tests.helpers import assert_close, assert_gradient_matches_differences

LOSSES = [margin_loss, lambda a, y: spread_loss(a, y, 0.6)]


def test_known_values():
    assert_close(margin_loss(jnp.array([0.5, 0.5]), 0), 0.24)
    assert_close(spread_loss(jnp.array([0.6, 0.5, 0.1]), 0, 0.2), 0.01)
    assert_close(spread_margin(jnp.array([0, 5, 10, 99]), 10), np.array([0.2, 0.55, 0.9, 0.9]))
    assert_close(
        reconstruction_loss(jnp.full((2, 3, 4, 1), 0.5), jnp.ones((2, 3, 4, 1))), np.full(2, 3)
    )


def test_several_labels():
    activations, labels = jnp.array([0.95, 0.05, 0.95]), jnp.array([1, 0, 1])
    assert margin_loss(activations, labels) == 0
    assert_close(spread_loss(activations, labels, 1.0), 2 * 0.1**2)


@pytest.mark.parametrize("loss", LOSSES)
def test_ids_equal_one_hot_and_gradients_match_differences(loss, float64):
    random = np.random.default_rng(0)
    activations, ids = random.random((2, 3, 5)), random.integers(5, size=(2, 3))
    assert loss(activations, ids).shape == (2, 3)
    assert_close(loss(activations, ids), loss(activations, np.eye(5)[ids]))
    assert_gradient_matches_differences(lambda a: loss(a, ids).sum(), [activations])


@pytest.mark.parametrize("loss", LOSSES)
def test_bad_labels_show(loss):
    assert np.isnan(loss(jnp.ones((3, 4)), jnp.array([4, -1, 3]))).tolist() == [True, True, False]
    with pytest.raises(ValueError, match=r"class ids of shape \(3,\).* of shape \(2,\)"):
        loss(jnp.ones((3, 4)), jnp.zeros(2, int))


def test_reconstructions_must_have_the_images_shape():
    with pytest.raises(ValueError, match=r"\(2, 4, 4, 1\), but received \(2, 16\)"):
        reconstruction_loss(jnp.ones((2, 16)), jnp.ones((2, 4, 4, 1)))
