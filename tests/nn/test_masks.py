"""Masks have one meaning, and travel with the capsules."""

import jax
import numpy as np
import pytest
from flax import nnx

import capsjax
from capsjax import nn
from tests import reference
from tests.helpers import assert_close, assert_finite, random_capsules, weigh

SMALL = {"pose_shape": (2, 3)}
RANDOM = np.random.default_rng(0)


def test_a_mask_travels_through_sequential():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nn.PrimaryCapsules(3, 2, 1, **SMALL, rngs=rngs),
        nn.ConvCapsules(2, 2, 2, **SMALL, rngs=rngs),
        nn.ConvCapsules(2, 2, 2, **SMALL, rngs=rngs),
        nn.ClassCapsules(2, 3, grid_rank=1, coordinate_addition=False, **SMALL, rngs=rngs),
    )
    features = RANDOM.standard_normal((2, 12, 3))
    features[:, 4:] = np.nan
    short, long = (model(features[:, :n], mask=np.arange(n) < 4) for n in (6, 12))
    assert_close(short, long, 1e-4)


def test_a_carried_mask_and_a_given_one_both_apply():
    layer = nn.ConvCapsules(2, 3, 2, **SMALL, rngs=nnx.Rngs(0))
    children, cells, types = random_capsules(5, 2), np.arange(5) < 3, np.tile([1, 0], (5, 1))
    found = layer(children.replace(mask=cells), mask=types)
    assert_close(found, layer(children, mask=cells[:, None] & (types > 0)))
    assert found.mask.tolist() == [[True] * 3] * 3 + [[False] * 3]


@pytest.mark.parametrize("batch", [3, 4])
def test_a_mask_of_children_never_masks_examples(batch):
    layer = nn.DenseCapsules(4, 2, **SMALL, rngs=nnx.Rngs(0))
    children, mask = random_capsules(batch, 4), np.array([True, False, True, True])
    couplings = layer(children, mask=mask, return_couplings=True)[1]
    assert_close(couplings.sum(-1), np.tile(np.float32(mask), (batch, 1)))
    with pytest.raises(ValueError, match=rf"capsules' mask .* \({batch}, 4\), but received \(4,\)"):
        layer(children.replace(mask=mask))


def test_a_mask_of_floats_is_refused_everywhere():
    rngs, additive = nnx.Rngs(0), np.array([0, 0, -np.inf])
    children, conv = random_capsules(3, 2), nn.ConvCapsules(2, 2, 1, **SMALL, rngs=rngs)
    for action in (
        lambda: conv(children, mask=additive),
        lambda: conv(children.replace(mask=additive)),
        lambda: conv.output_mask(additive),
        lambda: nn.max_pool(children, grid_rank=1, mask=additive),
        lambda: nn.add_skip(children.replace(mask=additive), children),
        lambda: nn.PrimaryCapsules(2, 2, 1, rngs=rngs)(np.ones((3, 2)), mask=additive),
        lambda: nn.SequenceCapsules(2, 2, 2, rngs=rngs)(np.ones((3, 2)), mask=additive),
    ):
        with pytest.raises(ValueError, match=r"booleans .* received float32.* `mask == 0`"):
            action()


def test_the_operations_without_weights_keep_the_mask():
    plain = random_capsules(3, 2)
    masked = plain.replace(mask=np.array([True, False, True]))
    each = [[True] * 2, [False] * 2, [True] * 2]
    assert nn.add_skip(plain, masked).mask.tolist() == each
    assert nn.concatenate([masked, plain]).mask.tolist() == [[*row, True, True] for row in each]
    assert masked.flatten(1).mask.tolist() == [True, True, False, False, True, True]
    pooled = nn.max_pool(plain.replace(mask=np.tile([True, False], (3, 1))), grid_rank=1)
    assert pooled.mask.tolist() == [True, False]
    with pytest.raises(ValueError, match="of one symmetry"):
        nn.concatenate([plain, plain.replace(symmetry="turns")])


def test_an_export_keeps_the_mask_and_the_symmetry():
    capsules = random_capsules(3, 2).replace(mask=np.arange(3) > 0, symmetry="turns")
    stored = jax.export.export(jax.jit(lambda x: nn.add_skip(x, x)))(capsules).serialize()
    found = jax.export.deserialize(stored).call(capsules)
    assert (found.symmetry, found.mask[:, 0].tolist()) == ("turns", [False, True, True])


@pytest.mark.parametrize("options", [{}, {"compete": False}, {"sum_window": True}])
def test_a_convolutional_layer_masks_a_parent_type(options):
    rule, children = nn.DynamicRouting(), random_capsules(2, 4, 2)
    kernel = RANDOM.standard_normal((2, 1 if "sum_window" in options else 2, 3, 3, 3))
    found = capsjax.route_conv(rule, children, kernel, parent_mask=np.array([1, 0, 1]), **options)
    expected = capsjax.route_conv(rule, children, kernel[:, :, ::2], **options)
    assert_close([x[:, :, ::2] for x in found], list(expected), 1e-4)
    assert found.mask[0].tolist() == [[True, False, True]] * 3


def test_masked_pairs_of_windows_equal_removed_ones():
    children, kernel = random_capsules(5, 2), RANDOM.standard_normal((3, 2, 3, 3, 2))
    pair_mask, beta = RANDOM.random((5, 3, 2, 3)) < 0.7, RANDOM.standard_normal(3)
    found = capsjax.conv_em_routing(
        *children, kernel, beta, beta, padding="SAME", pair_mask=pair_mask
    )
    votes, out, places = reference.conv_problem(children.poses, kernel, (1,), "SAME")
    votes = {pair: vote for pair, vote in votes.items() if pair_mask[places[pair]]}
    _, activations, couplings = reference.em(votes, children.activations, beta, beta)
    assert_close(found.activations, reference.as_array(activations, out), 1e-4)
    assert_close(
        found.couplings, reference.couplings_array(couplings, places, pair_mask.shape), 1e-4
    )


def test_a_class_layers_pair_mask_can_be_a_mask_of_children_or_of_parents():
    layer = nn.ClassCapsules(
        2, 3, grid_rank=1, routing=nn.DynamicRouting(), **SMALL, rngs=nnx.Rngs(0)
    )
    children, mask = random_capsules(2, 30, 2), RANDOM.random((2, 30, 2)) < 0.6
    parent_mask = np.array([True, False, True])
    found = layer(children, pair_mask=mask[..., None] & parent_mask)
    expected = layer(children, mask=mask, parent_mask=parent_mask)
    assert_close([x[:, ::2] for x in found], [x[:, ::2] for x in expected], 1e-4)


def test_a_sequences_masked_parent_equals_a_removed_one():
    params, tokens = capsjax.init_sequence(jax.random.key(0), 5, 3, 4), RANDOM.random((2, 6, 5))
    kept = {
        "w_use": 1,
        "w_ignore": 1,
        **dict.fromkeys(("f1", "g2", "w_s", "b_use", "b_ignore", "b_f", "b_g", "b_s"), 0),
    }
    fewer = params | {name: params[name].take(np.array([0, 2]), x) for name, x in kept.items()}
    parent_mask = np.array([[True, False, True], [False] * 3])
    found = capsjax.route_sequence(tokens, params, parent_mask=parent_mask)
    assert_close([x[0, ::2] for x in found], list(capsjax.route_sequence(tokens[0], fewer)), 1e-4)
    assert not found.poses[1].any()
    assert_finite(
        jax.grad(lambda w: weigh(capsjax.route_sequence(tokens, w, parent_mask=parent_mask)))(
            params
        )
    )
    with pytest.raises(ValueError, match=r"Expected params .*'b_s': \(3,\).* received"):
        capsjax.route_sequence(tokens, params | {"b_s": fewer["b_s"]})
