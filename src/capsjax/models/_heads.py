"""Steps that the classifiers' heads share. A mask is `[..., *grid]`, or None without one."""

import jax.numpy as jnp
from jaxtyping import Array

from capsjax import nn


def mean_over_grid(features: Array, mask: Array | None, rank: int) -> Array:
    """The mean of `[..., *grid, channels]`, whose masked cells are zeros."""
    axes = tuple(range(-rank - 1, -1))
    if mask is None:
        return features.mean(axes)
    return features.sum(axes) / jnp.maximum(mask[..., None].sum(axes), 1).astype(features.dtype)


def with_margin(features: Array, mask: Array | None, rank: int) -> tuple[Array, Array | None]:
    """A signal gets a masked margin, since parents past its end compete for its last cells."""
    if mask is None or rank > 1:
        return features, mask
    lead = [(0, 0)] * (mask.ndim - 1)
    return jnp.pad(features, [*lead, (0, 2), (0, 0)]), jnp.pad(mask, [*lead, (0, 2)])


def halved(mask: Array | None, rank: int) -> Array | None:
    """The mask above a layer with a stride of 2."""
    return None if mask is None else mask[..., *[slice(None, None, 2)] * rank]


def route_to_classes(
    layer: nn.ClassCapsules, capsules: nn.Capsules, mask: Array | None
) -> nn.Capsules:
    """A signal's coordinates are shares of its own length, so that its padding has no part."""
    coordinates = None
    if mask is not None and layer.grid_rank == 1 and layer.coordinate_addition:
        places = (mask.cumsum(-1) - 0.5) / jnp.maximum(mask.sum(-1, keepdims=True), 1)
        coordinates = places[..., None]
    return layer(capsules, mask=mask, coordinates=coordinates)
