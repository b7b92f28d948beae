"""Self-routing (Hahn, Pyeon and Kim 2019)."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._checks import check_rank, check_shape
from capsjax._core import Parents, RoutingInputs, Votes, contract
from capsjax.routing._given import RoutingResult, route_given, sizes_of
from capsjax.routing._rule import Averaging, LayerShape, Params


@jax.jit
def self_routing(
    votes: Array,
    activations: Array,
    poses: Array,
    kernel: Array,
    bias: Array,
    *,
    mask: Array | None = None,
    parent_mask: Array | None = None,
    pair_mask: Array | None = None,
) -> RoutingResult:
    """Let each child choose its parents from its own pose, with no agreement and no iteration.

        R_i = softmax(u_i W_i + b_i)
        a_j = sum_i R_ij a_i / sum_i a_i
        p_j = sum_i R_ij a_i V_ij / sum_i R_ij a_i

    Args:
        votes: `[..., I, J, D]`.
        activations: `[..., I]`, the children's.
        poses: u, `[..., I, entries]`, the children's.
        kernel: W, `[I, entries, J]`, learned from 0.
        bias: b, `[I, J]`, learned from 0.
        mask: `[..., I]`, True for a real child.
        parent_mask: `[..., J]`, True for a real parent. The others take no share, and are zeros.
        pair_mask: `[..., I, J]`, True where a child may vote for a parent.

    Returns:
        The poses, activations and couplings.

    Examples:
        >>> votes, poses = jnp.ones((3, 2, 4)), jnp.ones((3, 5))
        >>> kernel, bias = jnp.zeros((3, 5, 2)), jnp.zeros((3, 2))
        >>> parents = self_routing(votes, jnp.ones(3), poses, kernel, bias)
        >>> parents.activations.round(5).tolist()
        [0.5, 0.5]

    References:
        Hahn, Pyeon and Kim 2019, Self-Routing Capsule Networks.
    """
    given = RoutingInputs(
        votes=votes,
        poses=poses,
        activations=activations,
        mask=mask,
        parent_mask=parent_mask,
        pair_mask=pair_mask,
    )
    children, parents, _ = sizes_of(given)
    check_rank("poses", poses, ("children", "entries"))
    entries = poses.shape[-1]
    check_shape("poses", poses, (*votes.shape[:-2], entries), "..., children, entries")
    check_shape("kernel", kernel, (children, entries, parents), "children, entries, parents")
    check_shape("bias", bias, (children, parents), "children, parents")
    params = {"kernel": kernel.T, "bias": bias.T}
    return RoutingResult(*route_given(SelfRouting.paper(), params, given))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelfRouting(Averaging):
    """`capsjax.self_routing`, with scaling.

    Its parameters are `kernel`, `[J, entries, I]`, and `bias`, `[J, I]`.

    Attributes:
        normalize: A departure: children's poses are scaled to a root mean square of 1.
    """

    _paper: ClassVar[Mapping[str, Any]] = {"normalize": False}
    _entry_axes: ClassVar[Mapping[str, int]] = {"kernel": 1}

    keeps_rotations = True

    def route(self, votes: Votes, params: Params) -> Parents:
        assert votes.child_poses is not None
        poses = votes.child_poses[..., None, :, :]
        kernel = jnp.expand_dims(votes.per_child(params["kernel"]), range(poses.ndim - 3))
        logits = contract(poses, kernel, axis=-2) + votes._per_pair(votes.per_child(params["bias"]))
        log_couplings = votes.log_softmax(logits)
        shares, mass = votes.shares(log_couplings)
        available = votes._activations_per_pair().sum(-1)
        activations = mass / jnp.where(available > 1e-12, available, 1.0)
        return Parents(votes.weighted_sum(shares), activations, jnp.exp(log_couplings))

    def init(self, key: Array, shape: LayerShape) -> dict[str, Array]:
        entries = shape.rows * shape.in_columns
        return {
            "kernel": jnp.zeros((shape.parents, entries, shape.own_weights)),
            "bias": jnp.zeros((shape.parents, shape.own_weights)),
        }
