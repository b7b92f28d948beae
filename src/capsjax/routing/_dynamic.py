"""Dynamic routing (Sabour, Frosst and Hinton 2017), and uniform routing, its first iteration."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._checks import check_shape
from capsjax._kernels import Options, Parents
from capsjax.routing._functions import Given, route_arrays
from capsjax.routing._iterate import check_iterations, iterate
from capsjax.routing._problem import Fusable
from capsjax.routing._rule import Fused, Iterative, LayerShape, Params, Summing
from capsjax.routing._vectors import capsule_length, squash
from capsjax.routing._votes import Votes


class RoutingResult(NamedTuple):
    """The parents that a rule made.

    Attributes:
        poses: `[..., J, D]`.
        activations: `[..., J]`.
        couplings: `[..., I, J]`, the ones that made the parents.
    """

    poses: Array
    activations: Array
    couplings: Array


jax.export.register_namedtuple_serialization(RoutingResult, serialized_name="capsjax.RoutingResult")


def route_dynamic(
    votes: Votes, bias: Array | None, *, iterations: int, leaky: bool, stop_gradient: bool
) -> RoutingResult:
    """The equations of `dynamic_routing`."""

    def to_parents(_: Array, logits: Array) -> tuple[Array, Array]:
        # R_i = softmax(b_i), which with one iteration is known
        is_uniform = iterations == 1 and not leaky and votes.start is votes._logits is None
        couplings = votes.uniform() if is_uniform else votes.softmax(logits, leaky=leaky)
        total = votes.weighted_sum(couplings) * votes.sum_scale()  # s_j = sum_i R_ij V_ij
        if bias is not None:
            total += jnp.broadcast_to(bias, total.shape).astype(total.dtype)
        return squash(total), couplings  # v_j = squash(s_j)

    def to_logits(logits: Array, parents: tuple[Array, Array]) -> Array:
        return logits + votes.agreement(parents[0])  # b_ij += V_ij . v_j

    (poses, couplings), _ = iterate(
        votes,
        jnp.zeros_like(votes.activations) if votes._logits is None else votes._logits,
        to_parents,
        to_logits,
        with_poses=lambda parents, poses: (poses, parents[1]),
        iterations=iterations,
        stop_gradient=stop_gradient,
    )
    return RoutingResult(poses, capsule_length(poses), couplings)


@dataclasses.dataclass(frozen=True)
class Dynamic(Fusable):
    """Dynamic routing as a rule that the native kernel knows. Its parameter is the bias or None."""

    iterations: int
    leaky: bool = False
    stop_gradient: bool = False
    has_logits: bool = False

    def __call__(self, votes: Votes, bias: Array | None) -> Parents:
        poses, _, couplings = route_dynamic(
            votes,
            bias,
            iterations=self.iterations,
            leaky=self.leaky,
            stop_gradient=self.stop_gradient,
        )
        return Parents(poses, None, None, couplings)

    def finish(self, parents: Parents) -> tuple[Array, Array]:
        return parents.poses, capsule_length(parents.poses)

    @property
    def options(self) -> Options:
        rule = "primed" if self.has_logits else "dynamic"
        return Options(rule, leaky=self.leaky, stop_gradient=self.stop_gradient)

    def pack(self, bias: Array | None, parents: int, dim: int, children: int) -> Array:
        # To the kernel, loading the logits is one more iteration.
        iterations = self.iterations + 1 if self.has_logits else self.iterations
        return jnp.broadcast_to(0 if bias is None else bias, (iterations, parents, dim))

    def unpack(self, params: Array) -> Array:
        return params[0]


def route_finished(rule: Fusable, params: Any, given: Given) -> RoutingResult:
    """A public function's result, for a rule that ignores the children's activations."""
    parents = route_arrays(rule, params, given)
    return RoutingResult(*rule.finish(parents), parents.couplings)


@functools.partial(jax.jit, static_argnames=("iterations", "leaky", "stop_gradient"))
def dynamic_routing(
    votes: Array,
    *,
    iterations: int = 3,
    bias: Array | None = None,
    logits: Array | None = None,
    mask: Array | None = None,
    parent_mask: Array | None = None,
    start: Array | None = None,
    leaky: bool = False,
    stop_gradient: bool = False,
) -> RoutingResult:
    """Route votes to the parents whose poses they agree with.

    The logits `b` start at `logits`, or at 0, and each iteration computes

        R_i = softmax(b_i)                      over the parents
        v_j = squash(sum_i R_ij V_ij + bias_j)
        b_ij += V_ij . v_j

    Args:
        votes: `[..., I, J, D]`: the vote of each of I children for each of J parents. If
            `logits`, `parent_mask` or `start` says what J is, `[..., I, 1, D]` is one vote for
            all parents, which is never copied.
        iterations: How often the parents are computed.
        bias: `[J, D]`. Not in the paper, but in its authors' code.
        logits: `[..., I, J]`. Random ones part parents that get the same votes, as in MIND.
        mask: `[..., I]`, True for a real child. Other children have no effect.
        parent_mask: `[..., J]`, True for a real parent. The others take no share, and are zeros.
        start: `[..., J, D]`, poses whose agreement with the votes is added to the first logits.
        leaky: Add a parent with logit 0 and drop its share, so a child may choose none.
        stop_gradient: Treat the couplings as constants when differentiating.

    Returns:
        The poses, their lengths as activations, and the couplings.

    Examples:
        >>> parents = dynamic_routing(jnp.ones((3, 2, 1)), iterations=1)
        >>> [round(length * 13, 4) for length in parents.activations.tolist()]
        [9.0, 9.0]

    References:
        Sabour, Frosst and Hinton 2017, Dynamic Routing Between Capsules.
    """
    given = Given(votes, mask=mask, parent_mask=parent_mask, start=start, logits=logits)
    if bias is not None:
        check_shape("bias", bias, given.sizes[1:], "parents, dim")
    check_iterations(iterations)
    rule = Dynamic(iterations, leaky, stop_gradient, has_logits=logits is not None)
    return route_finished(rule, bias, given)


@jax.jit
def uniform_routing(
    votes: Array, *, mask: Array | None = None, parent_mask: Array | None = None
) -> RoutingResult:
    """Share every child equally among its parents: the control for any claim about routing.

        v_j = squash(sum_i V_ij / J)

    Args:
        votes: `[..., I, J, D]`.
        mask: `[..., I]`, True for a real child.
        parent_mask: `[..., J]`, True for a real parent. The others take no share, and are zeros.

    Returns:
        The poses, their lengths as activations, and the couplings.

    Examples:
        >>> uniform_routing(jnp.ones((1, 2, 4))).couplings.tolist()
        [[0.5, 0.5]]

    References:
        Paik, Kwak and Kim 2019, arXiv 1907.13327.
    """
    return route_finished(
        Dynamic(iterations=1), None, Given(votes, mask=mask, parent_mask=parent_mask)
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class UniformRouting(Fused, Summing):
    """No routing: `capsjax.uniform_routing`, the control in any comparison."""

    _longest_vote = _longest_shared_vote = math.inf  # Nothing here responds to a vote's length.

    def _fusable(self, params: Params) -> tuple[Dynamic, Any]:
        return Dynamic(iterations=1), None


@dataclasses.dataclass(frozen=True, kw_only=True)
class DynamicRouting(Iterative, Fused, Summing):
    """`capsjax.dynamic_routing`. A child votes with its pose scaled to its activation.

    Attributes:
        iterations: How often the parents are computed.
        stop_gradient: Treat the couplings as constants when differentiating.
        use_bias: Learn a bias per parent type, as the authors' code does.
        leaky: Let a child choose no parent.
    """

    use_bias: bool = True
    leaky: bool = False

    _entry_axes: ClassVar[Mapping[str, int]] = {"bias": 1}

    def init(self, key: Array, shape: LayerShape) -> dict[str, Array]:
        # Squash is flat at zero. A bias of length 0.5 starts every parent where it has a slope.
        bias = jnp.full((shape.parents, shape.dim), 0.5 / math.sqrt(shape.dim))
        return {"bias": bias} if self.use_bias else {}

    def _fusable(self, params: Params) -> tuple[Dynamic, Any]:
        return Dynamic(self.iterations, self.leaky, self.stop_gradient), params.get("bias")
