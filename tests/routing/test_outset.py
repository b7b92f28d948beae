"""What a caller may say of the parents: their mask, their first poses and the first logits."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import capsjax
from capsjax import nn
from tests.helpers import RULES, assert_close, assert_finite, random_capsules, rule_name, weigh
from tests.kernels.cases import Case
from tests.routing.test_rules import OUTPUT_AXES, REFERENCES, Rule, take

RANDOM = np.random.default_rng(0)
VOTES = RANDOM.standard_normal((2, 19, 3, 4), np.float32)
LOGITS = RANDOM.standard_normal((2, 19, 3), np.float32)
PARENTS = np.array([[True, False, True], [False] * 3])


@pytest.mark.parametrize("name", REFERENCES)
def test_a_masked_parent_equals_a_removed_one(name):
    rule = Rule(name)
    inputs = rule.inputs()
    options = {"iterations": 2} if "iterations" in rule.parameters else {}
    expected = rule(take(inputs, rule.axes, "j", [0, 2]), **options)
    inputs["votes"][:, :, 1] = np.nan

    def function(inputs):
        results = rule.function(**inputs, parent_mask=PARENTS, **options)
        return weigh(results), results._asdict()

    grads, found = jax.jit(jax.grad(function, has_aux=True))(inputs)
    assert_finite(grads)
    assert not any(np.any(x[1]) for x in found.values())
    found = {key: found[key] for key in OUTPUT_AXES}
    assert not any(x.any() for x in take(found, OUTPUT_AXES, "j", 1).values())
    real = take(found, OUTPUT_AXES, "j", [0, 2])
    assert_close(*(take(x, OUTPUT_AXES, "b", 0) for x in (real, expected)), 1e-4)


@pytest.mark.parametrize(
    "case",
    [Case("em", "class", (4,), masked=True), Case("leaky", "dense", types=5, pose=(1, 9, 7))],
    ids=str,
)
def test_a_layer_with_a_masked_parent_has_the_smaller_layers_gradient(case):
    layer, (children, mask) = case.layer(), case.inputs()
    smaller = dataclasses.replace(case, parents=2).layer()
    smaller.kernel.set_value(layer.kernel.get_value()[:, ::2])
    for name, param in smaller.routing_params.items():
        param.set_value(layer.routing_params[name].get_value()[::2])

    def masked(children):
        return weigh([x[:, ::2] for x in layer(children, mask=mask, parent_mask=PARENTS[0])])

    expected = jax.value_and_grad(lambda x: weigh(smaller(x, mask=mask)))(children)
    assert_close(jax.value_and_grad(masked)(children), expected, 1e-4)


def test_a_convolution_masks_a_parent_type_at_every_position():
    children, beta = random_capsules(2, 5, 2), np.zeros(3)
    kernel = RANDOM.standard_normal((2, 2, 3, 3, 3))
    found = capsjax.conv_em_routing(*children, kernel, beta, beta, parent_mask=PARENTS[0])
    expected = capsjax.conv_em_routing(*children, kernel[:, :, ::2], beta[:2], beta[:2])
    assert_close([x[:, :, ::2] for x in found[:4]], list(expected[:4]), 1e-3)
    assert not found.activations[:, :, 1].any()


def by_hand(votes, logits, mask, leaky=False, stop_gradient=False):
    votes = jnp.where(mask[..., None, None], votes, 0)
    logits = jnp.where(mask[..., None], logits, 0)
    for _ in range(3):
        weights = jnp.exp(jax.lax.stop_gradient(logits) if stop_gradient else logits)
        couplings = mask[..., None] * weights / (weights.sum(-1, keepdims=True) + leaky)
        poses = capsjax.squash((couplings[..., None] * votes).sum(1))
        logits += (votes * poses[:, None]).sum(-1)
    return poses, couplings


@pytest.mark.parametrize("implementation", ["auto", "jax"])
@pytest.mark.parametrize(
    ("parents", "options"), [(1, {}), (3, {"leaky": True}), (1, {"stop_gradient": True})]
)
def test_first_logits(parents, options, implementation):
    mask = np.tile(np.arange(19) % 5 > 0, (2, 1))
    args = VOTES[:, :, :parents], np.where(mask[..., None], LOGITS, np.nan)

    def ours(votes, logits):
        return weigh(capsjax.dynamic_routing(votes, logits=logits, mask=mask, **options)[::2])

    expected = jax.jit(jax.value_and_grad(lambda *x: weigh(by_hand(*x, mask, **options)), (0, 1)))
    with capsjax.implementation(implementation):
        assert_close(jax.jit(jax.value_and_grad(ours, (0, 1)))(*args), expected(*args), 1e-4)


@pytest.mark.parametrize("implementation", ["auto", "jax"])
def test_shared_votes_are_not_copied(implementation):
    gradient = jax.jit(jax.grad(lambda *x: capsjax.dynamic_routing(x[0], logits=x[1]).poses.sum()))
    with capsjax.implementation(implementation):
        compiled = gradient.lower(np.ones((4, 50, 1, 256)), np.ones((4, 50, 32))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 50 * 32 * 256 * 4 / 2


ITERATING = [
    nn.DynamicRouting(),
    nn.EMRouting(inverse_temperature=1.0),
    nn.VariationalBayesRouting(),
    nn.InvertedAttentionRouting(),
    nn.HeinsenRouting(),
]


@pytest.mark.parametrize("rule", ITERATING, ids=rule_name)
def test_starting_from_the_first_iterations_poses_saves_that_iteration(rule):
    def route(iterations, **options):
        return capsjax.route(dataclasses.replace(rule, iterations=iterations), VOTES, **options)

    assert_close(route(2, start=route(1).poses), route(3), 2e-4)


@pytest.mark.parametrize("options", [{}, {"padding": "CAUSAL"}, {"sum_window": True}])
def test_a_convolutional_layer_starts_from_given_poses(options):
    once, twice = (
        nn.ConvCapsules(2, 3, 2, pose_shape=(2, 3), routing=rule, **options, rngs=nnx.Rngs(0))
        for rule in (nn.DynamicRouting(iterations=1), nn.DynamicRouting(iterations=2))
    )
    children = random_capsules(2, 5, 2)
    assert_close(once(children, start=once(children).poses), twice(children), 1e-4)


def test_slots_that_share_their_votes_are_parted_by_their_start():
    points = np.float32([[3, 0], [3.2, 0], [-3, 1], [-3, 1.2]])[:, None]
    slots = capsjax.route(
        nn.EMRouting(iterations=20, damped=False), points, start=np.float32([[1, 0], [-1, 0]])
    )
    assert_close(slots.poses, np.float32([[3.1, 0], [-3, 1.1]]), 0.05)


@pytest.mark.parametrize("rule", [x for x in RULES if not hasattr(x, "iterations")], ids=rule_name)
def test_a_rule_that_would_ignore_start_refuses_it(rule):
    with pytest.raises(ValueError, match=f"{rule_name(rule)} does not"):
        capsjax.route(rule, VOTES, start=VOTES[:, 0])


def test_route_is_the_rules_function_under_any_leading_axes():
    votes, bias = VOTES.reshape(2, 1, 1, 19, 3, 4), VOTES[0, 0]
    found = capsjax.route(nn.DynamicRouting(), votes, params={"bias": bias})
    assert_close(found, capsjax.dynamic_routing(votes, bias=bias))


@dataclasses.dataclass(frozen=True)
class Nested(nn.Routing):
    def init(self, key, shape):
        return {"gate": {"scale": jnp.full((1, 1, 1), 2.0)}, "offsets": [jnp.ones(()), None]}

    def route(self, votes, params):
        poses = votes.weighted_sum(votes.uniform()) * params["gate"]["scale"] + params["offsets"][0]
        return poses, jax.nn.sigmoid(poses.sum(-1)), votes.uniform()


def test_a_rules_parameters_may_be_any_tree():
    assert_close(capsjax.route(Nested(), VOTES).poses, 2 * VOTES.sum(1) / 3 + 1)
    layer = nn.DenseCapsules(4, 2, pose_shape=(2, 3), routing=Nested(), rngs=nnx.Rngs(0))
    grads = nnx.grad(lambda layer: layer(random_capsules(4)).poses.sum())(layer)
    assert grads["routing_params"]["offsets.0"][...] == 12


@pytest.mark.parametrize("name", ["parent_mask", "start", "logits"])
def test_a_wrong_shape_is_named(name):
    with pytest.raises(ValueError, match=rf"Expected {name} .* received \(5, 5\)"):
        capsjax.dynamic_routing(VOTES, **{name: np.ones((5, 5))})
