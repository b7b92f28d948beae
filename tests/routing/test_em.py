import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from capsjax import chunking, conv_em_routing, em_routing
from tests import reference
from tests.helpers import (
    assert_close,
    assert_gradient_matches_differences,
    random_capsules,
    weigh,
)


def dense_inputs(seed=0, children=7):
    random = np.random.default_rng(seed)
    votes = random.standard_normal((children, 3, 4))
    return votes, random.uniform(0.1, 1, children), *random.standard_normal((2, 3))


def conv_inputs(batch, grid, window):
    random = np.random.default_rng(1)
    kernel = random.standard_normal((*window, 2, 3, 3, 2))
    return *random_capsules(*batch, *grid, 2), kernel, *random.standard_normal((2, 3))


@pytest.mark.parametrize("lambdas", [[0.5], [0.5, 1.0], [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]])
def test_options_match_numpy(lambdas, float64):
    votes, *rest = dense_inputs()
    extras = {}
    reference.em(reference.dense_problem(votes), *rest, lambdas, 0.1, extras=extras)
    result = em_routing(
        votes, *rest, iterations=len(lambdas), inverse_temperature=lambdas, variance_floor=0.1
    )
    assert_close(result.logits, reference.as_array(extras["logits"]), 1e-10)
    assert_close(result.variances, reference.as_array(extras["variances"]), 1e-10)


def test_a_traced_inverse_temperature_has_a_gradient(float64):
    def logits(lam):
        return weigh(em_routing(*dense_inputs(), inverse_temperature=lam).logits)

    assert_gradient_matches_differences(logits, [np.float64(0.3)])


def test_inverse_temperature_must_fit_the_iterations():
    with pytest.raises(
        ValueError, match=r"one per iteration, of shape \(3,\), but received \(2,\)"
    ):
        em_routing(*dense_inputs(), inverse_temperature=jnp.ones(2))


@given(seed=st.integers(0, 2**32 - 1), shift=st.floats(-100, 100))
def test_shifting_the_votes_shifts_the_poses_alone(seed, shift):
    votes, *rest = dense_inputs(seed)
    with jax.enable_x64(True):
        plain = em_routing(votes, *rest)
        assert_close(
            em_routing(votes + shift, *rest), plain._replace(poses=plain.poses + shift), 1e-7
        )


def test_tight_clusters_far_apart_are_accurate_in_float32():
    votes, *rest = dense_inputs(children=40)
    votes = np.float32(0.02 * votes + 100 * np.arange(-1, 2)[:, None])
    extras = {}
    reference.em(reference.dense_problem(votes), *rest, [1e-3] * 3, 1e-4, extras=extras)
    variances = em_routing(votes, *rest, inverse_temperature=1e-3, variance_floor=1e-4).variances
    np.testing.assert_allclose(variances, reference.as_array(extras["variances"]), rtol=5e-3)


def test_a_parent_whose_couplings_all_underflow_keeps_its_pose():
    random = np.random.default_rng(0)
    votes = random.standard_normal((6, 2, 32)) * np.array([1e-3, 30])[:, None]
    rest = np.ones(6), np.zeros(2), np.zeros(2)
    poses, _, couplings = reference.em(reference.dense_problem(votes), *rest, [0.01, 0.01], 1e-4)
    result = em_routing(votes, *rest, iterations=2, inverse_temperature=0.01, variance_floor=1e-4)
    assert max(value for (_, j), value in couplings.items() if j[1] == 1) < 1e-60
    assert_close(result.poses, reference.as_array(poses), 1e-3)


@pytest.mark.parametrize(
    ("grid", "window", "strides", "padding"),
    [
        ((7,), (3,), (2,), "SAME"),
        ((8,), (2,), (3,), "VALID"),
        ((2,), (5,), (1,), "SAME"),
        ((4, 5), (3, 2), (1, 2), "VALID"),
        ((3, 4), (2, 3), (1, 2), "SAME"),
        ((3, 2, 4), (2, 2, 3), (1, 1, 1), "VALID"),
    ],
)
def test_convolution_matches_numpy(grid, window, strides, padding, float64):
    poses, activations, kernel, *betas = conv_inputs((), grid, window)
    votes, out, places = reference.conv_problem(poses, kernel, strides, padding)
    means, parents, couplings = reference.em(votes, activations, *betas)
    result = conv_em_routing(poses, activations, kernel, *betas, strides=strides, padding=padding)
    assert_close(result.poses, reference.as_array(means, out).reshape(*out, 3, 2, 2), 1e-8)
    assert_close(result.activations, reference.as_array(parents, out), 1e-8)
    shape = (*out, *window, 2, 3)
    assert_close(result.couplings, reference.couplings_array(couplings, places, shape), 1e-8)


def test_windows_compete_for_a_shared_child():
    couplings = np.asarray(conv_em_routing(*conv_inputs((), (1, 3), (1, 2))).couplings)
    middle = couplings[0, 0, 0, 1] + couplings[0, 1, 0, 0]
    assert_close(middle.sum(-1), np.ones(2))


def test_convolution_gradients_match_finite_differences(float64):
    def function(*args):
        return weigh(conv_em_routing(*args, padding="SAME", variance_floor=0.01))

    assert_gradient_matches_differences(function, conv_inputs((2,), (3, 2), (2, 2)))


def test_convolution_has_forward_mode_and_second_derivatives(float64):
    inputs = conv_inputs((2,), (3,), (2,))

    def slope(*args):
        def function(*args):
            return weigh(conv_em_routing(*args, iterations=2, variance_floor=0.1))

        return jax.jvp(function, args, inputs)[1]

    assert_gradient_matches_differences(slope, inputs)


@pytest.mark.parametrize("budget", [1, 2500, 1 << 30])
def test_chunks_match_the_plain_function_in_values_and_gradients(budget, float64):
    """With one window, the layer is `em_routing` of its votes. 2,500 bytes is two examples."""
    inputs = conv_inputs((5,), (2, 3), (2, 3))

    def plain(poses, activations, kernel, *betas):
        votes = jnp.einsum("nyxbpq,yxbcqr->nyxbcpr", poses, kernel).reshape(5, 12, 3, 4)
        return weigh(em_routing(votes, activations.reshape(5, 12), *betas))

    def chunked(*args):
        with chunking(budget):
            return weigh(conv_em_routing(*args))

    expected, actual = (jax.jit(jax.value_and_grad(f, range(5)))(*inputs) for f in (plain, chunked))
    assert_close(actual, expected, 1e-8)


def test_leading_axes_equal_vmap():
    poses, activations, *rest = conv_inputs((2, 3), (4,), (2,))
    mapped = jax.vmap(lambda p, a: conv_em_routing(p, a, *rest))(poses, activations)
    assert_close(conv_em_routing(poses, activations, *rest), mapped, 1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel": np.ones((5, 2, 3, 3, 2))}, r"window \(5,\) is larger than the grid \(4,\)"),
        ({"kernel": np.ones((2, 3, 3, 2))}, r"Expected a kernel .* received \(2, 3, 3, 2\)"),
        ({"kernel": np.ones((2, 6, 3, 3, 2))}, r"\(4, 6, 2, 3\), but received \(4, 2, 2, 3\)"),
        ({"activations": np.ones((4, 3))}, r"Expected activations .* \(4, 2\)"),
        ({"beta_u": np.ones(2)}, r"Expected beta_u .* \(3,\)"),
        ({"mask": np.ones(3, bool)}, "Expected mask"),
        ({"strides": 0}, "strides must be an integer of at least 1"),
        ({"strides": (1, 1)}, "strides must be one integer or 1 of them"),
        ({"padding": "FULL"}, '"VALID" or "SAME"'),
        ({"iterations": 0}, "iterations must be"),
    ],
)
def test_bad_convolutions_are_named(change, message):
    names = ("poses", "activations", "kernel", "beta_u", "beta_a")
    with pytest.raises(ValueError, match=message):
        conv_em_routing(**dict(zip(names, conv_inputs((), (4,), (2,)), strict=True)) | change)
