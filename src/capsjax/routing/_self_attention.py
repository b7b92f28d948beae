"""Self-attention routing (Mazzia, Salvetti and Chiaberge 2021)."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._checks import check_shape
from capsjax._core import Parents, RoutingInputs, Votes, capsule_length, exponential_squash
from capsjax.routing._given import RoutingResult, route_given, sizes_of
from capsjax.routing._rule import LayerShape, Params, Summing


@jax.jit
def self_attention_routing(
    votes: Array,
    *,
    prior: Array | None = None,
    mask: Array | None = None,
    parent_mask: Array | None = None,
    pair_mask: Array | None = None,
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
        pair_mask: `[..., I, J]`, True where a child may vote for a parent.

    Returns:
        The poses, their lengths as activations, and the couplings R, without the prior.

    Examples:
        >>> votes = jnp.array([[[2.0], [0.0]], [[2.0], [1.0]]])  # both agree on parent 0
        >>> self_attention_routing(votes).couplings.argmax(-1).tolist()
        [0, 0]

    References:
        Mazzia, Salvetti and Chiaberge 2021, Efficient-CapsNet.
    """
    given = RoutingInputs(votes=votes, mask=mask, parent_mask=parent_mask, pair_mask=pair_mask)
    params = {}
    if prior is not None:
        check_shape("prior", prior, sizes_of(given)[:2], "children, parents")
        params["prior"] = prior.T
    return RoutingResult(*route_given(SelfAttentionRouting.paper(), params, given))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelfAttentionRouting(Summing):
    """`capsjax.self_attention_routing`, with scaling.

    Its parameter is `prior`, `[J, I]`. It also finds `sums`, the poses before their squash.

    Attributes:
        normalize: As in `DynamicRouting`.
    """

    _paper: ClassVar[Mapping[str, Any]] = {"normalize": False}
    _gain = 1.3  # Its squash is the identity near zero, so anything above 1 sustains a stack.
    _longest_vote = 4.0

    keeps_rotations = True

    def route(self, votes: Votes, params: Params) -> Parents:
        scale = self._sum_scale(votes)
        # Every child counts fully, so only a class layer's average over its grid applies here.
        consensus = votes.weighted_sum(jnp.ones_like(votes.activations)) * jnp.minimum(scale, 1)
        couplings = votes.softmax(votes.agreement(consensus / math.sqrt(consensus.shape[-1])))
        weights = couplings * scale
        if "prior" in params:
            weights += votes._per_pair(votes.per_child(params["prior"])) * jnp.minimum(scale, 1)
        sums = votes.weighted_sum(weights)
        poses = exponential_squash(sums)
        return Parents(poses, capsule_length(poses), couplings, {"sums": sums})

    def init(self, key: Array, shape: LayerShape) -> dict[str, Array]:
        return {"prior": jnp.zeros((shape.parents, shape.own_weights))}
