import dataclasses
import itertools

import jax
import jax.numpy as jnp
import pytest

from capsjax import nn, testing
from tests.helpers import RULES, rule_name, whole_except


@pytest.mark.parametrize("rule", whole_except(RULES, *RULES[1:3]), ids=rule_name)
def test_the_built_in_rules_pass(rule):
    testing.check_routing(rule)


@dataclasses.dataclass(frozen=True)
class Faulty(nn.Routing):
    fault: str
    leaky: bool = False
    stop_gradient: bool = False

    def route(self, votes, params):
        logits = votes.values.sum(-2)
        couplings = votes.softmax(logits, leaky=self.fault == "leak")
        match self.fault:
            case "axis":
                couplings = jax.nn.softmax(logits, -1)
            case "windows":
                couplings = jax.nn.softmax(logits, -2) * votes.mask
            case "stopped":
                couplings = jax.lax.stop_gradient(couplings)
        poses = votes.weighted_sum(couplings)
        match self.fault:
            case "first":
                poses += votes.values[..., 0]
            case "mean":
                poses += votes.values.mean(-1)
            case "norm":
                poses += jnp.linalg.norm(poses, axis=-1, keepdims=True)
            case "branch" if poses.sum() > 0:
                poses = -poses
            case "counter":
                poses += next(COUNTER)
            case "parents":
                poses -= poses.mean(-2, keepdims=True)
            case "start" if votes.start is not None:
                poses += 0 * votes.start
            case "zeros":
                poses *= 0
            case "inactive":
                return poses, 0 * poses[..., 0], couplings
            case "six entries":
                poses = poses @ jnp.eye(6)
            case "logits":
                return poses, poses.sum(-1), couplings
        return poses, jax.nn.sigmoid(poses.sum(-1)), couplings

    def prepare(self, poses, activations):
        return poses - poses.mean(0, keepdims=True) if self.fault == "batch" else poses


COUNTER = itertools.count()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("axis", 'couplings sum to 1".*softmax over the children'),
        ("leak", "couplings sum to 1.*leaky = True"),
        ("windows", r"overlapping windows.*jax\.nn\.softmax.*\nThe sums run from 2 to 3"),
        ("zeros", "depend on the votes.*\nOther children give the same poses"),
        ("inactive", "depend on the votes.*\nEvery activation is 0"),
        ("six entries", "it raised TypeError"),
        ("first", "the order of the children"),
        ("batch", "batch mates"),
        ("mean", "masked equals removed"),
        ("parents", r"a masked parent equals.*votes\.parent_mask"),
        ("start", "start moves the parents"),
        ("logits", "activations lie between 0 and 1"),
        ("norm", "finite on zeros"),
        ("stopped", "finite differences"),
        ("branch", "jitted equals eager"),
        ("counter", "jitted equals eager"),
    ],
)
def test_a_fault_is_named(fault, message):
    with pytest.raises(AssertionError, match=f"Faulty fails .*{message}"):
        testing.check_routing(Faulty(fault))


def test_a_rule_may_need_poses_of_one_shape():
    testing.check_routing(Faulty("six entries"), pose_shape=(2, 3))


def test_a_rule_may_say_that_it_leaks():
    testing.check_routing(Faulty("leak", leaky=True))


def test_a_rule_that_is_no_value_would_retrace():
    class Plain(nn.Routing):
        route = Faulty.route

    for rule in (Plain(), Faulty(["unhashable"])):
        with pytest.raises(AssertionError, match=r"no retracing.*frozen dataclass"):
            testing.check_routing(rule)
