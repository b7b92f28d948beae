"""The layers inside other people's code."""

import dataclasses

import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import pytest
from flax import nnx

import capsjax
from capsjax import models, nn
from capsjax.nn._convolution import suit_to_loop
from tests.helpers import RULES, assert_close, build, random_capsules, rule_name, weigh


def test_sequential():
    def make(rngs):
        return nnx.Sequential(
            nn.PrimaryCapsules(3, 2, (1, 1), rngs=rngs),
            nn.ConvCapsules(2, 3, (2, 2), rngs=rngs),
            nn.max_pool,
            nn.DenseCapsules(3, 2, rngs=rngs),
            nn.Decoder(2, (5,), pose_shape=(4, 4), hidden=(), rngs=rngs),
        )

    @jax.jit
    def both(model, x):
        by_hand = x
        for layer in model.layers:
            by_hand = layer(by_hand)
        return model(x), by_hand

    assert_close(*both(build(make), np.random.default_rng(0).random((2, 3, 3, 3))))


def test_a_layers_export_can_be_stored():
    layer, children = (
        build(lambda r: nn.DenseCapsules(2, 3, pose_shape=(2, 3), rngs=r)),
        random_capsules(2),
    )
    stored = jax.export.export(jax.jit(lambda x: layer(x)))(children).serialize()
    assert_close(jax.export.deserialize(stored).call(children), layer(children))


@pytest.mark.parametrize("rule", RULES, ids=rule_name)
def test_strict_promotion(rule):
    def total(children, mask):
        options = {"pose_shape": (2, 3), "routing": rule, "rngs": nnx.Rngs(0)}
        for summed in (False, True):
            layer = nn.ConvCapsules(2, 2, 3, padding="SAME", sum_window=summed, **options)
            children = layer(children, mask=mask)
        return nn.ClassCapsules(2, 3, grid_rank=1, **options)(children).poses.sum()

    with jax.numpy_dtype_promotion("strict"):
        found = jax.eval_shape(jax.grad(total), random_capsules(2, 4, 2), np.ones((2, 4), bool))
    assert found.poses.dtype == np.float32


@dataclasses.dataclass(frozen=True)
class Dividing(nn.Routing):
    def route(self, votes, params):
        poses = votes.weighted_sum(votes.activations) / votes.activations.sum()
        return poses, poses.mean(-1), votes.uniform()


def test_the_filling_of_the_last_chunk_does_not_spoil_a_gradient():
    layer = build(lambda r: nn.DenseCapsules(2, 3, pose_shape=(2, 3), routing=Dividing(), rngs=r))
    gradient = jax.jit(jax.grad(lambda layer, x: weigh(layer(x)), (0, 1)))
    with capsjax.chunking(2 * 4 * 2 * 3 * 6):  # Two examples' votes.
        chunked = gradient(layer, random_capsules(5, 2))
    assert_close(chunked, gradient(layer, random_capsules(5, 2)))


def test_primary_capsules_ignore_what_is_masked():
    layer = nn.PrimaryCapsules(3, 2, 3, padding="SAME", rngs=nnx.Rngs(0))
    features = np.random.default_rng(0).random((7, 3))
    features[4:] = np.nan
    padded = layer(features, mask=np.arange(7) < 4)
    assert_close([x[:4] for x in padded], layer(features[:4]))


@pytest.mark.parametrize(
    "options",
    [{"kernel_dilation": 2}, {"input_dilation": 2, "padding": 1}, {"feature_group_count": 2}, {}],
)
def test_a_users_convolution_keeps_its_values_under_accumulation(options):
    conv, x = (
        nnx.Conv(2, 4, 3, **options, rngs=nnx.Rngs(0)),
        np.random.default_rng(0).random((2, 9, 2)),
    )
    function = jax.jit(jax.value_and_grad(lambda conv: weigh(conv(x))))
    expected = function(conv)
    suit_to_loop(conv)
    assert_close(jax.tree.leaves(function(conv)), jax.tree.leaves(expected))


@pytest.mark.parametrize("network", [getattr(models, name) for name in models.__all__])
def test_an_empty_batch_gives_an_empty_result(network):
    example = (18, 3) if network is models.PointCapsNet else (18, 18, 1)
    model = nnx.eval_shape(lambda: network(example, 3, rngs=nnx.Rngs(0)))
    output = jax.jit(lambda model, x: model(x)).lower(model, jnp.ones((0, *example))).out_info
    shape = getattr(output, "activations", output).shape
    assert (shape[0], shape[-1]) == (0, 3)


def test_the_shapes_in_the_annotations_are_checked_here():
    with pytest.raises(jaxtyping.TypeCheckError):
        capsjax.Votes(jnp.ones((2, 3, 4)), jnp.ones((1, 5)), jnp.ones((1, 4), bool))
