"""Cropping, augmentation and standardisation, on the device."""

import dataclasses
import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates
from jax.scipy.spatial.transform import Rotation
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax.data._preprocessing import Preprocessing, scaled_alone


@dataclasses.dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The random changes to a training image; `Settings` describes each."""

    shift: int = 0
    rotate: float = 0.0
    zoom: float = 0.0
    flip: bool = False
    jitter: float = 0.0


def augment(key: Array, image: Array, how: Augmentation, preprocessing: Preprocessing) -> Array:
    """Change one `[*grid, channels]` example at random, and take a random crop of it.

    One of integers is a mask. With its image's key it moves alike, and is never blended.
    """
    if preprocessing.is_cloud:
        return _changed_cloud(key, image, how)
    flip_key, warp_key, crop_key, light_key = jax.random.split(key, 4)
    is_mask = not jnp.issubdtype(image.dtype, jnp.floating)
    size = preprocessing.input_shape[:-1]
    outside = jnp.nan if preprocessing.is_array and not is_mask else 0
    if how.flip:
        image = jnp.where(jax.random.bernoulli(flip_key), image[..., ::-1, :], image)
    if how.rotate or how.zoom:
        # A crop is meant to lie within the scene, so it gets no black corners.
        mode = "nearest" if preprocessing.crop else "constant"
        image = _warp(warp_key, image, how, mode, outside)
    image = jnp.pad(image, [(how.shift, how.shift)] * len(size) + [(0, 0)], constant_values=outside)
    room = jnp.array(image.shape[:-1]) - jnp.array(size) + 1
    for axis, start in enumerate(jax.random.randint(crop_key, (len(size),), 0, room)):
        image = jax.lax.dynamic_slice_in_dim(image, start, size[axis], axis)
    if not how.jitter or is_mask:
        return image
    brightness, contrast = jax.random.uniform(light_key, (2,), image.dtype, -1, 1) * how.jitter
    if preprocessing.is_array:
        return image + (image - jnp.nanmean(image)) * contrast + jnp.nanstd(image) * brightness
    return jnp.clip(image + (image - image.mean()) * contrast + brightness / 2, 0, 1)


def _primes() -> np.ndarray:
    """Some primes just above the most points that a cloud can have."""
    numbers = np.arange(65_537, 68_000, 2, dtype=np.uint32)
    return numbers[(numbers[:, None] % np.arange(3, 262)).all(1)]


def _changed_cloud(key: Array, cloud: Array, how: Augmentation) -> Array:
    """Shuffle the real points, which come first. Then mirror x, stretch each axis and rotate."""
    order_key, flip_key, zoom_key, turn_key = jax.random.split(key, 4)
    # Steps of a prime visit every point once, and cost far less than sorting random numbers.
    real = jnp.maximum(jnp.isfinite(cloud[:, 0]).sum(dtype=jnp.uint32), 1)
    start, prime = jax.random.choice(order_key, _primes(), (2,)) % real
    places = jnp.arange(len(cloud), dtype=jnp.uint32)
    cloud = cloud[jnp.where(places < real, (start + prime * places) % real, places)]

    scales = 1 + how.zoom * jax.random.uniform(zoom_key, (3,), cloud.dtype, -1, 1)
    if how.flip:
        scales *= jnp.where(jax.random.bernoulli(flip_key), jnp.array([-1.0, 1, 1], cloud.dtype), 1)
    points = cloud[:, :3] * scales[None]
    if how.rotate:  # A share of a uniformly random rotation.
        whole = Rotation.from_quat(jax.random.normal(turn_key, (4,), cloud.dtype))
        points = points @ Rotation.from_rotvec(whole.as_rotvec() * how.rotate / 180).as_matrix().T
    return jnp.concatenate([points, cloud[:, 3:]], -1)


def _warp(key: Array, image: Array, how: Augmentation, mode: str, outside: float) -> Array:
    """Stretch each axis, and turn in the plane of the last two."""
    order = int(jnp.issubdtype(image.dtype, jnp.floating))
    grid = image.shape[:-1]
    turn, *zooms = jax.random.uniform(key, (1 + len(grid),), jnp.float32, -1, 1)
    middle = [(side - 1) / 2 for side in grid]
    places = [
        (index - centre) / (1 + zoom * how.zoom)
        for index, centre, zoom in zip(jnp.indices(grid), middle, zooms, strict=True)
    ]
    if len(grid) > 1:
        angle = jnp.radians(turn * how.rotate)
        y, x = places[-2:]
        cos = jnp.cos(angle)
        sin = jnp.sin(angle)
        places[-2:] = cos * y - sin * x, sin * y + cos * x
    source = [place + centre for place, centre in zip(places, middle, strict=True)]
    sample = functools.partial(
        map_coordinates, coordinates=source, order=order, mode=mode, cval=outside
    )
    return jax.vmap(sample, -1, -1)(image)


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
    """The last step of preprocessing, on cropped examples."""
    if preprocessing.scale_each and not preprocessing.tiles:  # A tile's whole has been scaled.
        images = scaled_alone(images, preprocessing)
    if not preprocessing.standardize:
        return images
    centred = images - images.mean((-3, -2, -1), keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean((-3, -2, -1), keepdims=True) + 1e-5)


def _input_type(preprocessing: Preprocessing) -> DTypeLike:
    """What a model gets: whole numbers, such as token ids, stay so unless they are scaled."""
    is_kept = preprocessing.is_array and not (preprocessing.scale_each or preprocessing.pixel_range)
    return jnp.int32 if is_kept and preprocessing.pixel_type == "integer" else jnp.float32


def model_arguments(
    model: Any, images: Array, preprocessing: Preprocessing
) -> tuple[Array, dict[str, Array]]:
    """A model's input, in which padding is 0, and the `mask` of the rest if the model takes one."""
    inputs = network_input(images, preprocessing)
    if not preprocessing.is_array:
        return inputs, {}
    is_padding = jnp.isnan(inputs)
    inputs = jnp.where(is_padding, 0, inputs).astype(_input_type(preprocessing))
    takes_mask = "mask" in inspect.signature(model).parameters
    return inputs, {"mask": ~is_padding.all(-1)} if takes_mask else {}


def apply_model(model: Any, images: Array, preprocessing: Preprocessing) -> Any:
    """A model's output for some cropped examples."""
    inputs, options = model_arguments(model, images, preprocessing)
    return model(inputs, **options)
