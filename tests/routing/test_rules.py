"""One suite for the pure function of every rule."""

import functools
import inspect
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import capsjax
from capsjax.routing import _given
from tests import reference
from tests.helpers import assert_close, assert_finite, assert_gradient_matches_differences, weigh

# The axes of every argument: batch, children, parents, dim and a child's entries.
AXES = {
    "votes": "bijd",
    "activations": "bi",
    "poses": "bie",
    "beta_u": "j",
    "beta_a": "j",
    "prior": "ij",
    "beta_use": "ij",
    "beta_ignore": "ij",
    "kernel": "iej",
    "scale": "d",
    "offset": "d",
    "readout": "d",
}
OUTPUT_AXES = {"poses": "bjd", "activations": "bj", "couplings": "bij"}


def _self_reference(votes, x):
    logits = {
        (i, j): x["poses"][i] @ x["kernel"][i, :, j[1]] + x["bias"][i, j[1]] for i, j in votes
    }
    return reference.self_routing(votes, x["activations"], logits)


REFERENCES = {
    "uniform_routing": lambda votes, x: reference.dynamic(votes, 1),
    "dynamic_routing": lambda votes, x: reference.dynamic(votes, bias=x["bias"]),
    "em_routing": lambda votes, x: reference.em(votes, x["activations"], x["beta_u"], x["beta_a"]),
    "variational_bayes_routing": lambda votes, x: reference.variational_bayes(
        votes, x["activations"], x["beta_u"], x["beta_a"]
    ),
    "self_attention_routing": lambda votes, x: reference.self_attention(
        votes, {(i, j): x["prior"][i, j[1]] for i, j in votes}
    ),
    "inverted_attention_routing": lambda votes, x: reference.inverted_attention(
        votes, x["scale"], x["offset"], x["readout"]
    ),
    "self_routing": _self_reference,
    "heinsen_routing": lambda votes, x: reference.heinsen(
        votes,
        x["activations"],
        *({(i, j): x[name][i, j[1]] for i, j in votes} for name in ("beta_use", "beta_ignore")),
    ),
}


class Rule:
    def __init__(self, name):
        self.name, self.function = name, getattr(capsjax, name)
        self.parameters = inspect.signature(self.function).parameters
        axes = AXES | {"bias": "ij" if name == "self_routing" else "jd"}
        self.axes = {key: value for key, value in axes.items() if key in self.parameters}

    def __call__(self, inputs, **options):
        result = self.function(**inputs, **options)
        return {key: getattr(result, key) for key in OUTPUT_AXES}

    def inputs(self, seed=0, **sizes):
        sizes, random = (
            {"b": 2, "i": 7, "j": 3, "d": 4, "e": 5} | sizes,
            np.random.default_rng(seed),
        )
        inputs = {k: random.standard_normal([sizes[a] for a in v]) for k, v in self.axes.items()}
        if "activations" in inputs:
            inputs["activations"] = random.uniform(0.1, 1, inputs["activations"].shape)
        return inputs


def take(arrays, axes, axis, index):
    """Index one named axis wherever it occurs."""
    return {
        key: np.take(np.asarray(x), index, axes[key].index(axis)) if axis in axes[key] else x
        for key, x in arrays.items()
    }


@pytest.fixture(params=REFERENCES, scope="module")
def rule(request):
    return Rule(request.param)


@pytest.mark.parametrize("double", [True, False])
def test_matches_numpy(rule, double):
    inputs = rule.inputs()
    with jax.enable_x64(double):
        result = jax.device_get(rule(inputs))
    for b in range(2):
        example = take(inputs, rule.axes, "b", b)
        poses, activations, couplings = REFERENCES[rule.name](
            reference.dense_problem(example["votes"]), example
        )
        expected = {
            "poses": reference.as_array(poses),
            "activations": reference.as_array(activations),
            "couplings": np.reshape(list(couplings.values()), (7, 3)),
        }
        assert_close(take(result, OUTPUT_AXES, "b", b), expected, 1e-10 if double else 1e-4)


def test_gradients_match_finite_differences(rule, float64):
    assert_gradient_matches_differences(lambda x: weigh(rule(x)), [rule.inputs()])


def test_forward_mode_and_second_derivatives(rule, float64):
    inputs, direction = rule.inputs(), rule.inputs(1)["votes"]
    options = {"iterations": 2} if "iterations" in rule.parameters else {}

    def slope(votes):
        def function(votes):
            return weigh(rule(inputs | {"votes": votes}, **options))

        return jax.jvp(function, (votes,), (direction,))[1]

    assert_gradient_matches_differences(slope, [inputs["votes"]])


@given(seed=st.integers(0, 2**32 - 1), size=st.sampled_from([0.01, 1, 30]))
def test_couplings_sum_to_one(rule, seed, size):
    inputs = rule.inputs(seed)
    couplings = np.asarray(rule(inputs | {"votes": size * inputs["votes"]})["couplings"])
    assert_close(couplings.sum(-1), np.ones((2, 7)))


@given(seed=st.integers(0, 2**32 - 1), axis=st.sampled_from("ijb"), data=st.data())
def test_permuting_children_parents_or_examples_permutes_the_output(rule, seed, axis, data):
    order = data.draw(st.permutations(range({"b": 2, "i": 7, "j": 3}[axis])))
    inputs = rule.inputs(seed)
    with jax.enable_x64(True):
        permuted = rule(take(inputs, rule.axes, axis, order))
        assert_close(permuted, take(rule(inputs), OUTPUT_AXES, axis, order), 1e-8)


@given(seed=st.integers(0, 2**32 - 1))
def test_an_example_is_independent_of_its_batch(rule, seed):
    inputs = rule.inputs(seed)
    with jax.enable_x64(True):
        alone = rule(take(inputs, rule.axes, "b", 1))
        assert_close(alone, take(rule(inputs), OUTPUT_AXES, "b", 1), 1e-8)


@pytest.mark.parametrize("filling", [1e3, np.nan])
def test_masked_equals_removed(rule, filling):
    inputs, mask = rule.inputs(), np.tile(np.arange(7) < 3, (2, 1))
    expected = rule(take(inputs, rule.axes, "i", range(3)))
    for key in inputs.keys() & {"votes", "activations", "poses"}:
        inputs[key][~mask] = filling
    result = rule(inputs, mask=mask)
    assert_close(take(result, OUTPUT_AXES, "i", range(3)), expected, 1e-4)
    assert not np.asarray(result["couplings"])[~mask].any()
    grads = value_and_gradient(rule)(inputs, mask)[1]
    assert_finite(grads)
    assert not np.asarray(grads["votes"])[~mask].any()


@functools.cache
def value_and_gradient(rule):
    return jax.jit(jax.value_and_grad(lambda x, mask: weigh(rule(x, mask=mask))))


@pytest.mark.parametrize(
    "case", ["identical", "zero", "huge", "limit", "tiny", "inactive", "all masked"]
)
def test_extremes_stay_finite(rule, case):
    inputs, mask = rule.inputs(), np.full((2, 7), case != "all masked")
    inputs["votes"] *= {"identical": 0, "zero": 0, "huge": 1e4, "limit": 1e9, "tiny": 1e-20}.get(
        case, 1
    )
    inputs["votes"] += case == "identical"
    if case == "inactive" and "activations" in inputs:
        inputs["activations"] *= 0
    assert_finite(value_and_gradient(rule)(inputs, mask))


@pytest.mark.parametrize("name", ["em_routing", "variational_bayes_routing", "self_routing"])
def test_an_inactive_child_equals_no_child(name):
    rule = Rule(name)
    inputs = rule.inputs()
    inputs["activations"][:, 3:] = 0
    expected = rule(take(inputs, rule.axes, "i", range(3)))
    assert_close(take(rule(inputs), OUTPUT_AXES, "i", range(3)), expected, 1e-4)


@pytest.mark.parametrize("name", [x for x in REFERENCES if "iterations" in Rule(x).parameters])
class TestIterations:
    def test_stop_gradient_changes_the_gradient_alone(self, name):
        rule = Rule(name)

        @jax.jit
        @jax.value_and_grad
        def stopped(inputs):
            return weigh(rule(inputs, stop_gradient=True))

        value, grads = stopped(rule.inputs())
        full_value, full_grads = value_and_gradient(rule)(rule.inputs(), None)
        assert_close(value, full_value, 1e-4)
        assert np.abs(grads["votes"]).max() > 1e-3
        assert np.abs(grads["votes"] - full_grads["votes"]).max() > 1e-2

    @pytest.mark.parametrize("iterations", [0, -1, 1.5])
    def test_needs_a_positive_count(self, name, iterations):
        with pytest.raises(ValueError, match="iterations must be an integer of at least 1"):
            Rule(name)(Rule(name).inputs(), iterations=iterations)


def test_half_precision_is_widened(rule):
    inputs = jax.tree.map(lambda x: x.astype(jnp.bfloat16), rule.inputs())
    result = rule(inputs)
    chex.assert_type(list(result.values()), jnp.float32)
    assert_close(result, rule(jax.tree.map(lambda x: x.astype(np.float32), inputs)), 1e-4)


def test_does_not_retrace(rule):
    """New values of every argument reuse the program; a new shape shows that traces are counted."""
    traces, check = [], _given.check_rank
    with mock.patch.object(_given, "check_rank", lambda *args: traces.append(check(*args))):
        counts = []
        for seed, children in ((0, 11), (1, 11), (0, 12)):
            rule.function.trace(**rule.inputs(seed, i=children))
            counts.append(len(traces))
    assert 0 < counts[0] == counts[1] < counts[2]


def test_strict_promotion(rule):
    inputs = jax.tree.map(np.float32, rule.inputs())
    function = jax.jit(jax.grad(lambda x, mask: rule(x, mask=mask)["poses"].sum()))
    for name in ("auto", "jax"):
        with jax.numpy_dtype_promotion("strict"), capsjax.implementation(name):
            lowered = function.lower(inputs, np.ones((2, 7), bool))
        assert lowered.out_info["votes"].dtype == np.float32


def test_an_export_takes_any_number_of_children(rule):
    sizes = {"b": 2, "i": jax.export.symbolic_shape("i")[0], "j": 3, "d": 4, "e": 5}
    shapes = {
        key: jax.ShapeDtypeStruct([sizes[a] for a in axes], np.float32)
        for key, axes in rule.axes.items()
    }
    stored = jax.export.export(jax.jit(rule.function))(**shapes).serialize()
    inputs = jax.tree.map(np.float32, rule.inputs())
    found = jax.export.deserialize(stored).call(**inputs)
    assert_close({key: getattr(found, key) for key in OUTPUT_AXES}, rule(inputs), 1e-4)


def test_wrong_shapes_are_named(rule):
    inputs = rule.inputs()
    with pytest.raises(ValueError, match=r"Expected votes .* received \(3, 4\)"):
        rule(inputs | {"votes": np.ones((3, 4))})
    with pytest.raises(ValueError, match=r"Expected mask .* \(2, 7\), but received \(2, 3\)"):
        rule(inputs, mask=np.ones((2, 3), bool))
    for key in inputs.keys() - {"votes"}:
        with pytest.raises(ValueError, match=rf"Expected {key} .* received \(9, 9, 9\)"):
            rule(inputs | {key: np.ones((9, 9, 9))})


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_every_rule_gives_the_same_in_every_variant(self):
        for rule in map(Rule, REFERENCES):
            inputs = rule.inputs()
            assert_close(self.variant(lambda x, rule=rule: rule(x))(inputs), rule(inputs), 1e-4)
