"""The operations of `Votes` on votes held in memory, in the forms that XLA runs fastest."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._core._contract import contract, fence, keep


@dataclasses.dataclass(frozen=True)
class HeldVotes:
    """One example's votes, `[..., J, D, I]`. `Votes` describes the operations.

    A subclass does them without reading `values`, which then cost nothing under `jit`.
    """

    values: Array

    def weighted_sum(self, weights: Array) -> Array:
        return _weighted_sum(self.values, weights)

    def moments(self, shares: Array) -> tuple[Array, Array]:
        return _moments(self.values, shares)

    def agreement(self, poses: Array) -> Array:
        return jnp.einsum("...jd,...jdi->...ji", poses, self.values, precision="highest")

    def distance(self, centres: Array, scales: Array) -> Array:
        gap = (self.values, centres[..., None])
        return contract(fence(scales)[..., None], squared_gap=gap, axis=-2)


def _weighted_sum(values: Array, weights: Array) -> Array:
    return keep(jnp.einsum("...ji,...jdi->...jd", weights, values, precision="highest"))


def _spread(values: Array, shares: Array, mean: Array) -> Array:
    return contract(shares[..., None, :], squared_gap=(values, mean[..., None]), axis=-1)


@jax.custom_jvp
def _moments(values: Array, shares: Array) -> tuple[Array, Array]:
    """The mean and variance of votes `[..., J, D, I]`, under shares that sum to 1 or are all 0."""
    mean = _weighted_sum(values, shares)
    return mean, keep(_spread(values, shares, mean))


@_moments.defjvp
def _moments_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    # The deviations from the mean sum to zero, so the variance's derivative has no term in the
    # mean's. Leaving it out saves a pass; stop_gradient would spoil second derivatives.
    mean, d_mean = jax.jvp(_weighted_sum, primals, tangents)
    variance, d_variance = jax.jvp(lambda v, s: _spread(v, s, mean), primals, tangents)
    return (mean, keep(variance)), (d_mean, d_variance)
