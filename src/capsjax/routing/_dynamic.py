"""Dynamic routing (Sabour, Frosst and Hinton 2017), and uniform routing, its first iteration."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._checks import check_shape
from capsjax._core import Parents, RoutingInputs, Votes, capsule_length, squash
from capsjax.routing._given import RoutingResult, route_given, sizes_of
from capsjax.routing._iterate import iterate
from capsjax.routing._rule import Iterative, LayerShape, Params, Summing


@functools.partial(jax.jit, static_argnames=("iterations", "leaky", "stop_gradient"))
def dynamic_routing(
    votes: Array,
    *,
    iterations: int = 3,
    bias: Array | None = None,
    logits: Array | None = None,
    mask: Array | None = None,
    parent_mask: Array | None = None,
    pair_mask: Array | None = None,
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
            A child whose logits are all -inf is masked.
        mask: `[..., I]`, True for a real child. Other children have no effect.
        parent_mask: `[..., J]`, True for a real parent. The others take no share, and are zeros.
        pair_mask: `[..., I, J]`, True where a child may vote for a parent.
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
    rule = DynamicRouting.paper(iterations=iterations, leaky=leaky, stop_gradient=stop_gradient)
    given = RoutingInputs(
        votes=votes,
        mask=mask,
        parent_mask=parent_mask,
        pair_mask=pair_mask,
        start=start,
        logits=logits,
    )
    params = {}
    if bias is not None:
        check_shape("bias", bias, sizes_of(given)[1:], "parents, dim")
        params["bias"] = bias
    return RoutingResult(*route_given(rule, params, given))


@dataclasses.dataclass(frozen=True, kw_only=True)
class DynamicRouting(Iterative, Summing):
    """`capsjax.dynamic_routing`, with scaling and a bias. Its parameter is `bias`, `[J, D]`.

    Attributes:
        iterations: How often the parents are computed.
        stop_gradient: Treat the couplings as constants when differentiating.
        normalize: Two departures. A child votes with its pose scaled to its activation. In a
            convolutional or class layer, the sum of votes is multiplied by `Votes.sum_scale`.
        use_bias: Learn a bias per parent type, as the authors' code does.
        leaky: Let a child choose no parent.
    """

    use_bias: bool = True
    leaky: bool = False

    keeps_rotations = True
    _paper: ClassVar[Mapping[str, Any]] = {"normalize": False, "use_bias": False}
    _entry_axes: ClassVar[Mapping[str, int]] = {"bias": 1}

    def route(self, votes: Votes, params: Params) -> Parents:
        # With one iteration from equal logits, the softmax is known.
        is_uniform = (
            self.iterations == 1 and not self.leaky and votes.start is votes._logits is None
        )

        def to_parents(_: Array, logits: Array) -> tuple[Array, Array]:
            # R_i = softmax(b_i)
            couplings = votes.uniform() if is_uniform else votes.softmax(logits, leaky=self.leaky)
            total = votes.weighted_sum(couplings) * self._sum_scale(votes)  # s_j = sum_i R_ij V_ij
            if "bias" in params:
                total += jnp.broadcast_to(params["bias"], total.shape).astype(total.dtype)
            return squash(total), couplings  # v_j = squash(s_j)

        def to_logits(logits: Array, parents: tuple[Array, Array]) -> Array:
            return logits + votes.agreement(parents[0])  # b_ij += V_ij . v_j

        (poses, couplings), _ = iterate(
            votes,
            jnp.zeros_like(votes.activations) if votes._logits is None else votes._logits,
            to_parents,
            to_logits,
            with_poses=lambda parents, poses: (poses, parents[1]),
            iterations=self.iterations,
            stop_gradient=self.stop_gradient,
        )
        return Parents(poses, capsule_length(poses), couplings)

    def init(self, key: Array, shape: LayerShape) -> dict[str, Array]:
        # Squash is flat at zero. A bias of length 0.5 starts every parent where it has a slope.
        bias = jnp.full((shape.parents, shape.dim), 0.5 / math.sqrt(shape.dim))
        return {"bias": bias} if self.use_bias else {}

    def _default_params(self, shape: LayerShape) -> Params:
        return jax.tree.map(jnp.zeros_like, super()._default_params(shape))


@jax.jit
def uniform_routing(
    votes: Array,
    *,
    mask: Array | None = None,
    parent_mask: Array | None = None,
    pair_mask: Array | None = None,
) -> RoutingResult:
    """Share every child equally among its parents: the control for any claim about routing.

        v_j = squash(sum_i V_ij / J)

    Args:
        votes: `[..., I, J, D]`.
        mask: `[..., I]`, True for a real child.
        parent_mask: `[..., J]`, True for a real parent. The others take no share, and are zeros.
        pair_mask: `[..., I, J]`, True where a child may vote for a parent.

    Returns:
        The poses, their lengths as activations, and the couplings.

    Examples:
        >>> uniform_routing(jnp.ones((1, 2, 4))).couplings.tolist()
        [[0.5, 0.5]]

    References:
        Paik, Kwak and Kim 2019, arXiv 1907.13327.
    """
    given = RoutingInputs(votes=votes, mask=mask, parent_mask=parent_mask, pair_mask=pair_mask)
    return RoutingResult(*route_given(UniformRouting.paper(), {}, given))


@dataclasses.dataclass(frozen=True, kw_only=True)
class UniformRouting(Summing):
    """No routing: `capsjax.uniform_routing`, the control in any comparison.

    Attributes:
        normalize: As in `DynamicRouting`.
    """

    keeps_rotations = True
    _paper: ClassVar[Mapping[str, Any]] = {"normalize": False}
    _longest_vote = _longest_shared_vote = math.inf  # Nothing here responds to a vote's length.

    def route(self, votes: Votes, params: Params) -> Parents:
        couplings = votes.uniform()
        poses = squash(votes.weighted_sum(couplings) * self._sum_scale(votes))
        return Parents(poses, capsule_length(poses), couplings)
