import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import capsjax
from capsjax import nn
from tests.helpers import assert_close, build, random_capsules, weigh


def test_a_primary_capsule_holds_one_position():
    layer = nn.PrimaryCapsules(
        5, 3, (1, 1), pose_shape=(1, 4), activation="length", rngs=nnx.Rngs(0)
    )
    features = np.ones((4, 6, 5), np.float32)
    before = layer(features)
    features[2, 3] = np.arange(5)
    changed = np.any(layer(features).poses != before.poses, axis=(2, 3, 4))
    assert np.argwhere(changed).tolist() == [[2, 3]]


@pytest.mark.parametrize(
    ("shape", "window", "out"),
    [((2, 50, 32), 3, (2, 46)), ((2, 12, 14, 10, 1), (3, 3, 3), (2, 8, 10, 6))],
)
def test_one_and_three_grid_axes(shape, window, out):
    @jax.jit
    def stack(features):
        rngs = nnx.Rngs(0)
        primary = nn.PrimaryCapsules(shape[-1], 2, window, rngs=rngs)(features)
        middle = nn.ConvCapsules(2, 3, window, rngs=rngs)(primary)
        return middle, nn.ClassCapsules(3, 5, grid_rank=len(shape) - 2, rngs=rngs)(middle)

    middle, classes = stack(np.random.default_rng(0).random(shape))
    assert middle.poses.shape == (*out, 3, 4, 4)
    assert classes.activations.shape == (2, 5)
    assert np.isfinite(classes.poses).all()


@pytest.mark.parametrize("options", [{}, {"normalize": True}])
def test_an_em_layer_is_the_pure_function(options):
    rule = nn.EMRouting.paper(**options)
    layer = build(lambda rngs: nn.ConvCapsules(2, 3, 2, pose_shape=(2, 3), routing=rule, rngs=rngs))
    children = random_capsules(2, 5, 2)
    pure = capsjax.conv_em_routing(*children, layer.kernel[...], **layer.params, **options)
    assert_close(layer(children), (pure.poses, pure.activations), 1e-4)


def test_dense_dynamic_routing_of_squashed_children_is_the_pure_function():
    rule = nn.DynamicRouting(use_bias=False)
    layer = build(lambda rngs: nn.DenseCapsules(5, 3, pose_shape=(1, 4), routing=rule, rngs=rngs))
    poses = capsjax.squash(random_capsules(2, 5, pose_shape=(1, 4)).poses)
    pure = capsjax.dynamic_routing(jnp.einsum("nipq,ijqr->nijr", poses, layer.kernel[...]))
    parents = layer(nn.Capsules(poses, capsjax.capsule_length(poses, axis=(-2, -1))))
    assert_close(parents.poses[:, :, 0], pure.poses, 1e-4)


def test_coordinates_go_into_the_right_hand_column():
    layer = nn.ClassCapsules(1, 1, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    activations = np.zeros((2, 4, 1))
    activations[1, 0] = 1
    expected = np.zeros((1, 4, 4))
    expected[0, :2, 3] = 0.75, 0.125
    assert_close(layer(nn.Capsules(np.ones((2, 4, 1, 4, 4)), activations)).poses, expected)


def test_max_pool_takes_the_pose_of_the_most_active_real_capsule():
    capsules = random_capsules(2, 3, 4, 5)
    mask = np.arange(24).reshape(2, 3, 4) % 3 > 0
    capsules.activations[~mask] = np.nan
    pooled = nn.max_pool(capsules, mask=mask)
    for n, b in np.ndindex(2, 5):
        y, x = np.unravel_index(np.nanargmax(capsules.activations[n, ..., b]), (3, 4))
        assert_close(pooled.poses[n, b], capsules.poses[n, y, x, b])
        assert_close(pooled.activations[n, b], capsules.activations[n, y, x, b])


def test_output_mask_marks_the_windows_with_a_real_child():
    layer = nn.ConvCapsules(1, 1, 3, 2, rngs=nnx.Rngs(0))
    assert layer.output_mask(np.arange(9)[None] < 4).tolist() == [[True, True, False, False]]


def test_the_decoder_keeps_the_label_or_else_the_most_active():
    decoder = nn.Decoder(2, (3, 5, 1), pose_shape=(2, 3), hidden=(8,), rngs=nnx.Rngs(0))
    capsules = nn.Capsules(random_capsules(2).poses, np.array([0.9, 0.2]))

    def slots_used(labels):
        grads = jax.grad(lambda p: weigh(decoder(capsules.replace(poses=p), labels)))(
            capsules.poses
        )
        return np.any(grads != 0, axis=(1, 2)).tolist()

    assert slots_used(1) == [False, True]
    assert slots_used(None) == [True, False]


def test_the_decoder_draws_two_labels_apart():
    decoder = nn.Decoder(3, (3, 5, 1), pose_shape=(2, 3), hidden=(8,), rngs=nnx.Rngs(0))
    capsules = random_capsules(4, 3)
    drawn = decoder.each(capsules, jnp.tile(jnp.array([0, 2]), (4, 1)))
    assert_close(drawn, np.stack([decoder(capsules, np.full(4, k)) for k in (0, 2)], 1))
    assert np.abs(drawn[:, 0] - drawn[:, 1]).max() > 0.01


def test_bfloat16_votes_have_float32_statistics():
    children = random_capsules(2, 6, 4, pose_shape=(4, 4))
    exact, rough = (
        build(lambda rngs, dtype=dtype: nn.ConvCapsules(4, 3, 3, dtype=dtype, rngs=rngs))(children)
        for dtype in (None, jnp.bfloat16)
    )
    assert (rough.poses.dtype, rough.activations.dtype) == (jnp.bfloat16, jnp.float32)
    assert 1e-5 < np.abs(rough.poses - exact.poses).max() < 0.05


@dataclasses.dataclass(frozen=True)
class Misshapen(nn.Routing):
    def route(self, votes, params):
        return votes.values, votes.activations, votes.uniform()


def conv(**options):
    return nn.ConvCapsules(2, 3, (3, 3), **{"pose_shape": (2, 3)} | options, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (
            lambda: conv()(random_capsules(2, 4, 2)),
            r"window \(3, 3\) is larger than the grid \(2, 4\)",
        ),
        (
            lambda: conv()(random_capsules(4, 4, 5)),
            r"\(4, 4, 2, 2, 3\), but received \(4, 4, 5, 2, 3\)",
        ),
        (lambda: conv()(random_capsules(4, 4, 2), mask=np.ones(3)), "Expected mask"),
        (lambda: conv(routing=Misshapen())(random_capsules(4, 4, 2)), "from Misshapen.route"),
        (lambda: conv(padding="same"), '"VALID" or "SAME"'),
        (lambda: conv(padding="CAUSAL"), "a window of one axis"),
        (lambda: nn.EMRouting(iterations=10**9), "at most 10,000"),
        (lambda: nn.ConvCapsules(2, 0, 3, rngs=nnx.Rngs(0)), "parent types"),
        (lambda: nn.ConvCapsules(2, 2, (1,) * 4, rngs=nnx.Rngs(0)), "1, 2 or 3 axes"),
        (
            lambda: nn.ClassCapsules(2, 2, pose_shape=(1, 8), rngs=nnx.Rngs(0)),
            "coordinate_addition=False",
        ),
        (
            lambda: nn.PrimaryCapsules(3, 2, 5, rngs=nnx.Rngs(0))(np.ones((4, 3))),
            "larger than the grid",
        ),
        (
            lambda: nn.PrimaryCapsules(3, 2, 1, rngs=nnx.Rngs(0))(np.ones((4, 2))),
            "Expected features",
        ),
        (lambda: nn.DynamicRouting(iterations=0), "iterations must be"),
        (lambda: nn.EMRouting(variance_floor=0), "variance_floor must be above 0"),
        (lambda: nn.EMRouting(inverse_temperature=(1, 2)), "one per iteration"),
    ],
)
def test_mistakes_are_named(action, message):
    with pytest.raises(ValueError, match=message):
        action()


def test_a_rule_must_be_an_instance():
    with pytest.raises(TypeError, match=r"such as nn.EMRouting\(\)"):
        conv(routing=nn.EMRouting)
