"""A plain convolutional network, the baseline for comparisons."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax import nn
from capsjax._checks import at_least_float32
from capsjax._draws import lecun_normal
from capsjax._errors import per_axis
from capsjax.models._blocks import Common
from capsjax.models._classifier import Classifier
from capsjax.models._heads import mean_over_grid
from capsjax.models._strided_stem import StridedStem

_STRIDED_CHANNELS = 96


def _pool(x: Array, rank: int) -> Array:
    """The maximum of each two cells along every axis of the grid."""
    lead, halves = x.shape[: -rank - 1], [side // 2 for side in x.shape[-rank - 1 : -1]]
    x = x[..., *(slice(2 * half) for half in halves), :]
    pairs = x.reshape(*lead, *(side for half in halves for side in (half, 2)), x.shape[-1])
    return pairs.max(tuple(range(-2 * rank, 0, 2)))


class CNN(Classifier):
    """Two 5x5 convolutions, each with ReLU and 2x2 max pooling, then two dense layers.

    It returns `Capsules` so that it fits wherever a capsule network does: each pose is the
    class's logit as a 1x1 matrix, and the activations are their softmax.

    Args:
        input_shape: `(height, width, channels)`, at least 16x16; or the same with 1 or 3 axes.
        num_classes: The classes.
        channels: The two convolutions'.
        hidden: The width of the first dense layer.
        multi_label: Give each class a sigmoid of its own, in place of the softmax.
        any_size: As in `MatrixCapsNet`. The features' mean and maximum then feed one dense layer,
            and the network returns its logits.
        sample_rate: As in `MatrixCapsNet`.
        hears_loudness: Likewise.
        dtype: The precision of the computation; parameters are float32.
        rngs: The source of random first values.
    """

    _poses_are_logits = True

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        channels: Sequence[int] = (32, 64),
        hidden: int = 256,
        multi_label: bool = False,
        any_size: bool | None = None,
        sample_rate: int | None = None,
        hears_loudness: bool = True,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        any_size = len(input_shape) != 3 if any_size is None else any_size
        super().__init__(input_shape, num_classes, [(5, 1), (2, 2), (5, 1), (2, 2)], any_size)
        self.multi_label = multi_label
        self.decoder = None
        common: Common = {"dtype": dtype, "rngs": rngs}
        if any_size:
            width = _STRIDED_CHANNELS
            self.stem = StridedStem(
                input_shape, width, sample_rate, False, hears_loudness, **common
            )
            self.classes = nnx.Linear(2 * width, num_classes, **common)
            return
        a, b = per_axis("channels", channels, 2)
        conv = functools.partial(nnx.Conv, padding="VALID", kernel_init=lecun_normal, **common)
        linear = functools.partial(nnx.Linear, kernel_init=lecun_normal, **common)
        self.conv_1 = conv(input_shape[-1], a, (5,) * self.rank)
        self.conv_2 = conv(a, b, (5,) * self.rank)
        self.hidden = linear(math.prod(self._grid) * b, hidden)
        self.classes = linear(hidden, num_classes)

    def _features(self, images: Array) -> Array:
        x = _pool(jax.nn.relu(self.conv_1(images)), self.rank)
        return _pool(jax.nn.relu(self.conv_2(x)), self.rank)

    def _head(self, features: Array, mask: Array | None) -> nn.Capsules | Array:
        if self.any_size:
            peaks = features.max(tuple(range(-self.rank - 1, -1)))
            pooled = jnp.concatenate([mean_over_grid(features, mask, self.rank), peaks], -1)
            return at_least_float32(self.classes(pooled))
        flat = features.reshape(*features.shape[: -self.rank - 1], self.hidden.in_features)
        logits = at_least_float32(self.classes(jax.nn.relu(self.hidden(flat))))
        activations = jax.nn.sigmoid(logits) if self.multi_label else jax.nn.softmax(logits)
        return nn.Capsules(logits[..., None, None], activations)
