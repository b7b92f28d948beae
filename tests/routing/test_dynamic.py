import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from capsjax import capsule_length, dynamic_routing, squash
from tests import reference
from tests.helpers import assert_close


def test_softmax_runs_over_parents():
    assert_close(dynamic_routing(jnp.ones((3, 2, 1)), iterations=1).activations, np.full(2, 9 / 13))


@pytest.mark.parametrize(("iterations", "leaky"), [(1, True), (3, True), (2, False), (7, False)])
def test_options_match_numpy(iterations, leaky, float64):
    votes = np.random.default_rng(0).standard_normal((5, 3, 4))
    poses, _, couplings = reference.dynamic(reference.dense_problem(votes), iterations, leaky=leaky)
    result = dynamic_routing(votes, iterations=iterations, leaky=leaky)
    assert_close(result.poses, reference.as_array(poses), 1e-10)
    assert_close(result.couplings.ravel(), np.array(list(couplings.values())), 1e-10)


@given(seed=st.integers(0, 2**32 - 1))
def test_rotating_the_votes_rotates_the_poses(seed):
    random = np.random.default_rng(seed)
    votes = random.standard_normal((6, 3, 4))
    rotation = np.linalg.qr(random.standard_normal((4, 4)))[0]
    plain, rotated = dynamic_routing(votes), dynamic_routing(votes @ rotation)
    assert_close(rotated, plain._replace(poses=np.asarray(plain.poses) @ rotation), 1e-4)


def test_gradients_at_zero():
    x = jnp.array([[0.0, 0.0], [3.0, 4.0]])
    assert_close(jax.grad(lambda x: capsule_length(x).sum())(x), np.array([[0, 0], [0.6, 0.8]]))
    # squash(x) = x f(n) with f(n) = n / (1 + n^2), and f'(5) = -24 / 676.
    second_row = 5 / 26 + 7 * (-24 / 676) * np.array([0.6, 0.8])
    assert_close(jax.grad(lambda x: squash(x).sum())(x), np.stack([np.zeros(2), second_row]))


def test_squash_along_another_axis_and_in_half_precision():
    x = np.array([[300.0, 0.0], [400.0, 1.0]])
    expected = np.stack([reference.squash(column) for column in x.T], 1)
    assert_close(squash(x.astype(np.float16), axis=0), expected)
