"""Cropping, augmentation and standardisation, on the device."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax.data._preprocessing import Preprocessing


@dataclasses.dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The random changes to a training image; `Settings` describes each."""

    shift: int = 0
    rotate: float = 0.0
    zoom: float = 0.0
    flip: bool = False
    jitter: float = 0.0


def augment(key: Array, image: Array, how: Augmentation, preprocessing: Preprocessing) -> Array:
    """Change one `[height, width, channels]` image at random, and take a random crop of it.

    An image of integers is a mask. With its image's key it moves alike, and is never blended.
    """
    flip_key, warp_key, crop_key, light_key = jax.random.split(key, 4)
    if how.flip:
        image = jnp.where(jax.random.bernoulli(flip_key), image[:, ::-1], image)
    if how.rotate or how.zoom:
        image = _warp(warp_key, image, how)
    size = preprocessing.input_shape[:2]
    image = jnp.pad(image, [(how.shift, how.shift)] * 2 + [(0, 0)])
    room = jnp.array(image.shape[:2]) - jnp.array(size) + 1
    top, left = jax.random.randint(crop_key, (2,), 0, room)
    image = jax.lax.dynamic_slice_in_dim(image, top, size[0], 0)
    image = jax.lax.dynamic_slice_in_dim(image, left, size[1], 1)
    if how.jitter and jnp.issubdtype(image.dtype, jnp.floating):
        brightness, contrast = jax.random.uniform(light_key, (2,), image.dtype, -1, 1) * how.jitter
        image = jnp.clip(image + (image - image.mean()) * contrast + brightness / 2, 0, 1)
    return image


def _warp(key: Array, image: Array, how: Augmentation) -> Array:
    order = int(jnp.issubdtype(image.dtype, jnp.floating))
    turn, *zooms = jax.random.uniform(key, (3,), jnp.float32, -1, 1)
    cos, sin = jnp.cos(jnp.radians(turn * how.rotate)), jnp.sin(jnp.radians(turn * how.rotate))
    middle = [(side - 1) / 2 for side in image.shape[:2]]
    y, x = (
        (index - centre) / (1 + zoom * how.zoom)
        for index, centre, zoom in zip(jnp.indices(image.shape[:2]), middle, zooms, strict=True)
    )
    source = [cos * y - sin * x + middle[0], sin * y + cos * x + middle[1]]
    return jax.vmap(lambda plane: jax.scipy.ndimage.map_coordinates(plane, source, order), -1, -1)(
        image
    )


def crops(images: Array, preprocessing: Preprocessing, *, several: bool = False) -> list[Array]:
    """The central crop of `[..., height, width, channels]`, or 13 spread evenly over it."""
    if (side := preprocessing.crop) is None:
        return [images]
    places = [(2, 2)]
    if several:
        places = [
            (row, column) for row in range(5) for column in range(5) if (row + column) % 2 == 0
        ]
    height, width = preprocessing.size
    corners = [((height - side) * row // 4, (width - side) * column // 4) for row, column in places]
    return [images[..., top : top + side, left : left + side, :] for top, left in corners]


def network_input(images: Array, preprocessing: Preprocessing) -> Array:
    """The last step of preprocessing, on cropped images."""
    if not preprocessing.standardize:
        return images
    centred = images - images.mean((-3, -2, -1), keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean((-3, -2, -1), keepdims=True) + 1e-5)
