"""Dilated, causal, transposed and summed windows."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax import lax

import capsjax
from capsjax import nn, routing
from tests import reference
from tests.helpers import RULES, assert_close, assert_finite, random_capsules, rule_name, weigh

PLAIN = nn.EMRouting(normalize=False, variance_floor=0.1, inverse_temperature=0.3)


def make(kind, *args, routing=PLAIN, **options):
    options |= {"pose_shape": (2, 3), "out_columns": 2, "routing": routing}
    layer = nnx.eval_shape(lambda: kind(2, 3, *args, **options, rngs=nnx.Rngs(0)))
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: 0.5 * random.standard_normal(x.shape, np.float32), layer)


def assert_routes(layer, children, votes, out, places):
    betas = {name: x.get_value() for name, x in layer.routing_params.items()}
    want = reference.em(votes, children.activations, **betas, lambdas=[0.3] * 3, floor=0.1)
    parents, couplings = layer(children, return_couplings=True)
    assert_close(parents.poses.reshape(*out, 3, 4), reference.as_array(want[0], out), 1e-4)
    assert_close(couplings, reference.couplings_array(want[2], places, couplings.shape), 1e-4)


@pytest.mark.parametrize(("padding", "name"), [("VALID", "auto"), ("SAME", "jax")])
def test_dilation_matches_numpy(padding, name):
    layer = make(nn.ConvCapsules, (2, 3), (2, 1), padding=padding, kernel_dilation=2)
    children, kernel = random_capsules(5, 6, 2), layer.kernel.get_value()
    with capsjax.implementation(name):
        problem = reference.conv_problem(children.poses, kernel, (2, 1), padding, 2)
        assert_routes(layer, children, *problem)


@pytest.mark.parametrize(
    ("grid", "window", "strides", "padding"),
    [
        ((4,), (5,), (2,), "SAME"),
        ((2, 3), (4, 3), (2, 3), "VALID"),
        ((2, 1, 2), (2, 3, 4), (2, 1, 2), "SAME"),
    ],
)
def test_a_transposed_layer_matches_numpy_and_has_flaxs_grid(grid, window, strides, padding):
    layer = make(nn.ConvTransposeCapsules, window, strides, padding=padding)
    children, kernel = random_capsules(*grid, 2), layer.kernel.get_value()
    problem = reference.transposed_problem(children.poses, kernel, strides, padding)
    assert_routes(layer, children, *problem)
    mask = np.arange(np.prod(grid)).reshape(grid) == 0
    spread = lax.conv_transpose(
        np.float32(mask)[None, ..., None], np.ones((*window, 1, 1), "f"), strides, padding
    )
    np.testing.assert_array_equal(layer.output_mask(mask), spread[0, ..., 0] > 0)


def test_a_causal_parent_sees_its_window_and_nothing_later():
    layer = make(nn.ConvCapsules, 3, padding="CAUSAL", kernel_dilation=2)
    children = random_capsules(7, 2)
    parents = layer(children)
    assert_close(layer(jax.tree.map(lambda x: x[:3], children)), [x[:3] for x in parents])
    last = jax.tree.map(lambda x: x[2::2], children)
    votes, out, _ = reference.conv_problem(last.poses, layer.kernel.get_value(), (1,), "VALID")
    betas = {name: x.get_value() for name, x in layer.routing_params.items()}
    poses = reference.em(votes, last.activations, **betas, lambdas=[0.3] * 3, floor=0.1)[0]
    assert_close(parents.poses[6:].reshape(1, 3, 4), reference.as_array(poses, out), 1e-4)


PEERS = {
    "dynamic": lambda votes, x, params: reference.dynamic(votes, 3),
    "em": lambda votes, x, params: reference.em(votes, x.activations, **params),
    "inverted-attention": lambda votes, x, params: reference.inverted_attention(votes, **params),
}


@pytest.mark.parametrize("name", PEERS)
def test_windows_that_do_not_compete_are_each_the_papers_problem(name):
    rule = routing.RULES[name].paper()
    layer = make(nn.ConvCapsules, (3, 2), (2, 1), padding="SAME", compete=False, routing=rule)
    children = random_capsules(4, 3, 2)
    votes, out, _ = reference.conv_problem(children.poses, layer.kernel.get_value(), (2, 1), "SAME")
    params = {name: x.get_value() for name, x in layer.routing_params.items()}
    parents = layer(children)
    for position in np.ndindex(*out):
        window = {(i, j): vote for (i, j), vote in votes.items() if j[0] == position}
        poses, activations, _ = PEERS[name](window, children, params)
        assert_close(parents.poses[position].reshape(3, 4), reference.as_array(poses), 1e-4)
        assert_close(parents.activations[position], reference.as_array(activations), 1e-4)


def test_assigning_an_option_has_its_effect_or_is_refused():
    layer, children = make(nn.ConvCapsules, 2), random_capsules(6, 2)
    layer.strides = 2
    assert_close(layer(children), make(nn.ConvCapsules, 2, 2)(children))
    primary = nn.PrimaryCapsules(1, 1, 1, rngs=nnx.Rngs(0))
    for owner, name in ((layer, "kernel_size"), (primary, "strides")):
        with pytest.raises(AttributeError):
            setattr(owner, name, 3)
    with pytest.raises(ValueError, match="cannot compete"):
        make(nn.ConvCapsules, 2, padding="CAUSAL", compete=True)


def test_primary_capsules_dilate_and_pad_as_flax_does():
    options = {"padding": "CAUSAL", "kernel_dilation": 2}
    layer = nn.PrimaryCapsules(3, 1, 3, pose_shape=(1, 2), **options, rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).random((2, 6, 3), np.float32)
    expected = nnx.Conv(3, 3, 3, **options, rngs=nnx.Rngs(0))(x)
    assert_close(layer(x).poses[:, :, 0, 0], expected[..., :2])


@pytest.mark.parametrize(
    ("kind", "grid", "window", "strides", "padding", "leaky"),
    [
        (nn.ConvCapsules, (5, 4), (3, 2), (2, 1), "SAME", False),
        (nn.ConvTransposeCapsules, (3, 2), (4, 3), (2, 2), "SAME", True),
        (nn.ConvTransposeCapsules, (2, 1, 2), (3, 1, 2), (2, 1, 2), "VALID", False),
    ],
)
def test_summed_windows_match_numpy(kind, grid, window, strides, padding, leaky):
    rule = nn.DynamicRouting(leaky=leaky)
    layer = make(kind, window, strides, padding=padding, sum_window=True, routing=rule)
    children, mask = random_capsules(*grid, 2), np.ones((*grid, 2), bool)
    mask[:2, ..., 1], children.poses[:2, ..., 1, :, :] = False, np.nan
    lengths = np.linalg.norm(children.poses, axis=(-2, -1))
    poses = children.poses * (children.activations / lengths)[..., None, None]
    problem = reference.conv_problem if kind is nn.ConvCapsules else reference.transposed_problem
    each, out, _ = problem(poses, layer.kernel.get_value().repeat(2, -4), strides, padding)
    votes = {}
    for (child, parent), vote in each.items():
        if mask[child]:
            pair = ((*parent[0], child[-1]), parent)
            votes[pair] = votes.get(pair, 0) + vote
    want = reference.dynamic(votes, bias=layer.routing_params["bias"].get_value(), leaky=leaky)
    places = {(i, j): (*i, j[1]) for i, j in votes}

    def function(layer, children):
        parents, couplings = layer(children, mask=mask, return_couplings=True)
        return weigh(parents), (parents.poses.reshape(*out, 3, 4), couplings)

    gradients = []
    for name in ("auto", "jax"):
        with capsjax.implementation(name):
            grads, found = jax.jit(jax.grad(function, (0, 1), has_aux=True))(layer, children)
        couplings = reference.couplings_array(want[2], places, (*out, 2, 3))
        assert_close(found, (reference.as_array(want[0], out), couplings), 1e-4)
        gradients.append(grads)
    assert_close(*gradients, 1e-3)


@pytest.mark.parametrize("rule", RULES, ids=rule_name)
def test_every_rule_routes_summed_windows(rule):
    layer = make(nn.ConvTransposeCapsules, 3, 2, sum_window=True, routing=rule)
    parents, couplings = layer(random_capsules(2, 3, 2), return_couplings=True)
    assert_finite(parents)
    assert_close(couplings.sum(-1), np.ones((2, 7, 2)))


def test_joining_and_skipping_check_their_shapes():
    for action in (nn.add_skip, lambda *pair: nn.concatenate(pair)):
        with pytest.raises(ValueError, match=r"received \(5, 2, 2, 3\)"):
            action(random_capsules(4, 2), random_capsules(5, 2))


@pytest.mark.parametrize(
    ("padding", "stride", "lengths"),
    [("VALID", 2, (10, 11)), ("CAUSAL", 2, (10, 11)), ("SAME", 1, (10, 11)), ("SAME", 2, (10, 12))],
)
def test_the_amount_of_masked_padding_makes_no_difference(padding, stride, lengths):
    layer = nn.ConvCapsules(2, 2, 3, stride, padding=padding, rngs=nnx.Rngs(0))
    children = random_capsules(12, 2, pose_shape=(4, 4))
    short, long = (
        layer(nn.Capsules(*(x[:length] for x in children)), mask=np.arange(length) < 6)
        for length in lengths
    )
    assert_close([x[:3] for x in short], [x[:3] for x in long])
