"""The sums over votes that `Votes` offers, in the forms that XLA runs fastest."""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from capsjax._kernels._contract import contract, fence

STATISTIC = "capsjax_statistic"


def keep(x: Array) -> Array:
    """Have the backward pass keep a small value that takes a pass over the votes to recompute."""
    return checkpoint_name(x, STATISTIC)


def summed(x: Array, axis: int) -> Array:
    """The sum over an axis, which stays with size 1."""
    return jnp.expand_dims(contract(x, axis=axis), axis)


def largest(x: Array, axis: int) -> Array:
    """The maximum over an axis, which stays with size 1."""
    return fence(x).max(axis, keepdims=True)


def weighted_sum(values: Array, weights: Array) -> Array:
    """Sum votes `[..., J, D, I]` over the children, with weights `[..., J, I]`."""
    return keep(jnp.einsum("...ji,...jdi->...jd", weights, values, precision="highest"))


def _spread(values: Array, shares: Array, mean: Array) -> Array:
    return contract(shares[..., None, :], squared_gap=(values, mean[..., None]), axis=-1)


@jax.custom_jvp
def moments(values: Array, shares: Array) -> tuple[Array, Array]:
    """The mean and variance of votes `[..., J, D, I]`, under shares that sum to 1 or are all 0."""
    mean = weighted_sum(values, shares)
    return mean, keep(_spread(values, shares, mean))


@moments.defjvp
def _moments_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    # The deviations from the mean sum to zero, so the variance's derivative has no term in the
    # mean's. Leaving it out saves a pass; stop_gradient would spoil second derivatives.
    mean, d_mean = jax.jvp(weighted_sum, primals, tangents)
    variance, d_variance = jax.jvp(lambda v, s: _spread(v, s, mean), primals, tangents)
    return (mean, keep(variance)), (d_mean, d_variance)
