"""A small U-Net (Ronneberger, Fischer and Brox 2015), the control for segmentation."""

import functools
from collections.abc import Sequence
from typing import Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax._checks import at_least_float32, check_shape
from capsjax.models._blocks import Common, Norm, convolution
from capsjax.models._classifier import Network


def _level(
    inputs: int, outputs: int, stride: int, /, *, rank: int, **options: Unpack[Common]
) -> nnx.Sequential:
    side = 9 if rank == 1 else 3
    return nnx.Sequential(
        convolution(inputs, outputs, side, stride, rank, **options),
        Norm(outputs, fixed=False, **options),
        jax.nn.relu,
        convolution(outputs, outputs, side, 1, rank, **options),
        Norm(outputs, fixed=False, **options),
        jax.nn.relu,
    )


class UNet(Network):
    """Four levels of two convolutions. It returns logits `[..., *grid, classes]`."""

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        channels: int = 8,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.input_shape = tuple(input_shape)
        self.rank = len(input_shape) - 1
        common: Common = {"dtype": dtype, "rngs": rngs}
        level = functools.partial(_level, rank=self.rank, **common)
        self.down = nnx.List([level(input_shape[-1], channels, 1)])
        self.down.extend(level(channels << k, 2 * channels << k, 2) for k in range(3))
        self.up = nnx.List(level(3 * channels << k, channels << k, 1) for k in (2, 1, 0))
        self.classes = nnx.Conv(channels, num_classes, (1,) * self.rank, **common)
        self.decoder = None

    def _check(self, images: Array) -> None:
        check_shape(
            "images", images, (*images.shape[:-1], self.input_shape[-1]), "..., *grid, channels"
        )

    def _forward(self, images: Array) -> Array:
        skips = [images]
        for level in self.down:
            skips.append(level(skips[-1]))
        x = skips.pop()
        for level in self.up:
            skip = skips.pop()
            for axis in range(-1 - self.rank, -1):
                x = jax.lax.slice_in_dim(x.repeat(2, axis), 0, skip.shape[axis], axis=axis)
            x = level(jnp.concatenate([x, skip], -1))
        return at_least_float32(self.classes(x))
