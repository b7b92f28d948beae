"""Self-attention routing (Mazzia, Salvetti and Chiaberge 2021)."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._checks import check_shape
from capsjax._kernels import Options, Parents
from capsjax.routing._dynamic import RoutingResult, route_finished
from capsjax.routing._functions import Given
from capsjax.routing._problem import Fusable
from capsjax.routing._rule import Fused, LayerShape, Params, Summing
from capsjax.routing._vectors import capsule_length, exponential_squash
from capsjax.routing._votes import Votes


@dataclasses.dataclass(frozen=True)
class SelfAttention(Fusable):
    """The equations of `self_attention_routing`. Its parameter is a prior `[J, own]` or None."""

    def __call__(self, votes: Votes, prior: Array | None) -> Parents:
        scale = votes.sum_scale()
        # Every child counts fully, so only a class layer's average over its grid applies here.
        consensus = votes.weighted_sum(jnp.ones_like(votes.activations)) * jnp.minimum(scale, 1)
        couplings = votes.softmax(votes.agreement(consensus / math.sqrt(consensus.shape[-1])))
        weights = couplings * scale
        if prior is not None:
            weights += votes._per_pair(votes.per_child(prior)) * jnp.minimum(scale, 1)
        return Parents(votes.weighted_sum(weights), None, None, couplings)

    def finish(self, parents: Parents) -> tuple[Array, Array]:
        poses = exponential_squash(parents.poses)
        return poses, capsule_length(poses)

    @property
    def options(self) -> Options:
        return Options("self-attention")

    def pack(self, prior: Array | None, parents: int, dim: int, children: int) -> Array:
        # To the kernel, finding the consensus is a first iteration.
        prior = jnp.zeros((parents, 1)) if prior is None else prior
        return jnp.tile(prior, (2, 1, children // prior.shape[-1]))

    def unpack(self, params: Array) -> Array:
        return params[1]


@jax.jit
def self_attention_routing(
    votes: Array,
    *,
    prior: Array | None = None,
    mask: Array | None = None,
    parent_mask: Array | None = None,
) -> RoutingResult:
    """Route in one pass, by how well each vote agrees with all the votes for its parent.

        R_i = softmax_j(V_ij . sum_k V_kj / sqrt(D))
        s_j = sum_i (R_ij + B_ij) V_ij
        v_j = (1 - exp(-|s_j|)) s_j / |s_j|

    Args:
        votes: `[..., I, J, D]`.
        prior: B, `[I, J]`, learned from 0.
        mask: `[..., I]`, True for a real child.
        parent_mask: `[..., J]`, True for a real parent. The others take no share, and are zeros.

    Returns:
        The poses, their lengths as activations, and the couplings R, without the prior.

    Examples:
        >>> votes = jnp.array([[[2.0], [0.0]], [[2.0], [1.0]]])  # both agree on parent 0
        >>> self_attention_routing(votes).couplings.argmax(-1).tolist()
        [0, 0]

    References:
        Mazzia, Salvetti and Chiaberge 2021, Efficient-CapsNet.
    """
    given = Given(votes, mask=mask, parent_mask=parent_mask)
    if prior is not None:
        check_shape("prior", prior, given.sizes[:2], "children, parents")
        prior = prior.T
    return route_finished(SelfAttention(), prior, given)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelfAttentionRouting(Fused, Summing):
    """`capsjax.self_attention_routing`. A child votes with its pose scaled to its activation."""

    _gain = 1.3  # Its squash is the identity near zero, so anything above 1 sustains a stack.
    _longest_vote = 4.0

    def init(self, key: Array, shape: LayerShape) -> dict[str, Array]:
        return {"prior": jnp.zeros((shape.parents, shape.own_weights))}

    def _fusable(self, params: Params) -> tuple[SelfAttention, Any]:
        return SelfAttention(), params["prior"]
