"""Variational Bayes routing (Ribeiro, Leontidis and Kollias 2020)."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import digamma
from jaxtyping import Array

from capsjax._core import Parents, RoutingInputs, Votes, expand, fence, standardize, total
from capsjax.routing._em import betas, check_betas
from capsjax.routing._given import EMResult, gaussians_of, route_given, sizes_of
from capsjax.routing._iterate import iterate
from capsjax.routing._rule import Averaging, Iterative, LayerShape, Params


@functools.partial(jax.jit, static_argnames=("iterations", "normalize", "stop_gradient"))
def variational_bayes_routing(
    votes: Array,
    activations: Array,
    beta_u: Array,
    beta_a: Array,
    *,
    iterations: int = 3,
    normalize: bool = False,
    mask: Array | None = None,
    parent_mask: Array | None = None,
    pair_mask: Array | None = None,
    start: Array | None = None,
    stop_gradient: bool = False,
) -> EMResult:
    """Fit a Bayesian mixture of Gaussians to the votes; its priors keep variances from zero.

    With `r_ij = R_ij a_i`, its sum `N_j` over the children, and the weighted mean `mu_j`:

        alpha = kappa = 1 + N        nu = D + 1 + N        m = N mu / kappa
        P = 1 + sum_i r (V - mu)^2 + (N / kappa) mu^2
        L = sum_d digamma((nu - d) / 2) + D ln 2 - sum ln P          d = 0 .. D - 1
        pi = digamma(alpha) - digamma(sum_j alpha)
        ln R_ij = pi + L / 2 - (D / kappa + nu sum (V - m)^2 / P) / 2, normalised
        logit = beta_a - beta_u - exp(pi) (D ln(2 pi e) - L) / 2

    Departure: the authors pass the poses `m` and the logits through batch normalisation, which
    makes an example depend on its batch. This function returns them as they are before it.
    Their code can also fit a full covariance matrix; this is the diagonal form. As in
    `em_routing`, keep float32 votes below 1e10.

    Args:
        votes: `[..., I, J, D]`.
        activations: `[..., I]`, the children's.
        beta_u: `[J]`.
        beta_a: `[J]`.
        iterations: How often the parents are computed.
        normalize: Standardise the logits over the parents, as `VariationalBayesRouting()` does.
        mask: `[..., I]`, True for a real child.
        parent_mask: `[..., J]`, True for a real parent. The others take no share, and are zeros.
        pair_mask: `[..., I, J]`, True where a child may vote for a parent.
        start: `[..., J, D]`, poses from which the first couplings are found.
        stop_gradient: Treat the couplings as constants when differentiating.

    Returns:
        The poses `m`, activations, logits, variances `P / nu` and couplings.

    Examples:
        >>> beta = jnp.zeros(1)
        >>> parents = variational_bayes_routing(jnp.full((1, 1, 1), 4.0), jnp.ones(1), beta, beta)
        >>> parents.poses.tolist()  # the prior weighs as much as one child
        [[2.0]]

    References:
        Ribeiro, Leontidis and Kollias 2020, Capsule Routing via Variational Bayes.
    """
    rule = VariationalBayesRouting(
        iterations=iterations, normalize=normalize, stop_gradient=stop_gradient
    )
    given = RoutingInputs(
        votes=votes,
        activations=activations,
        mask=mask,
        parent_mask=parent_mask,
        pair_mask=pair_mask,
        start=start,
    )
    check_betas(beta_u, beta_a, sizes_of(given)[1])
    return gaussians_of(route_given(rule, {"beta_u": beta_u, "beta_a": beta_a}, given))


class _Posterior(NamedTuple):
    means: Array  # m
    scatter: Array  # P
    kappa: Array  # also alpha
    nu: Array
    log_precision: Array  # E[ln |Lambda|]
    log_share: Array  # E[ln pi]


def _digammas(nu: Array, dim: int) -> Array:
    """`sum_d digamma((nu - d) / 2)`, from two terms and `digamma(x + 1) = digamma(x) + 1 / x`."""
    below = jnp.arange(dim)
    steps_above = (below // 2).astype(nu.dtype)  # How many of the terms step over each.
    halves = (expand(nu[..., None], (*nu.shape, dim)) - _along(below, nu)) / 2
    lowest = digamma(fence(halves[..., -2:]))
    counts = steps_above[-2:] + 1
    return total(_along(counts, nu) * lowest) + total(_along(steps_above, nu) / halves)


def _along(values: Array, like: Array) -> Array:
    return jnp.expand_dims(jnp.asarray(values, like.dtype), range(like.ndim))


def _update_parents(votes: Votes, log_couplings: Array) -> _Posterior:
    dim = votes.values.shape[-2]
    shares, mass = votes.shares(log_couplings)
    mean, variance = votes.moments(shares)
    kappa, nu = 1 + mass, dim + 1 + mass
    shrink = (mass / kappa)[..., None]
    scatter = 1 + mass[..., None] * variance + shrink * mean**2
    log_precision = _digammas(nu, dim) + dim * math.log(2) - total(jnp.log(scatter))
    all_kappas = kappa.sum(-1, keepdims=True, where=votes.parent_mask)
    log_share = digamma(kappa) - digamma(jnp.maximum(all_kappas, 0.5))  # There may be no parent.
    return _Posterior(shrink * mean, scatter, kappa, nu, log_precision, log_share)


def _update_couplings(votes: Votes, q: _Posterior) -> Array:
    peak = q.log_share + q.log_precision / 2 - votes.values.shape[-2] / q.kappa / 2
    distance = votes.distance(q.means, q.nu[..., None] / q.scatter / 2)
    return votes.log_softmax(votes._per_pair(peak[..., None]) - distance)


@dataclasses.dataclass(frozen=True, kw_only=True)
class VariationalBayesRouting(Iterative, Averaging):
    """`capsjax.variational_bayes_routing`, with scaling.

    Its parameters are `beta_u` and `beta_a`, each `[J]`. It also finds `logits` and `variances`.

    Attributes:
        iterations: How often the parents are computed.
        stop_gradient: Treat the couplings as constants when differentiating.
        normalize: Two normalisations within the example replace the paper's across the batch.
            Children's poses are scaled to a root mean square of 0.1, so that the prior keeps the
            couplings soft, and the logits are standardised over the parent types at each position.
    """

    _paper: ClassVar[Mapping[str, Any]] = {"normalize": False}

    def route(self, votes: Votes, params: Params) -> Parents:
        q, log_couplings = iterate(
            votes,
            votes.log_uniform(),
            lambda _, log_r: _update_parents(votes, log_r),
            lambda _, q: _update_couplings(votes, q),
            with_poses=lambda q, poses: q._replace(means=poses),
            iterations=self.iterations,
            stop_gradient=self.stop_gradient,
        )
        entropy = votes.values.shape[-2] / 2 * math.log(2 * math.pi * math.e) - q.log_precision / 2
        margin = params["beta_a"].astype(entropy.dtype) - params["beta_u"].astype(entropy.dtype)
        logits = jnp.broadcast_to(margin, entropy.shape) - jnp.exp(q.log_share) * entropy
        logits = self._standardized(logits, votes.parent_mask)
        extras = {"logits": logits, "variances": q.scatter / q.nu[..., None]}
        return Parents(q.means, jax.nn.sigmoid(logits), jnp.exp(log_couplings), extras)

    def init(self, key: Array, shape: LayerShape) -> dict[str, Array]:
        return betas(shape)

    def prepare(self, poses: Array, activations: Array) -> Array:
        return 0.1 * super().prepare(poses, activations) if self.normalize else poses

    def _standardized(self, logits: Array, parent_mask: Array | None) -> Array:
        # A large epsilon keeps a gradient when there are only two parents.
        return standardize(logits, epsilon=0.01, mask=parent_mask) if self.normalize else logits
