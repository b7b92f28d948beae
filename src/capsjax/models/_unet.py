"""A small U-Net (Ronneberger, Fischer and Brox 2015), the control for segmentation."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax._checks import at_least_float32
from capsjax.models._blocks import Norm, convolution
from capsjax.models._blueprint import Blueprint
from capsjax.models._classifier import Classifier


def _level(inputs: int, outputs: int, stride: int, **options: Any) -> nnx.Sequential:
    return nnx.Sequential(
        convolution(inputs, outputs, 3, stride, **options),
        Norm(outputs, fixed=False, **options),
        jax.nn.relu,
        convolution(outputs, outputs, 3, **options),
        Norm(outputs, fixed=False, **options),
        jax.nn.relu,
    )


class UNet(Classifier):
    """Four levels of two convolutions. It returns logits `[..., height, width, classes]`."""

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        channels: int,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(input_shape, num_classes)
        common: dict[str, Any] = {"dtype": dtype, "rngs": rngs}
        self.down = nnx.List([_level(input_shape[2], channels, 1, **common)])
        self.down.extend(_level(channels << k, 2 * channels << k, 2, **common) for k in range(3))
        self.up = nnx.List(_level(3 * channels << k, channels << k, 1, **common) for k in (2, 1, 0))
        self.classes = nnx.Conv(channels, num_classes, (1, 1), **common)
        self.decoder = None

    def _forward(self, images: Array) -> Array:
        skips = [images]
        for level in self.down:
            skips.append(level(skips[-1]))
        x = skips.pop()
        for level in self.up:
            height, width = (skip := skips.pop()).shape[-3:-1]
            x = x.repeat(2, -3).repeat(2, -2)[..., :height, :width, :]
            x = level(jnp.concatenate([x, skip], -1))
        return at_least_float32(self.classes(x))


BLUEPRINT = Blueprint(UNet, task="segmentation")
