"""One suite for every rule in every routed layer."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import expit

from capsjax import capsule_length, chunking, nn, squash
from tests import reference
from tests.helpers import (
    RULES,
    assert_close,
    assert_finite,
    build,
    random_capsules,
    rule_name,
    weigh,
    whole_except,
)


@pytest.fixture(params=RULES, ids=rule_name)
def rule(request):
    return request.param


GRIDS = {"conv": (3, 4), "dense": (), "class": (2, 3), "transposed": (2, 2)}


def make_layer(kind, rule):
    """A layer from 2 to 3 types in which no parameter has a special value."""
    layer_type = {
        "conv": functools.partial(
            nn.ConvCapsules, kernel_size=(2, 3), strides=(1, 2), padding="SAME"
        ),
        "transposed": functools.partial(
            nn.ConvTransposeCapsules, kernel_size=(2, 3), strides=(1, 2), padding="SAME"
        ),
        "dense": nn.DenseCapsules,
        "class": nn.ClassCapsules,
    }[kind]
    layer = nnx.eval_shape(
        lambda: layer_type(2, 3, pose_shape=(2, 3), out_columns=2, routing=rule, rngs=nnx.Rngs(0))
    )
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: 0.5 * random.standard_normal(x.shape), layer)


def prepared(rule, poses, activations):
    if isinstance(rule, nn.InvertedAttentionRouting):
        return poses
    if isinstance(
        rule, nn.EMRouting | nn.VariationalBayesRouting | nn.SelfRouting | nn.HeinsenRouting
    ):
        size = 0.1 if isinstance(rule, nn.VariationalBayesRouting) else 1
        return size * poses / np.sqrt((poses**2).mean((-2, -1), keepdims=True) + 1e-6)
    return poses * (activations / np.linalg.norm(poses, axis=(-2, -1)))[..., None, None]


def problem(kind, layer, poses, mask):
    """The votes, the parents' grid, each pair's place, and the child's own weights' index."""
    kernel = np.asarray(layer.kernel.get_value())
    if kind in ("conv", "transposed"):
        make = reference.conv_problem if kind == "conv" else reference.transposed_problem
        votes, out, places = make(poses, kernel, (1, 2), "SAME")
        own = {pair: np.ravel_multi_index(place[2:5], (2, 3, 2)) for pair, place in places.items()}
    else:
        votes, out, places, own = {}, (), {}, {}
        for *cell, b, c in np.ndindex(*GRIDS[kind], 2, 3):
            pair, vote = ((*cell, b), ((), c)), poses[*cell, b] @ kernel[b, c]
            if kind == "class":
                vote[:, -1] += (np.array(cell) + 0.5) / GRIDS[kind]
            votes[pair], places[pair], own[pair] = vote.ravel(), (*cell, b, c), b
    return {pair: vote for pair, vote in votes.items() if mask[pair[0]]}, out, places, own


def expected(kind, rule, params, votes, own, poses, activations):
    children, uniform = (
        reference.children_by_parent(votes),
        reference.softmax(dict.fromkeys(votes, 0)),
    )
    mass = {j: sum(uniform[i, j] for i in children[j]) for j in children}

    def scale(j):
        count = len(children[j])
        return {"dense": 1, "class": 2 / count}.get(kind, count / 3 / mass[j])

    match rule:
        case nn.UniformRouting():
            return reference.dynamic(votes, 1, scale=scale)
        case nn.DynamicRouting():
            return reference.dynamic(votes, bias=params["bias"], scale=scale)
        case nn.EMRouting():
            lambdas = np.linspace(0, 4, rule.iterations + 1)[1:]
            options = {"lambdas": lambdas, "floor": 1, "damped": rule.damped is not False}
            return reference.em(votes, activations, **params, **options, unit=lambda j: 4 * mass[j])
        case nn.SelfAttentionRouting():
            prior = {(i, j): params["prior"][j[1], own[i, j]] for i, j in votes}
            return reference.self_attention(votes, prior, scale)
        case nn.InvertedAttentionRouting():
            return reference.inverted_attention(votes, **params)
        case nn.HeinsenRouting():
            bias, *betas = (
                {(i, j): params[name][j[1], ..., own[i, j]] for i, j in votes}
                for name in ("bias", "beta_use", "beta_ignore")
            )
            votes = {pair: vote + bias[pair] for pair, vote in votes.items()}
            return reference.heinsen(votes, activations, *betas, floor=1)
        case nn.SelfRouting():
            kernel, bias = params["kernel"], params["bias"]
            logits = {
                (i, j): poses[i].ravel() @ kernel[j[1], :, own[i, j]] + bias[j[1], own[i, j]]
                for i, j in votes
            }
            return reference.self_routing(votes, activations, logits)
    extras = {}
    means, parents, couplings = reference.variational_bayes(
        votes, activations, **params, extras=extras
    )
    for j, logit in extras["logits"].items():
        peers = [x for k, x in extras["logits"].items() if k[0] == j[0]]
        parents[j] = expit((logit - np.mean(peers)) / np.sqrt(np.var(peers) + 0.01))
    return means, parents, couplings


def masked_children(kind, batch=3):
    children = random_capsules(batch, *GRIDS[kind], 2)
    mask = np.ones(children.activations.shape, bool)
    mask.reshape(batch, -1)[1:, 1::3] = False
    children.poses[~mask], children.activations[~mask] = np.nan, np.nan
    return children, mask


def assert_matches_numpy(rule, kind):
    layer, (children, mask) = make_layer(kind, rule), masked_children(kind)
    with chunking(1):
        parents, couplings = jax.device_get(layer(children, mask=mask, return_couplings=True))
    params = {name: np.asarray(x.get_value()) for name, x in layer.routing_params.items()}
    for n, activations in enumerate(children.activations):
        poses = prepared(rule, children.poses[n], activations)
        votes, out, places, own = problem(kind, layer, poses, mask[n])
        want = expected(kind, rule, params, votes, own, poses, activations)
        assert_close(
            parents.poses[n], reference.as_array(want[0], out).reshape(*out, 3, 2, 2), 1e-8
        )
        assert_close(parents.activations[n], reference.as_array(want[1], out), 1e-8)
        assert_close(
            couplings[n], reference.couplings_array(want[2], places, couplings[n].shape), 1e-8
        )


@pytest.mark.parametrize("kind", whole_except(GRIDS, "conv", "class"))
def test_chunked_and_masked_layer_matches_numpy(rule, kind, float64):
    assert_matches_numpy(rule, kind)


@pytest.mark.parametrize("options", [{"damped": False}, {"iterations": 2}, {"iterations": 7}])
def test_em_matches_numpy_undamped_and_at_other_lengths(options, float64):
    assert_matches_numpy(nn.EMRouting(**options), "conv")


def test_extremes_stay_finite(rule):
    """Zero, identical and huge poses, no activation, and no real child: one example each."""
    poses, activations = random_capsules(5, 2, 3, 2)
    poses[0], poses[1], poses[2], activations[3] = 0, 1, 1e4 * poses[2], 0
    mask = np.broadcast_to(np.arange(5)[:, None, None] < 4, (5, 2, 3))
    function = jax.value_and_grad(lambda layer, x: weigh(layer(x, mask=mask)), (0, 1))
    assert_finite(jax.jit(function)(make_layer("class", rule), nn.Capsules(poses, activations)))


@pytest.mark.parametrize("kind", ["dense", "conv"])
def test_signal_survives_five_layers(rule, kind):
    options = {"pose_shape": (1, 8), "routing": rule}
    if kind == "dense":
        layers = build(lambda r: [nn.DenseCapsules(16, 16, **options, rngs=r) for _ in range(5)])
    else:
        layers = build(
            lambda r: [
                nn.ConvCapsules(4, 4, 3, padding="SAME", **options, rngs=r) for _ in range(5)
            ]
        )
    shape = (4, 16) if kind == "dense" else (4, 12, 4)
    poses = squash(0.5 * random_capsules(*shape, pose_shape=(1, 8)).poses)
    capsules = nn.Capsules(poses, capsule_length(poses, axis=(-2, -1)))
    for layer in layers:
        capsules = layer(capsules)
        # Self-routing's activations are shares of 1, so their size is that of a coupling.
        floor = 0.05 if isinstance(rule, nn.SelfRouting) else 0.1
        assert floor < capsules.activations.mean() < 0.99
        assert capsule_length(capsules.poses, axis=(-2, -1)).mean() > 0.01
        assert capsules.poses.std(0).mean() > 1e-3  # The input still matters.
