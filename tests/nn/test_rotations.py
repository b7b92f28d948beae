"""Capsules from points turn with them, and nothing else about the cloud's place matters."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import capsjax
from capsjax import nn, testing
from tests.helpers import RULES, assert_close, assert_finite, rule_name

RANDOM = np.random.default_rng(0)
CLOUDS = np.float32(RANDOM.exponential(size=(3, 40, 3)) * [1, 2, 3])
FEATURES = np.float32(RANDOM.random((3, 40, 2)))
call = jax.jit(lambda layer, *args, **options: layer(*args, **options))


def disturbed(module):
    """First weights may be alike in all rows, or zero."""
    random = np.random.default_rng(1)
    return jax.tree.map(lambda x: x + np.float32(random.normal(0, 0.1, x.shape)), module)


@pytest.fixture(scope="module")
def layer():
    options = {"in_features": 2, "centres": 8, "columns": 3, "channels": 8, "depth": 1}
    return disturbed(nn.PointCapsules(2, **options, rngs=nnx.Rngs(0)))


def test_the_poses_turn_and_the_check_sees_a_fault(layer):
    testing.check_equivariance(lambda x: call(layer, x, FEATURES), CLOUDS)
    with pytest.raises(AssertionError, match="a rotation of"):
        testing.check_equivariance(lambda x: call(layer, x, x[..., :2]), CLOUDS)
    with pytest.raises(AssertionError, match="a rotation of"):
        testing.check_equivariance(lambda x: x.max(1), CLOUDS, rotations=True)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.floats(-20, 20), st.floats(0.01, 100))
def test_order_position_and_size_do_not_matter(layer, seed, offset, size):
    order = np.random.default_rng(seed).permutation(40)
    moved = np.float32(size * (CLOUDS[:, order] + offset))
    assert_close(call(layer, moved, FEATURES[:, order]), call(layer, CLOUDS, FEATURES), 2e-4)


def test_equally_far_points_of_a_lattice_are_chosen_alike(layer):
    cells = np.argwhere(np.ones((5, 4, 3)))
    lattices = np.float32([RANDOM.permutation(cells)[:40] for _ in range(3)])
    testing.check_equivariance(lambda x: call(layer, x, FEATURES), lattices)


def test_padding_is_the_same_as_no_points(layer):
    mask = np.arange(40) < np.array([[25], [5], [0]])
    found = call(layer, np.where(mask[..., None], CLOUDS, 1e9), FEATURES, mask=mask)
    assert found.mask.sum(-1).tolist() == [8, 5, 0]
    assert_close(call(layer, np.where(mask[..., None], CLOUDS, np.nan), FEATURES), found)
    alone = call(layer, CLOUDS[0, :25], FEATURES[0, :25])
    assert_close(tuple(alone), (found.poses[0], found.activations[0]), 1e-4)


def test_a_mirror_image_is_another_shape(layer):
    first, second = (call(layer, CLOUDS * x, FEATURES).activations for x in np.float32([1, -1]))
    assert np.abs(first - second).max() > 1e-3


def test_flat_and_empty_clouds_have_finite_values_and_gradients(layer):
    clouds = CLOUDS * np.float32([[[1, 1, 0]], [[1, 0, 0]], [[0, 0, 0]]])

    def loss(layer, clouds, mask):
        return sum(x.sum() for x in layer(clouds, FEATURES, mask=mask))

    gradient = jax.jit(jax.value_and_grad(loss, (0, 1)))
    assert_finite([gradient(layer, clouds, np.full((3, 40), x)) for x in (True, False)])


@pytest.mark.parametrize("rule", RULES, ids=rule_name)
def test_a_rule_keeps_the_symmetry_or_is_refused(rule):
    options = {"pose_shape": (4, 3), "routing": rule, "rngs": nnx.Rngs(0)}
    classes = disturbed(nn.ClassCapsules(2, 3, grid_rank=1, **options))
    dense = disturbed(nn.DenseCapsules(3, 2, **options))
    poses, activations = RANDOM.normal(size=(2, 5, 2, 4, 3)), RANDOM.random((2, 5, 2))
    children = nn.Capsules(np.float32(poses), np.float32(activations), symmetry="rotations")
    stack = jax.jit(lambda x: dense(classes(x)))
    if isinstance(
        rule, nn.HeinsenRouting | nn.InvertedAttentionRouting | nn.VariationalBayesRouting
    ):
        with pytest.raises(ValueError, match="does not keep rotations"):
            stack(children)
    else:
        testing.check_equivariance(stack, children)


def test_flattened_capsules_keep_it_on_every_implementation():
    poses, activations = RANDOM.normal(size=(2, 5, 2, 4, 4)), RANDOM.random((2, 5, 2))
    children = nn.Capsules(np.float32(poses), np.float32(activations), symmetry="rotations")
    dense = disturbed(nn.DenseCapsules(10, 3, rngs=nnx.Rngs(0)))
    for name in ("auto", "jax"):
        with capsjax.implementation(name):
            testing.check_equivariance(lambda x: dense(x.flatten(1)), children)


def test_a_rule_of_your_own_must_say_that_it_keeps_it():
    @dataclasses.dataclass(frozen=True)
    class Silent(nn.UniformRouting):
        def route(self, votes, params):
            return super().route(votes, params)

    class Declared(Silent):
        keeps_rotations = True

    children = nn.Capsules(np.ones((2, 4, 1)), np.ones(2), symmetry="rotations")
    assert capsjax.route_dense(Declared(), children, np.ones((2, 3, 1, 1))).symmetry == "rotations"
    with pytest.raises(ValueError, match="keeps_rotations = True"):
        capsjax.route_dense(Silent(), children, np.ones((2, 3, 1, 1)))


@pytest.mark.parametrize("rank", [3, 2, 1, 0])
def test_the_rotation_between_poses_is_proper_and_fits(rank):
    rotations = Rotation.from_quat(RANDOM.normal(size=(20, 4))).as_matrix()
    poses = RANDOM.normal(size=(20, 4, 5))
    poses[:, :3] = RANDOM.normal(size=(20, 3, rank)) @ RANDOM.normal(size=(20, rank, 5))
    turned = np.concatenate([rotations @ poses[:, :3], -poses[:, 3:]], 1)
    found = np.asarray(capsjax.rotation_between(poses, turned))
    assert_close(np.linalg.det(found), np.ones(20), 1e-4)
    assert_close(found @ poses[:, :3], turned[:, :3], 1e-3)
    if rank >= 2:
        assert_close(found, rotations, 1e-3)
