"""Teaches poses to follow an object, and not the points that happened to be sampled from it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax.data._dataset import Batch
from capsjax.nn import Capsules

_LEAST_POINTS = 256  # A smaller cloud is not thinned, since it may need every point.


def two_samples(batch: Batch) -> Batch:
    """Each cloud twice in a row, as its first half and its last. Its points have been shuffled."""
    clouds = batch.images
    count = clouds.shape[1]
    half = max(count // 2, min(count, _LEAST_POINTS))
    real = jnp.isfinite(clouds[..., 0]).sum(-1, keepdims=True)
    last = jnp.maximum(real - half, 0) + jnp.arange(half)[None]
    samples = clouds[:, :half], jnp.take_along_axis(clouds, last[..., None], 1)
    images = jnp.stack(samples, 1).reshape(-1, half, clouds.shape[-1])
    return Batch(images, batch.labels.repeat(2, 0))


def pose_loss(capsules: Capsules) -> Array:
    """For each of `two_samples`, how far the rotation between the two's strongest poses may be off.

    That is their distance, over the extent of their mean in its second direction. A pose with one
    direction would leave the turn about it open.
    """
    strongest = (capsules.activations[::2] + capsules.activations[1::2]).argmax(-1).repeat(2)
    is_strongest = jax.nn.one_hot(strongest, capsules.activations.shape[-1], dtype=bool)
    poses = capsules.poses[..., :3, :].sum(1, where=is_strongest[..., None, None])
    poses /= jnp.sqrt(jnp.square(poses).sum((-2, -1), keepdims=True) + 1e-6)
    first, second = poses[::2], poses[1::2]
    gram = (first + second) @ (first + second).mT / 4
    # The sum of the eigenvalues' products in pairs, which is 0 for a single direction.
    area = (jnp.square(jnp.trace(gram, axis1=1, axis2=2)) - jnp.square(gram).sum((1, 2))) / 2
    distance = jnp.square(first - second).sum((1, 2))
    return jnp.log1p((distance + 0.01) / (area + 0.01)).repeat(2)
