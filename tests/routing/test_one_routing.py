"""The functions, `route` and the layers are one routing, which ignores no argument."""

import dataclasses
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import capsjax
from capsjax import nn, routing
from tests import reference
from tests.helpers import assert_close, assert_finite, random_capsules, run_python, weigh
from tests.routing.test_rules import REFERENCES, Rule

RANDOM = np.random.default_rng(0)
VOTES = RANDOM.standard_normal((2, 7, 3, 4), np.float32)
KINDS = {f"{name.replace('-', '_')}_routing": kind for name, kind in routing.RULES.items()}
# The arguments that a function takes with the children first, and a rule with the parents first.
TRANSPOSED = {"prior", "beta_use", "beta_ignore", "kernel"}


def as_params(name, inputs):
    """A function's arguments as its rule's parameters."""
    params = {
        key: x.T if key in TRANSPOSED or name == "self_routing" else x
        for key, x in inputs.items()
        if key not in ("votes", "activations", "poses")
    }
    if name == "heinsen_routing":
        params["bias"] = np.zeros((3, 4, 7))
    return params


def by_route(rule, name, inputs):
    return capsjax.route(
        rule,
        inputs["votes"],
        inputs.get("activations"),
        params=as_params(name, inputs),
        child_poses=inputs.get("poses"),
    )


def three(result):
    return result.poses, result.activations, result.couplings


@pytest.mark.parametrize("name", REFERENCES)
def test_the_papers_rule_is_the_function_on_votes_and_in_a_layer(name):
    function, rule = Rule(name), KINDS[name].paper()
    inputs = function.inputs()
    if name == "dynamic_routing":
        del inputs["bias"]
    poses = inputs.get("poses", RANDOM.standard_normal((2, 7, 5)))
    kernel = RANDOM.standard_normal((7, 3, 5, 4)) / 2
    inputs["votes"] = np.einsum("biq,ijqr->bijr", poses, kernel)
    expected = three(function.function(**inputs))
    assert_close(three(by_route(rule, name, inputs)), expected, 1e-4)

    children = capsjax.Capsules(poses[:, :, None], inputs.get("activations", np.full((2, 7), 0.3)))
    parents, couplings = capsjax.route_dense(
        rule, children, kernel, as_params(name, inputs), return_couplings=True
    )
    assert_close((parents.poses[:, :, 0], parents.activations, couplings), expected, 1e-3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("em_routing", {"normalize": True, "variance_floor": 1.0}),
        ("variational_bayes_routing", {"normalize": True}),
        ("heinsen_routing", {"variance_floor": 1.0}),
        ("dynamic_routing", {}),
    ],
)
def test_a_function_gives_its_layers_behaviour(name, options):
    function = Rule(name)
    inputs = function.inputs()
    expected = by_route(KINDS[name](), name, inputs)
    assert_close(three(function.function(**inputs, **options)), three(expected))


def test_route_adds_nothing_that_nobody_gave():
    for rule, function in (
        (nn.DynamicRouting(), capsjax.dynamic_routing),
        (nn.InvertedAttentionRouting(), capsjax.inverted_attention_routing),
    ):
        assert_close(capsjax.route(rule, VOTES), function(VOTES))
    poses, activations, _ = capsjax.inverted_attention_routing(VOTES)
    assert_close(activations, jax.nn.sigmoid(poses[..., 0]))


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        (nn.DynamicRouting(), {"activations": np.ones((2, 7))}, "does not read votes.activations"),
        (nn.EMRouting(), {"key": jax.random.key(0)}, "does not read votes.key"),
        (nn.EMRouting(), {"child_poses": np.ones((2, 7, 4))}, "does not read votes.child_poses"),
        (nn.DynamicRouting(), {"params": {"bais": np.ones((3, 4))}}, r"{'bias': \(3, 4\)}.*bais"),
        (nn.DynamicRouting(), {"params": {"bias": np.ones(4)}}, r"received {'bias': \(4,\)}"),
        (nn.UniformRouting(), {"params": {"bias": np.ones(4)}}, "names and shapes {}"),
        (nn.EMRouting(), {"mask": np.zeros((2, 7))}, "mask as booleans.*received float32"),
        (nn.EMRouting(), {"parent_mask": np.zeros(3)}, "parent_mask as booleans"),
        (nn.EMRouting(), {"pair_mask": np.ones((3, 7), bool)}, r"\(2, 7, 3\), but received"),
    ],
)
def test_what_would_be_ignored_or_misread_is_refused(rule, options, message):
    with pytest.raises(ValueError, match=message):
        capsjax.route(rule, VOTES, **options)


@pytest.mark.parametrize("name", REFERENCES)
def test_a_masked_pair_equals_a_removed_one(name):
    function = Rule(name)
    inputs = function.inputs()
    pair_mask = np.arange(21).reshape(7, 3) % 4 > 0
    pair_mask[5] = False
    inputs["votes"][:, ~pair_mask] = np.nan

    def loss(inputs):
        results = function(inputs, pair_mask=pair_mask)
        return weigh(results), results

    grads, found = jax.jit(jax.grad(loss, has_aux=True))(inputs)
    assert_finite(grads)
    example = {key: x[1] if "b" in function.axes[key] else x for key, x in inputs.items()}
    votes = reference.dense_problem(example["votes"])
    votes = {(i, j): vote for (i, j), vote in votes.items() if pair_mask[i, j[1]]}
    poses, activations, couplings = REFERENCES[name](votes, example)
    assert_close(found["poses"][1], reference.as_array(poses), 1e-4)
    assert_close(found["activations"][1], reference.as_array(activations), 1e-4)
    places = {(i, j): (i, j[1]) for i, j in votes}
    assert_close(found["couplings"][1], reference.couplings_array(couplings, places, (7, 3)), 1e-4)


@pytest.mark.parametrize("implementation", ["auto", "jax"])
def test_a_child_whose_logits_are_all_minus_infinity_is_masked(implementation):
    logits, mask = RANDOM.standard_normal((2, 7, 3), np.float32), np.arange(7) != 2
    with capsjax.implementation(implementation):
        expected = capsjax.dynamic_routing(VOTES, logits=logits, mask=mask)
        logits[:, 2] = -np.inf
        assert_close(capsjax.dynamic_routing(VOTES, logits=logits), expected)


def test_a_nan_under_debug_nans_is_a_floating_point_error():
    votes, beta = VOTES.copy(), np.zeros(3)
    votes[0, 0, 0, 0] = np.inf
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        capsjax.em_routing(votes, np.ones((2, 7)), beta, beta)


@dataclasses.dataclass(frozen=True)
class Noisy(nn.Routing):
    def route(self, votes, params):
        logits = jax.random.normal(votes.key, votes.values[..., 0, :].shape)
        couplings = votes.softmax(logits)
        poses = votes.weighted_sum(couplings)
        return poses, jax.nn.sigmoid(poses[..., 0]), couplings, {"mass": couplings.sum(-1)}


@pytest.mark.parametrize("options", [{}, {"compete": False}])
def test_a_rule_of_ones_own_takes_a_key_and_returns_extras(options):
    layer = nn.ConvCapsules(
        2, 3, 2, pose_shape=(2, 3), routing=Noisy(), **options, rngs=nnx.Rngs(0)
    )
    twins = jax.tree.map(lambda x: np.stack([x, x]), random_capsules(4, 2))
    first, again, other = (
        layer(twins, key=jax.random.key(seed), return_all=True)[1] for seed in (0, 0, 1)
    )
    assert_close(first, again, 0)
    assert_close(first["mass"], first["couplings"].sum((2, 3)))
    assert np.abs(first["mass"] - other["mass"]).min() > 0
    assert np.abs(first["mass"][0] - first["mass"][1]).min() > 0


def test_a_layer_returns_all_that_its_rule_found():
    layer = nn.ConvCapsules(2, 3, 2, pose_shape=(2, 3), rngs=nnx.Rngs(0))
    children = random_capsules(2, 4, 2)
    _, found = layer(children, return_all=True)
    options = {"normalize": True, "variance_floor": 1.0}
    expected = capsjax.conv_em_routing(*children, layer.kernel[...], **layer.params, **options)
    variances = expected.variances.reshape(2, 3, 3, 6)
    assert_close(
        found, {"couplings": expected.couplings, "logits": expected.logits, "variances": variances}
    )


@pytest.mark.parametrize("implementation", ["auto", "jax"])
def test_at_most_eight_calls_lie_between_a_layer_and_its_rule(implementation):
    package, depths = str(Path(capsjax.__file__).parent), []

    @dataclasses.dataclass(frozen=True)
    class Counting(nn.DynamicRouting):
        def route(self, votes, params):
            frames = traceback.extract_stack()
            depths.append(sum(x.filename.startswith(package) for x in frames) - 1)
            return super().route(votes, params)

    options = {"pose_shape": (2, 3), "routing": Counting(), "rngs": nnx.Rngs(0)}
    for layer in (
        nn.DenseCapsules(2, 3, **options),
        nn.ClassCapsules(2, 3, grid_rank=1, **options),
        nn.ConvCapsules(2, 3, 2, **options),
        nn.ConvTransposeCapsules(2, 3, 2, sum_window=True, **options),
    ):
        with capsjax.implementation(implementation), capsjax.chunking(1):
            jax.eval_shape(layer, random_capsules(3, 40, 2))
    assert len(depths) >= 4 and max(depths) <= 8


def test_the_papers_functions_are_loops():
    beta = jnp.zeros(3)
    with capsjax.implementation("jax"):
        dynamic = capsjax.dynamic_routing.trace(VOTES, iterations=9)
        em = capsjax.em_routing.trace(VOTES, jnp.ones((2, 7)), beta, beta, iterations=9)
    assert all("length=8" in str(x.jaxpr) for x in (dynamic, em))


@pytest.mark.whole
def test_the_layer_functions_need_no_flax():
    code = """
import sys; sys.modules['flax'] = None
import capsjax, numpy as np
children = capsjax.Capsules(np.ones((5, 2, 4, 4)), np.ones((5, 2)))
print(capsjax.route_conv(capsjax.EMRouting(), children, np.ones((3, 2, 6, 4, 4))).poses.shape)
"""
    assert "(3, 6, 4, 4)" in run_python("-c", code)
