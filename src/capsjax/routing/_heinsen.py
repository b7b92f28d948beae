"""Heinsen's variant of EM routing (Heinsen 2019)."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._checks import check_shape
from capsjax._core import Parents, RoutingInputs, Votes, total
from capsjax._errors import check_positive
from capsjax.routing._given import EMResult, gaussians_of, route_given, sizes_of
from capsjax.routing._iterate import iterate
from capsjax.routing._rule import Averaging, Iterative, LayerShape, Params

_EPSILON = 1e-5


@functools.partial(jax.jit, static_argnames=("iterations", "variance_floor", "stop_gradient"))
def heinsen_routing(
    votes: Array,
    activations: Array,
    beta_use: Array,
    beta_ignore: Array,
    *,
    iterations: int = 3,
    variance_floor: float = _EPSILON,
    mask: Array | None = None,
    parent_mask: Array | None = None,
    pair_mask: Array | None = None,
    start: Array | None = None,
    stop_gradient: bool = False,
) -> EMResult:
    """Fit a Gaussian per parent, and activate it by the children that it uses and ignores.

    The couplings `R` start uniform, and eps is 1e-5.

        U_ij = R_ij a_i                         w_ij = U_ij / (sum_i U_ij + eps)
        logit_j = sum_i (use_ij U_ij - ignore_ij (a_i - U_ij))
        mu_j = sum_i w_ij V_ij                  var_j = sum_i w_ij (V_ij - mu_j)^2 + eps
        R_ij = sigmoid(logit_j) N(V_ij; mu_j, var_j), normalised over the parents

    Args:
        votes: `[..., I, J, D]`, with the paper's bias already added.
        activations: `[..., I]`, between 0 and 1 as for the other rules. The paper passes logits
            and takes their sigmoid.
        beta_use: `[I, J]`, what a parent gains from using a child.
        beta_ignore: `[I, J]`, what it loses from ignoring one.
        iterations: How often the parents are computed.
        variance_floor: The eps in the variance. With 1, this is `HeinsenRouting()`.
        mask: `[..., I]`, True for a real child.
        parent_mask: `[..., J]`, True for a real parent. The others take no share, and are zeros.
        pair_mask: `[..., I, J]`, True where a child may vote for a parent.
        start: `[..., J, D]`, poses from which the first couplings are found.
        stop_gradient: Treat the couplings as constants when differentiating.

    Returns:
        The poses, activations, logits, variances and couplings.

    Examples:
        >>> votes, beta = jnp.array([[[1.0]], [[3.0]]]), jnp.ones((2, 1))
        >>> heinsen_routing(votes, jnp.ones(2), beta, beta).logits.tolist()
        [2.0]

    References:
        Heinsen 2019, An Algorithm for Routing Capsules in All Domains.
    """
    rule = HeinsenRouting(
        iterations=iterations, variance_floor=variance_floor, stop_gradient=stop_gradient
    )
    given = RoutingInputs(
        votes=votes,
        activations=activations,
        mask=mask,
        parent_mask=parent_mask,
        pair_mask=pair_mask,
        start=start,
    )
    pairs = sizes_of(given)[:2]
    check_shape("beta_use", beta_use, pairs, "children, parents")
    check_shape("beta_ignore", beta_ignore, pairs, "children, parents")
    params = {"beta_use": beta_use.T, "beta_ignore": beta_ignore.T}
    return gaussians_of(route_given(rule, params, given))


class _Gaussians(NamedTuple):
    means: Array
    variances: Array
    logits: Array


def _m_step(
    votes: Votes, log_couplings: Array, beta_use: Array, beta_ignore: Array, floor: float
) -> _Gaussians:
    activations = votes._per_pair(votes._activations_per_pair())
    used = jnp.exp(log_couplings) * activations  # U_ij = f_i R_ij
    logits = total(beta_use * used - beta_ignore * (activations - used))
    shares, mass = votes.shares(log_couplings)
    mean, variance = votes.moments(shares)
    whole = (mass / (mass + _EPSILON))[..., None]  # The sum of w_ij = U_ij / (sum_i U_ij + eps).
    means = whole * mean
    return _Gaussians(means, whole * (variance + (mean - means) ** 2) + floor, logits)


def _e_step(votes: Votes, parents: _Gaussians) -> Array:
    peak = jax.nn.log_sigmoid(parents.logits) - total(jnp.log(parents.variances)) / 2
    distance = votes.distance(parents.means, 0.5 / parents.variances)
    return votes.log_softmax(votes._per_pair(peak[..., None]) - distance)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeinsenRouting(Iterative, Averaging):
    """`capsjax.heinsen_routing`, with the paper's learned bias on each vote, and scaling.

    Its parameters are `bias`, `[J, D, I]`, and `beta_use` and `beta_ignore`, each `[J, I]`. It
    also finds `logits` and `variances`.

    Attributes:
        iterations: How often the parents are computed.
        stop_gradient: Treat the couplings as constants when differentiating.
        normalize: A departure: children's poses are scaled to a root mean square of 1.
        variance_floor: Added to every variance. The paper's is 1e-5; one as large as the poses
            keeps the couplings soft, as in `EMRouting`.
    """

    variance_floor: float = 1.0

    _paper: ClassVar[Mapping[str, Any]] = {"normalize": False, "variance_floor": _EPSILON}
    _entry_axes: ClassVar[Mapping[str, int]] = {"bias": 1}

    def route(self, votes: Votes, params: Params) -> Parents:
        if "bias" in params:
            votes = votes._biased(params["bias"])
        use, ignore = (
            votes._per_pair(votes.per_child(params[name]).astype(votes.values.dtype))
            for name in ("beta_use", "beta_ignore")
        )
        (means, variances, logits), log_couplings = iterate(
            votes,
            votes.log_uniform(),
            lambda _, log_r: _m_step(votes, log_r, use, ignore, self.variance_floor),
            lambda _, parents: _e_step(votes, parents),
            with_poses=lambda parents, poses: parents._replace(means=poses),
            iterations=self.iterations,
            stop_gradient=self.stop_gradient,
        )
        extras = {"logits": logits, "variances": variances}
        return Parents(means, jax.nn.sigmoid(logits), jnp.exp(log_couplings), extras)

    def init(self, key: Array, shape: LayerShape) -> dict[str, Array]:
        pairs = (shape.parents, shape.own_weights)
        return {
            "bias": jnp.zeros((shape.parents, shape.dim, shape.own_weights)),
            "beta_use": jnp.zeros(pairs),
            "beta_ignore": jnp.zeros(pairs),
        }

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("variance_floor", self.variance_floor)
