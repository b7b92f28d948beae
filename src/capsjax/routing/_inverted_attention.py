"""Inverted dot-product attention routing (Tsai, Srivastava, Goh and Salakhutdinov 2020)."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._checks import check_shape
from capsjax._core import Parents, RoutingInputs, Votes, standardize
from capsjax._draws import normal
from capsjax.routing._given import RoutingResult, route_given, sizes_of
from capsjax.routing._iterate import iterate
from capsjax.routing._rule import Iterative, LayerShape, Params, Published


@functools.partial(jax.jit, static_argnames=("iterations", "stop_gradient"))
def inverted_attention_routing(
    votes: Array,
    *,
    iterations: int = 2,
    scale: Array | None = None,
    offset: Array | None = None,
    readout: Array | None = None,
    mask: Array | None = None,
    parent_mask: Array | None = None,
    pair_mask: Array | None = None,
    start: Array | None = None,
    stop_gradient: bool = False,
) -> RoutingResult:
    """Let the parents compete for each child's attention. The couplings start uniform.

        p_j = LayerNorm(sum_i R_ij V_ij)
        R_i = softmax_j(V_ij . p_j / sqrt(D))

    Departures: a layer finishes its iterations before the next starts, where the paper also
    runs all layers' at once. The paper's capsules have no activation; its classifier, one linear
    map that all classes share, gives one here: `sigmoid(p_j . readout)`.

    Args:
        votes: `[..., I, J, D]`.
        iterations: How often the parents are computed.
        scale: `[D]`, the layer normalisation's; 1 by default. Its epsilon is 1e-5.
        offset: `[D]`, the layer normalisation's; 0 by default.
        readout: `[D]`. By default it picks a pose's first entry.
        mask: `[..., I]`, True for a real child.
        parent_mask: `[..., J]`, True for a real parent. The others take no share, and are zeros.
        pair_mask: `[..., I, J]`, True where a child may vote for a parent.
        start: `[..., J, D]`, poses from which the first couplings are found.
        stop_gradient: Treat the couplings as constants when differentiating.

    Returns:
        The poses, activations and couplings.

    Examples:
        >>> inverted_attention_routing(jnp.array([[[1.0, 5.0]]])).poses.round(3).tolist()
        [[-1.0, 1.0]]

    References:
        Tsai et al. 2020, Capsules with Inverted Dot-Product Attention Routing.
    """
    rule = InvertedAttentionRouting(iterations=iterations, stop_gradient=stop_gradient)
    given = RoutingInputs(
        votes=votes, mask=mask, parent_mask=parent_mask, pair_mask=pair_mask, start=start
    )
    dim = sizes_of(given)[2]
    params = _defaults(dim)
    for name, x in {"scale": scale, "offset": offset, "readout": readout}.items():
        if x is not None:
            check_shape(name, x, (dim,), "dim")
            params[name] = x
    return RoutingResult(*route_given(rule, params, given))


def _defaults(dim: int) -> dict[str, Array]:
    return {"scale": jnp.ones(dim), "offset": jnp.zeros(dim), "readout": jnp.eye(1, dim)[0]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class InvertedAttentionRouting(Iterative, Published):
    """`capsjax.inverted_attention_routing`. It ignores the children's activations.

    Its parameters are `scale`, `offset` and `readout`, each `[D]`.

    Attributes:
        iterations: How often the parents are computed.
        stop_gradient: Treat the couplings as constants when differentiating.
    """

    iterations: int = 2

    _entry_axes: ClassVar[Mapping[str, int]] = {"scale": 0, "offset": 0, "readout": 0}

    def route(self, votes: Votes, params: Params) -> Parents:
        shape = votes.values.shape[:-1]
        scale, offset, readout = (
            jnp.broadcast_to(params[name], shape) for name in ("scale", "offset", "readout")
        )
        poses, couplings = iterate(
            votes,
            votes.uniform(),
            lambda _, couplings: standardize(votes.weighted_sum(couplings), 1e-5) * scale + offset,
            lambda _, poses: votes.softmax(votes.agreement(poses / math.sqrt(shape[-1]))),
            with_poses=lambda _, poses: poses,
            iterations=self.iterations,
            stop_gradient=self.stop_gradient,
        )
        return Parents(poses, jax.nn.sigmoid((poses * readout).sum(-1)), couplings)

    def init(self, key: Array, shape: LayerShape) -> dict[str, Array]:
        return _defaults(shape.dim) | {"readout": normal(key, (shape.dim,)) / math.sqrt(shape.dim)}

    def init_kernel(self, key: Array, shape: LayerShape) -> Array:
        # The layer normalisation sets the output's size; this keeps the attention logits near 1.
        return normal(key, shape.kernel) / math.sqrt(shape.in_columns)

    def _default_params(self, shape: LayerShape) -> Params:
        return super()._default_params(shape) | _defaults(shape.dim)
