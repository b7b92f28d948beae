"""The losses of both capsule papers, one value per example."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from capsjax._checks import at_least_float32, check_rank, check_shape
from capsjax._errors import InputError, check_count

__all__ = ["margin_loss", "reconstruction_loss", "spread_loss", "spread_margin"]


def _targets(activations: Array, labels: ArrayLike) -> Array:
    """Labels as 0/1 per class; NaN for a class id that does not exist, so that it shows."""
    check_rank("activations", activations, ("classes",))
    labels = jnp.asarray(labels)
    classes = activations.shape[-1]
    if labels.shape == activations.shape:
        return labels.astype(activations.dtype)
    if labels.shape != activations.shape[:-1] or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise InputError(
            f"Expected labels as integer class ids of shape {activations.shape[:-1]} or as 0/1 of "
            f"shape {activations.shape}, but received {labels.dtype} of shape {labels.shape}."
        )
    one_hot = jax.nn.one_hot(labels.astype(jnp.int32), classes, dtype=activations.dtype)
    return jnp.where(one_hot.any(-1, keepdims=True), one_hot, jnp.nan)


@jax.jit
def margin_loss(
    activations: Array,
    labels: ArrayLike,
    *,
    present_margin: ArrayLike = 0.9,
    absent_margin: ArrayLike = 0.1,
    absent_weight: ArrayLike = 0.5,
) -> Array:
    """Ask present classes for a high activation and absent ones for a low one.

        sum_k T_k max(0, 0.9 - a_k)^2 + 0.5 (1 - T_k) max(0, a_k - 0.1)^2

    Args:
        activations: `[..., classes]`.
        labels: Class ids `[...]`, or 0/1 `[..., classes]`. An id out of range gives NaN.
        present_margin: A present class costs nothing above this.
        absent_margin: An absent class costs nothing below this.
        absent_weight: The weight of the absent classes.

    Returns:
        One loss per example, `[...]`.

    Examples:
        >>> round(float(margin_loss(jnp.array([0.5, 0.5]), 0)), 6)
        0.24

    References:
        Sabour, Frosst and Hinton 2017, Dynamic Routing Between Capsules.
    """
    activations = at_least_float32(activations)
    targets = _targets(activations, labels)
    too_low = jax.nn.relu(present_margin - activations) ** 2
    too_high = jax.nn.relu(activations - absent_margin) ** 2
    return (targets * too_low + absent_weight * (1 - targets) * too_high).sum(-1)


@jax.jit
def spread_loss(activations: Array, labels: ArrayLike, margin: ArrayLike) -> Array:
    """Ask the target's activation to exceed every other by a margin.

        sum_{i != t} max(0, margin - (a_t - a_i))^2

    With several targets, which the paper does not have, the sum runs over every pair of a
    present and an absent class.

    Args:
        activations: `[..., classes]`.
        labels: Class ids `[...]`, or 0/1 `[..., classes]`. An id out of range gives NaN.
        margin: One number, usually from `spread_margin`.

    Returns:
        One loss per example, `[...]`.

    Examples:
        >>> round(float(spread_loss(jnp.array([0.6, 0.5, 0.1]), 0, 0.2)), 6)
        0.01

    References:
        Hinton, Sabour and Frosst 2018, Matrix Capsules with EM Routing.
    """
    activations = at_least_float32(activations)
    targets = _targets(activations, labels)
    if jnp.shape(labels) == activations.shape:
        present, weights = activations[..., None], targets[..., None]
    else:  # One target: no need for a value per pair of classes.
        present = (targets * activations).sum(-1)[..., None, None]
        weights = jnp.ones(())
    shortfall = jax.nn.relu(margin - (present - activations[..., None, :]))
    return (weights * (1 - targets[..., None, :]) * shortfall**2).sum((-2, -1))


def spread_margin(step: ArrayLike, steps: int, *, start: float = 0.2, end: float = 0.9) -> Array:
    """The margin of `spread_loss`, rising linearly over `steps` steps and then staying.

    Examples:
        >>> [round(float(spread_margin(step, 100)), 2) for step in (0, 50, 100, 200)]
        [0.2, 0.55, 0.9, 0.9]
    """
    check_count("steps", steps)
    return start + (end - start) * jnp.clip(jnp.asarray(step) / steps, 0, 1)


@functools.partial(jax.jit, static_argnames="image_axes")
def reconstruction_loss(reconstructions: Array, images: Array, *, image_axes: int = 3) -> Array:
    """The squared error, summed over each image. The paper weighs it by 0.0005.

    Args:
        reconstructions: `[..., height, width, channels]`.
        images: The same shape.
        image_axes: How many trailing axes make one example.

    Returns:
        One loss per example, `[...]`.

    Examples:
        >>> reconstruction_loss(jnp.zeros((2, 3, 3, 1)), jnp.ones((2, 3, 3, 1))).tolist()
        [9.0, 9.0]
    """
    check_rank("images", images, ("image axis",) * image_axes)
    check_shape("reconstructions", reconstructions, images.shape, "the images' axes")
    error = at_least_float32(reconstructions) - at_least_float32(images)
    return jnp.square(error).sum(tuple(range(-image_axes, 0)))
