"""Lengths and squashing of vector capsules, with finite derivatives at zero."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._checks import at_least_float32
from capsjax._core._contract import expand, fence, total


@functools.partial(jax.jit, static_argnames="axis")
def capsule_length(x: Array, axis: int | tuple[int, ...] = -1) -> Array:
    """The Euclidean length of each capsule. Its derivative at zero is taken as zero.

    Args:
        x: Capsules.
        axis: The axis, or axes, of a capsule's entries.

    Returns:
        The lengths, without `axis`, in float32 or wider.

    Examples:
        >>> capsule_length(jnp.array([[0.0, 0.0], [3.0, 4.0]])).tolist()
        [0.0, 5.0]
    """
    squared = jnp.square(at_least_float32(x)).sum(axis)
    is_zero = squared == 0
    return jnp.where(is_zero, 0.0, jnp.sqrt(jnp.where(is_zero, 1.0, squared)))


@functools.partial(jax.jit, static_argnames="axis")
def squash(x: Array, axis: int | tuple[int, ...] = -1) -> Array:
    """Shrink each capsule to a length below 1, keeping its direction.

        squash(s) = |s|^2 / (1 + |s|^2) * s / |s|

    Args:
        x: Capsules.
        axis: The axis, or axes, of a capsule's entries.

    Returns:
        An array of the same shape, in float32 or wider.

    Examples:
        >>> squash(jnp.array([0.0, 1.0])).tolist()
        [0.0, 0.5]

    References:
        Sabour, Frosst and Hinton 2017, Dynamic Routing Between Capsules.
    """
    length = jnp.expand_dims(capsule_length(x, axis), axis)
    return x * (length / (1 + length**2))


def exponential_squash(x: Array, axis: int | tuple[int, ...] = -1) -> Array:
    """Efficient-CapsNet's squash, `(1 - exp(-|s|)) s / |s|`, which is the identity near zero."""
    length = jnp.expand_dims(capsule_length(x, axis), axis)
    is_small = length < 1e-6
    safe = jnp.where(is_small, 1.0, length)
    return x * jnp.where(is_small, 1 - length / 2, -jnp.expm1(-safe) / safe)


def standardize(x: Array, epsilon: float, mask: Array | None = None) -> Array:
    """Shift and scale the last axis to mean 0 and variance 1, over the entries of a mask."""
    count: int | Array = x.shape[-1]
    if mask is not None:
        count = jnp.maximum(mask.sum(-1, keepdims=True), 1).astype(x.dtype)
    centred = x - x.sum(-1, keepdims=True, where=mask) / count
    variance = jnp.square(centred).sum(-1, keepdims=True, where=mask) / count
    return centred * jax.lax.rsqrt(variance + epsilon)


def unit_rms(poses: Array) -> Array:
    """Scale each pose matrix to a root mean square of 1; zero stays zero."""
    flat = _flatten(poses)
    return _scaled(flat, jax.lax.rsqrt(total(flat**2) / flat.shape[-1] + 1e-6)).reshape(poses.shape)


def with_length(poses: Array, lengths: Array) -> Array:
    """Scale each pose matrix to a length. One too short to have a direction stays as it is."""
    flat = _flatten(poses)
    squared = total(flat**2)
    is_short = squared < 1e-18
    factors = jnp.where(is_short, 1.0, lengths * jax.lax.rsqrt(jnp.where(is_short, 1.0, squared)))
    return _scaled(flat, factors).reshape(poses.shape)


def _flatten(poses: Array) -> Array:
    return fence(poses.reshape(*poses.shape[:-2], poses.shape[-2] * poses.shape[-1]))


def _scaled(x: Array, factors: Array) -> Array:
    return fence(x * expand(fence(factors)[..., None], x.shape))
