"""A residual stem under routed layers with skip connections."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax import nn
from capsjax._checks import at_least_float32
from capsjax.models._blocks import Block, Norm
from capsjax.models._blueprint import POOLING_HEADS, Blueprint
from capsjax.models._classifier import Classifier
from capsjax.models._grid_nets import RESIDUAL_FOR_ARRAYS
from capsjax.nn._internal import make_conv

_WIDENING = 3


def _stem(inputs: int, channels: int, **options: Any) -> nnx.Sequential:
    # Halving the image at once spares the dearest layers, which leaves time for more epochs.
    wide = _WIDENING * channels
    shapes = ((channels, channels, 1), (channels, wide, 2), (wide, wide, 1))
    return nnx.Sequential(
        make_conv(inputs, channels, (4, 4), 2, padding="SAME", use_bias=False, **options),
        Norm(channels, fixed=False, **options),
        jax.nn.relu,
        *(Block(*shape, bottleneck=False, fixed=False, **options) for shape in shapes),
    )


class ResidualCapsNet(Classifier):
    """Three residual blocks, a stride-2 capsule layer, `depth` more with skips, and the classes.

    With `head="average_pool"`, the control, the stem feeds a mean and a linear layer.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        channels: int,
        types: Sequence[int],
        depth: int,
        routing: nn.Routing,
        head: Literal["shared", "average_pool"] = "shared",
        coordinate_addition: bool = True,
        decoder: bool = False,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(input_shape, num_classes)
        common: dict[str, Any] = {"dtype": dtype, "rngs": rngs}
        self.stem = _stem(input_shape[2], channels, **common)
        self.head = head
        self.classes: Any
        if head == "average_pool":
            self.classes = nnx.Linear(_WIDENING * channels, num_classes, **common)
        else:
            b, c = types
            routed: dict[str, Any] = common | {"routing": routing}
            self.primary = nn.PrimaryCapsules(_WIDENING * channels, b, (1, 1), **common)
            self.strided = nn.ConvCapsules(b, c, (3, 3), 2, padding="SAME", **routed)
            self.skipped = nnx.List(
                nn.ConvCapsules(c, c, (3, 3), padding="SAME", **routed) for _ in range(depth)
            )
            self.classes = nn.ClassCapsules(
                c, num_classes, coordinate_addition=coordinate_addition, **routed
            )
        self.decoder = (
            nn.Decoder(num_classes, input_shape, pose_shape=(4, 4), **common) if decoder else None
        )

    def _forward(self, images: Array) -> Any:
        features = self.stem(images)
        if self.head == "average_pool":
            return at_least_float32(self.classes(features.mean((-3, -2))))
        capsules = self.strided(self.primary(features))
        for layer in self.skipped:
            capsules = nn.add_skip(layer(capsules), capsules)
        return self.classes(capsules)


BLUEPRINT = Blueprint(ResidualCapsNet, heads=POOLING_HEADS, for_arrays=RESIDUAL_FOR_ARRAYS)
