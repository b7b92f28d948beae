"""A residual stem under routed layers with skip connections."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax import nn
from capsjax._checks import at_least_float32
from capsjax._errors import InputError
from capsjax.models._blocks import Block, Common, Norm
from capsjax.models._classifier import Classifier
from capsjax.models._heads import halved, mean_over_grid, route_to_classes, with_margin
from capsjax.models._strided_stem import StridedStem
from capsjax.nn._convolution import make_conv

_EM = nn.EMRouting()
_WIDENING, _STRIDED_WIDENING = 3, 2


def _stem(inputs: int, channels: int, **options: Unpack[Common]) -> nnx.Sequential:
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

    With `head="average_pool"`, the control, the stem feeds a mean and a linear layer. The other
    options are those of `MatrixCapsNet`. Call `model.train()` before training it in your own loop.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        channels: int = 32,
        types: Sequence[int] = (8, 8),
        depth: int = 1,
        routing: nn.Routing = _EM,
        head: Literal["shared", "average_pool"] = "shared",
        coordinate_addition: bool = True,
        decoder: bool = False,
        any_size: bool | None = None,
        sample_rate: int | None = None,
        hears_loudness: bool = True,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        any_size = len(input_shape) != 3 if any_size is None else any_size
        super().__init__(input_shape, num_classes, any_size=any_size)
        common: Common = {"dtype": dtype, "rngs": rngs}
        width = (_STRIDED_WIDENING if any_size else _WIDENING) * channels
        if any_size:
            self.stem = StridedStem(input_shape, width, sample_rate, True, hears_loudness, **common)
        elif self.rank == 2:
            self.stem = _stem(input_shape[-1], channels, **common)
        else:
            raise InputError("Signals and volumes need any_size=True, which is their default.")
        self.head = head
        self.classes: nn.ClassCapsules | nnx.Linear
        if head == "average_pool":
            self.classes = nnx.Linear(width, num_classes, **common)
        else:
            b, c = types
            window = (3,) * self.rank
            routed: dict[str, Any] = common | {
                "routing": routing,
                "padding": 1 if any_size else "SAME",
            }
            self.primary = nn.PrimaryCapsules(width, b, (1,) * self.rank, **common)
            self.strided = nn.ConvCapsules(b, c, window, 2, **routed)
            self.skipped = nnx.List(nn.ConvCapsules(c, c, window, **routed) for _ in range(depth))
            self.classes = nn.ClassCapsules(
                c,
                num_classes,
                grid_rank=self.rank,
                coordinate_addition=coordinate_addition,
                routing=routing,
                **common,
            )
        self.decoder = (
            nn.Decoder(num_classes, input_shape, pose_shape=(4, 4), **common) if decoder else None
        )

    def _head(self, features: Array, mask: Array | None) -> nn.Capsules | Array:
        if isinstance(self.classes, nnx.Linear):
            return at_least_float32(self.classes(mean_over_grid(features, mask, self.rank)))
        features, mask = with_margin(features, mask, self.rank)
        capsules = self.strided(self.primary(features), mask=mask)
        mask = halved(mask, self.rank)
        for layer in self.skipped:
            capsules = nn.add_skip(layer(capsules, mask=mask), capsules)
        return route_to_classes(self.classes, capsules, mask)
