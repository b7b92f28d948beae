"""CapsNet (Sabour, Frosst and Hinton 2017)."""

import math
from collections.abc import Sequence

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax import nn
from capsjax._kernels import convolve_large
from capsjax.models._classifier import Classifier
from capsjax.nn._convolution import make_conv

_DYNAMIC = nn.DynamicRouting()


class CapsNet(Classifier):
    """A 9x9 convolution, 9x9 stride-2 primary capsules, dense class capsules and a decoder.

    Args:
        input_shape: `(height, width, channels)`, at least 17x17; or the same with 1 or 3 axes.
        num_classes: The class capsules.
        channels: The first convolution's.
        types: The primary capsules per position.
        primary_dim: The length of a primary capsule's pose.
        class_dim: The length of a class capsule's pose.
        routing: The class capsules' rule.
        decoder: Whether to have `model.decoder`, an `nn.Decoder`; otherwise it is None.
        dtype: The precision of the computation; parameters and routing statistics are float32.
        rngs: The source of random first values.

    Examples:
        >>> model = nnx.eval_shape(lambda: CapsNet((28, 28, 1), 10, rngs=nnx.Rngs(0)))
        >>> sum(p.size for p in jax.tree.leaves(nnx.state(model, nnx.Param)))
        8215728
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        channels: int = 256,
        types: int = 32,
        primary_dim: int = 8,
        class_dim: int = 16,
        routing: nn.Routing = _DYNAMIC,
        decoder: bool = True,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(input_shape, num_classes, [(9, 1), (9, 2)])
        self.conv = make_conv(
            input_shape[-1], channels, (9,) * self.rank, padding="VALID", dtype=dtype, rngs=rngs
        )
        self.primary = nn.PrimaryCapsules(
            channels,
            types,
            (9,) * self.rank,
            2,
            pose_shape=(1, primary_dim),
            activation="length",
            dtype=dtype,
            rngs=rngs,
        )
        # Every class sees every primary capsule, so nothing is lost if a NaN leaves its window.
        if self.rank == 2:
            self.primary.conv.conv_general_dilated = convolve_large
        self.classes = nn.DenseCapsules(
            math.prod(self._grid) * types,
            num_classes,
            pose_shape=(1, primary_dim),
            out_columns=class_dim,
            routing=routing,
            dtype=dtype,
            rngs=rngs,
        )
        self.decoder = (
            nn.Decoder(num_classes, input_shape, pose_shape=(1, class_dim), dtype=dtype, rngs=rngs)
            if decoder
            else None
        )

    def _features(self, images: Array) -> Array:
        return jax.nn.relu(self.conv(images))

    def _head(self, features: Array, mask: Array | None) -> nn.Capsules:
        return self.classes(self.primary(features).flatten(self.rank))
