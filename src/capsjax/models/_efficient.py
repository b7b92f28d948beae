"""Efficient-CapsNet (Mazzia, Salvetti and Chiaberge 2021)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax import nn
from capsjax._core import capsule_length, exponential_squash
from capsjax.models._classifier import Classifier
from capsjax.nn._convolution import make_conv

_SELF_ATTENTION = nn.SelfAttentionRouting()
_STACK = ((5, 1), (3, 1), (3, 1), (3, 2))
_CHANNELS = (32, 64, 64, 128)


class _Features(nnx.Module):
    def __init__(self, channels: int, rank: int, dtype: DTypeLike | None, rngs: nnx.Rngs) -> None:
        sizes = zip((channels, *_CHANNELS[:-1]), _CHANNELS, _STACK, strict=True)
        self.convs = nnx.List(
            make_conv(a, b, (window,) * rank, stride, padding="VALID", dtype=dtype, rngs=rngs)
            for a, b, (window, stride) in sizes
        )
        self.norms = nnx.List(
            nnx.BatchNorm(size, momentum=0.9, use_running_average=True, dtype=dtype, rngs=rngs)
            for size in _CHANNELS
        )

    def __call__(self, x: Array) -> Array:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = norm(jax.nn.relu(conv(x)))
        return x


class _DepthwisePrimary(nnx.Module):
    """A depthwise convolution as large as the grid, whose channels become 16 capsules of 8."""

    def __init__(self, grid: tuple[int, ...], rngs: nnx.Rngs) -> None:
        init = nnx.initializers.variance_scaling(0.1, "fan_in", "normal", in_axis=range(len(grid)))
        self.kernel = nnx.Param(init(rngs.params(), (*grid, _CHANNELS[-1]), jnp.float32))
        self.bias = nnx.Param(jnp.zeros(_CHANNELS[-1], jnp.float32))

    def __call__(self, features: Array) -> nn.Capsules:
        grid = tuple(range(-self.kernel.ndim, -1))
        x = (features * jnp.broadcast_to(self.kernel[...], features.shape)).sum(grid)
        x += jnp.broadcast_to(self.bias[...], x.shape)
        poses = exponential_squash(x.reshape(*x.shape[:-1], 16, 1, 8))
        return nn.Capsules(poses, capsule_length(poses, axis=(-2, -1)))


class EfficientCapsNet(Classifier):
    """Four convolutions with batch norm, 16 primary capsules of 8 and class capsules of 16.

    It starts in evaluation mode, where an example does not depend on its batch. Call
    `model.train()` before training it in a loop of your own, and `model.eval()` after.

    Args:
        input_shape: `(height, width, channels)`, at least 11x11; or the same with 1 or 3 axes.
        num_classes: The class capsules.
        routing: The class capsules' rule.
        decoder: Whether to have `model.decoder`, an `nn.Decoder`; otherwise it is None.
        dtype: The precision of the computation; parameters and routing statistics are float32.
        rngs: The source of random first values.

    Examples:
        >>> model = EfficientCapsNet((28, 28, 1), 10, decoder=False, rngs=nnx.Rngs(0))
        >>> sum(p.size for p in jax.tree.leaves(nnx.state(model, nnx.Param)))
        161824
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        routing: nn.Routing = _SELF_ATTENTION,
        decoder: bool = True,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(input_shape, num_classes, _STACK)
        self.features = _Features(input_shape[-1], self.rank, dtype, rngs)
        self.primary = _DepthwisePrimary(self._grid, rngs)
        self.classes = nn.DenseCapsules(
            16,
            num_classes,
            pose_shape=(1, 8),
            out_columns=16,
            routing=routing,
            dtype=dtype,
            rngs=rngs,
        )
        self.decoder = (
            nn.Decoder(num_classes, input_shape, dtype=dtype, rngs=rngs) if decoder else None
        )

    def _features(self, images: Array) -> Array:
        return self.features(images)

    def _head(self, features: Array, mask: Array | None) -> nn.Capsules:
        return self.classes(self.primary(features))
