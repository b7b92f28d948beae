"""A plain convolutional network, the baseline for comparisons."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax import nn
from capsjax._checks import at_least_float32
from capsjax._draws import lecun_normal
from capsjax._errors import per_axis
from capsjax.models._blueprint import Blueprint
from capsjax.models._classifier import Classifier
from capsjax.models._grid_nets import CNN_FOR_ARRAYS


def _pool(x: Array) -> Array:
    *batch, height, width, channels = x.shape
    x = x[..., : height // 2 * 2, : width // 2 * 2, :]
    return x.reshape(*batch, height // 2, 2, width // 2, 2, channels).max((-4, -2))


class CNN(Classifier):
    """Two 5x5 convolutions, each with ReLU and 2x2 max pooling, then two dense layers.

    It returns `Capsules` so that it fits wherever a capsule network does: each pose is the
    class's logit as a 1x1 matrix, and the activations are their softmax.

    Args:
        input_shape: `(height, width, channels)`, at least 16x16.
        num_classes: The classes.
        channels: The two convolutions'.
        hidden: The width of the first dense layer.
        multi_label: Give each class a sigmoid of its own, in place of the softmax.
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
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(input_shape, num_classes, [(5, 1), (2, 2), (5, 1), (2, 2)])
        a, b = per_axis("channels", channels, 2)
        common: dict[str, Any] = {"kernel_init": lecun_normal, "dtype": dtype, "rngs": rngs}
        self.conv_1 = nnx.Conv(input_shape[2], a, (5, 5), padding="VALID", **common)
        self.conv_2 = nnx.Conv(a, b, (5, 5), padding="VALID", **common)
        self.hidden = nnx.Linear(math.prod(self._grid) * b, hidden, **common)
        self.classes = nnx.Linear(hidden, num_classes, **common)
        self.multi_label = multi_label
        self.decoder = None

    def _forward(self, images: Array) -> nn.Capsules:
        x = _pool(jax.nn.relu(self.conv_2(_pool(jax.nn.relu(self.conv_1(images))))))
        x = jax.nn.relu(self.hidden(x.reshape(*x.shape[:-3], self.hidden.in_features)))
        logits = at_least_float32(self.classes(x))
        activations = jax.nn.sigmoid(logits) if self.multi_label else jax.nn.softmax(logits)
        return nn.Capsules(logits[..., None, None], activations)


BLUEPRINT = Blueprint(CNN, least_side=16, fixed=("channels",), for_arrays=CNN_FOR_ARRAYS)
