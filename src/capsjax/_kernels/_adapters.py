"""Each rule that the native kernel knows, in the kernel's terms."""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._core import Parents, Problem, Votes, capsule_length, exponential_squash
from capsjax._kernels._casting import with_bias
from capsjax._kernels._routing import Results, RuleOptions


@dataclasses.dataclass(frozen=True)
class Adapter(abc.ABC):
    """A built-in rule, or a subclass of one, and its settings as the kernel takes them."""

    rule: Any
    options: RuleOptions

    def scale(self, votes: Votes) -> Array:
        """The one number that the kernel is given for each position."""
        return self.rule._sum_scale(votes)

    def kernel_part(self, problem: Problem) -> Problem:
        """The problem that the kernel solves. `parents` does what is left."""
        return problem

    @abc.abstractmethod
    def pack(self, problem: Problem) -> Array:
        """The rule's parameters as `[iterations, parents, ...]`."""

    @abc.abstractmethod
    def unpack(self, packed: Array) -> dict[str, Array]:
        """Undo `pack`."""

    @abc.abstractmethod
    def parents(self, results: Results, problem: Problem) -> Parents:
        """What the rule returns, from what the kernel does."""

    @abc.abstractmethod
    def results(self, parents: Parents) -> Results:
        """Undo `parents`."""


class _Dynamic(Adapter):
    def pack(self, problem: Problem) -> Array:
        # To the kernel, loading first logits is one more iteration.
        iterations = getattr(self.rule, "iterations", 1) + (self.options.rule == "primed")
        bias = problem.weights.params.get("bias", 0)
        return jnp.broadcast_to(bias, (iterations, problem.parents, problem.dim))

    def unpack(self, packed: Array) -> dict[str, Array]:
        return {"bias": packed[0]}

    def parents(self, results: Results, problem: Problem) -> Parents:
        return Parents(results.poses, capsule_length(results.poses), results.couplings)

    def results(self, parents: Parents) -> Results:
        return Results(parents.poses, None, None, parents.couplings)


class _Gaussians(Adapter):
    def scale(self, votes: Votes) -> Array:
        return jnp.ones(len(votes.values))

    def parents(self, results: Results, problem: Problem) -> Parents:
        extras = {"logits": results.logits, "variances": results.variances}
        return Parents(results.poses, jax.nn.sigmoid(results.logits), results.couplings, extras)

    def results(self, parents: Parents) -> Results:
        extras = parents.extras
        return Results(parents.poses, extras["logits"], extras["variances"], parents.couplings)


class _EM(_Gaussians):
    def scale(self, votes: Votes) -> Array:
        return self.rule._cost_unit(votes)

    def pack(self, problem: Problem) -> Array:
        params = problem.weights.params
        lambdas, floor = self.rule._constants(params)
        each = (params["beta_u"], params["beta_a"], lambdas[:, None], floor)
        shape = (len(lambdas), problem.parents)
        return jnp.stack([jnp.broadcast_to(x, shape).astype(jnp.float32) for x in each], -1)

    def unpack(self, packed: Array) -> dict[str, Array]:
        params = {
            "beta_u": packed[0, :, 0],
            "beta_a": packed[0, :, 1],
            "variance_floor": packed[0, 0, 3],
        }
        is_default = self.options.relative_beta
        return params if is_default else params | {"inverse_temperature": packed[:, 0, 2]}


class _VariationalBayes(_Gaussians):
    def kernel_part(self, problem: Problem) -> Problem:
        return dataclasses.replace(problem, rule=dataclasses.replace(self.rule, normalize=False))

    def pack(self, problem: Problem) -> Array:
        params = problem.weights.params
        margin = params["beta_a"].astype(jnp.float32) - params["beta_u"].astype(jnp.float32)
        return jnp.broadcast_to(margin[:, None], (self.rule.iterations, problem.parents, 1))

    def unpack(self, packed: Array) -> dict[str, Array]:
        return {"beta_a": packed[-1, :, 0], "beta_u": jnp.zeros_like(packed[-1, :, 0])}

    def parents(self, results: Results, problem: Problem) -> Parents:
        logits = self.rule._standardized(results.logits, problem.batch.parent_mask)
        return super().parents(results._replace(logits=logits), problem)


class _Heinsen(_Gaussians):
    def kernel_part(self, problem: Problem) -> Problem:
        bias = problem.weights.params.get("bias")
        return problem if bias is None else with_bias(problem, bias)

    def pack(self, problem: Problem) -> Array:
        params = problem.weights.params
        betas = params["beta_use"], params["beta_ignore"]
        each = [jnp.tile(x.astype(jnp.float32), problem.children // x.shape[-1]) for x in betas]
        floor = jnp.full((problem.parents, 1), self.rule.variance_floor, jnp.float32)
        return jnp.tile(jnp.concatenate([*each, floor], -1), (self.rule.iterations, 1, 1))

    def unpack(self, packed: Array) -> dict[str, Array]:
        use, ignore = jnp.split(packed[0, :, :-1], 2, -1)
        return {"beta_use": use, "beta_ignore": ignore}


class _SelfAttention(Adapter):
    def pack(self, problem: Problem) -> Array:
        # To the kernel, finding the consensus is a first iteration.
        prior = problem.weights.params.get("prior", jnp.zeros((problem.parents, 1)))
        return jnp.tile(prior, (2, 1, problem.children // prior.shape[-1]))

    def unpack(self, packed: Array) -> dict[str, Array]:
        return {"prior": packed[1]}

    def parents(self, results: Results, problem: Problem) -> Parents:
        poses = exponential_squash(results.poses)
        return Parents(poses, capsule_length(poses), results.couplings, {"sums": results.poses})

    def results(self, parents: Parents) -> Results:
        return Results(parents.extras["sums"], None, None, parents.couplings)


def adapter_for(problem: Problem) -> Adapter | str:
    """The adapter for a problem's rule, or why there is none.

    A rule is known by its `route`, so a subclass keeps the kernel unless it has its own.
    """
    rule: Any = problem.rule
    params = problem.weights.params
    match rule.route.__module__, rule.route.__qualname__:
        case "capsjax.routing._dynamic", "UniformRouting.route":
            return _Dynamic(rule, RuleOptions("dynamic"))
        case "capsjax.routing._dynamic", "DynamicRouting.route":
            name = "dynamic" if problem.batch.logits is None else "primed"
            return _Dynamic(
                rule, RuleOptions(name, leaky=rule.leaky, stop_gradient=rule.stop_gradient)
            )
        case "capsjax.routing._self_attention", "SelfAttentionRouting.route":
            return _SelfAttention(rule, RuleOptions("self-attention"))
        case "capsjax.routing._em", "EMRouting.route":
            if jnp.ndim(params.get("variance_floor", 0)):
                return "variance_floor is not one number"
            if problem.in_space:
                return "the poses turn in space, so their rows share variances"
            follows_sizes = rule._lambda_follows_sizes(params)
            options = RuleOptions(
                "em",
                accumulates=rule._is_damped,
                relative_cost=rule.normalize or follows_sizes,
                relative_beta=follows_sizes,
                stop_gradient=rule.stop_gradient,
            )
            return _EM(rule, options)
        case "capsjax.routing._variational", "VariationalBayesRouting.route":
            options = RuleOptions(
                "variational-bayes", accumulates=False, stop_gradient=rule.stop_gradient
            )
            return _VariationalBayes(rule, options)
        case "capsjax.routing._heinsen", "HeinsenRouting.route":
            return _Heinsen(
                rule, RuleOptions("heinsen", accumulates=False, stop_gradient=rule.stop_gradient)
            )
    return f"it does not know the equations of {type(rule).__name__}"
