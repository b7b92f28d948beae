"""One suite for each build of the kernel and for the JAX equations, against NumPy."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import capsjax
from capsjax import nn
from tests import reference
from tests.helpers import assert_close, assert_finite, weigh, whole_except
from tests.kernels.cases import RULES, Case, by_numpy, random_case

KINDS = ("conv", "class", "conv", "dense", "conv")
CASES = [
    *(
        random_case(seed, list(RULES)[seed % 7], KINDS[seed % 5], (4, 4, 4) if seed % 2 else None)
        for seed in range(14)
    ),
    Case("em", "conv", (4, 3), (3, 3), (1, 1), types=16, parents=2, batch=1),  # Whole vectors.
    Case("em", "class", (5, 5), types=13, parents=2, batch=1, masked=True),  # Several warps.
    Case("uniform", "dense", types=1300, parents=1, batch=1),  # Nine children a thread on a GPU.
    Case("em", "conv", (3,), (2,), (1,), types=2, parents=18, batch=1),
    Case("em", "dense", types=1, parents=2),
    Case("em-paper", "dense", types=5, parents=1),
    Case("em-default", "conv", (4,), (3,), (1,), "SAME", types=3, masked=True),
    Case("em", "conv", (6,), (2,), (3,), types=1, parents=2),  # Cells that no window holds.
    Case("dynamic", "dense", types=3, parents=2, pose=(1, 8, 16), batch=35),  # Several per task.
    Case("dynamic", "conv", (3,), (2,), (1,), "SAME", pose=(1, 8, 8), masked=True),
    Case("bayes", "conv", (4,), (3,), (1,), "SAME", types=7, pose=(3, 2, 7), masked=True),
    Case("heinsen", "conv", (4,), (3,), (1,), "SAME", types=7, pose=(3, 2, 7), masked=True),
]


@pytest.fixture(autouse=True)
def _skip_what_a_gpu_leaves_to_jax(request, library):
    case = request.node.callspec.params.get("case")
    if library in ("cuda", "emulated") and case is not None and case.pose[0] * case.pose[2] > 16:
        pytest.skip("the GPU's kernel takes votes of up to 16 entries")


@functools.cache
def expected(case):
    """NumPy's results, and their slope along a random direction in each argument."""
    children, mask = case.inputs()
    leaves, structure = jax.tree.flatten((case.layer(), children))
    random, slopes = np.random.default_rng(2), []
    for k, leaf in enumerate(leaves):
        direction = random.standard_normal(leaf.shape)
        ahead, behind = (
            weigh(by_numpy(case, *structure.unflatten([*leaves[:k], x, *leaves[k + 1 :]]), mask))
            for x in (leaf + 1e-6 * direction, leaf - 1e-6 * direction)
        )
        slopes.append((direction, (ahead - behind) / 2e-6))
    return by_numpy(case, *structure.unflatten(leaves), mask), slopes


def results_and_gradients(layer, children, mask):
    def function(layer, children):
        parents, couplings = layer(children, mask=mask, return_couplings=True)
        return weigh((*parents, couplings)), (*parents, couplings)

    grads, results = jax.jit(jax.grad(function, (0, 1), has_aux=True))(layer, children)
    return results, jax.tree.leaves(grads)


@pytest.mark.parametrize("case", whole_except(CASES, *CASES[:7], *CASES[14:]), ids=str)
def test_values_and_gradients_match_numpy(case, implementation):
    children, mask = case.inputs()
    results, grads = results_and_gradients(case.layer(), children, mask if case.masked else None)
    want, slopes = expected(case)
    assert_close(results, want, 1e-4)
    for grad, (direction, slope) in zip(grads, slopes, strict=True):
        assert (
            abs((np.asarray(grad) * direction).sum() - slope) < 5e-4 * np.linalg.norm(grad) + 1e-5
        )
    assert not np.asarray(grads[-2])[~mask].any()
    assert not np.asarray(grads[-1])[~mask].any()


SMALL = Case("em", "conv", (3, 2), (2, 2), (1, 1), "SAME", types=3, masked=True)


@pytest.mark.parametrize("rule", ["em", "dynamic"])
def test_a_pass_that_keeps_nothing_matches_numpy(rule, implementation):
    case = dataclasses.replace(SMALL, rule=rule)
    layer, (children, mask) = case.layer(), case.inputs()
    assert_close(tuple(layer(children, mask=mask)), by_numpy(case, layer, children, mask)[:2], 1e-4)


def test_an_empty_batch_gives_empty_results_and_zero_gradients(implementation):
    case = dataclasses.replace(SMALL, batch=0)
    results, grads = results_and_gradients(case.layer(), *case.inputs())
    assert results[0].shape == (0, 3, 2, 3, 4, 4)
    assert not any(np.any(grad) for grad in grads)


@pytest.mark.parametrize("rule", ["em-paper", "leaky"])
def test_extremes_stay_finite_and_a_nan_shows_in_its_example_alone(rule, implementation):
    case = dataclasses.replace(SMALL, rule=rule, batch=6, masked=False)
    layer, ((poses, activations), mask) = case.layer(), case.inputs()
    poses[0], poses[1], poses[2], activations[3], mask[4] = 0, 1, 1e4 * poses[2], 0, False
    assert_finite(results_and_gradients(layer, nn.Capsules(poses, activations), mask))
    poses[5, 1, 1, 1, 1, 1] = np.nan
    parents = layer(nn.Capsules(poses, activations), mask=mask)
    assert np.isnan(parents.activations).any((1, 2, 3)).tolist() == [False] * 5 + [True]


def test_a_tight_cluster_far_from_zero_keeps_its_variance(implementation):
    random = np.random.default_rng(0)
    poses = (1000 + 0.05 * random.standard_normal((5, 7, 4, 4))).astype(np.float32)
    kernel = np.broadcast_to(np.eye(4, dtype=np.float32), (3, 7, 2, 4, 4))
    activations, beta = np.ones((5, 7), np.float32), np.zeros(2, np.float32)
    found = capsjax.conv_em_routing(
        poses, activations, kernel, beta, beta, iterations=1, variance_floor=1e-4
    )
    votes, out, _ = reference.conv_problem(poses, kernel, (1,), "VALID")
    extras = {}
    reference.em(votes, activations, beta, beta, lambdas=[0.0005], floor=1e-4, extras=extras)
    want = reference.as_array(extras["variances"], out)
    np.testing.assert_allclose(found.variances.reshape(want.shape), want, rtol=1e-3)


def test_a_parent_whose_couplings_all_underflow_still_has_a_mean(implementation):
    """The second parent's votes are so wide that the first wins every child by far."""
    poses = np.random.default_rng(0).standard_normal((1, 6, 4, 4), np.float32)
    sizes = np.array([1e-2, 1e2], np.float32)[:, None, None]
    kernel = np.broadcast_to(sizes * np.eye(4, dtype=np.float32), (1, 6, 2, 4, 4))
    activations, beta = np.ones((1, 6), np.float32), np.zeros(2, np.float32)
    options = {"inverse_temperature": [5e-4, 9.75e-4], "variance_floor": 1e-4}
    found = capsjax.conv_em_routing(poses, activations, kernel, beta, beta, iterations=2, **options)
    votes, out, _ = reference.conv_problem(poses, kernel, (1,), "VALID")
    means, _, couplings = reference.em(votes, activations, beta, beta, [5e-4, 9.75e-4], 1e-4)
    assert max(x for (_, parent), x in couplings.items() if parent[1] == 1) < 1e-50
    assert_close(found.poses.reshape(1, 2, 16), reference.as_array(means, out), 2e-3)
