"""The matrix capsule network (Hinton, Sabour and Frosst 2018)."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax import nn
from capsjax._errors import InputError, per_axis
from capsjax.models._blocks import Common
from capsjax.models._classifier import Classifier, receptive_field
from capsjax.models._heads import halved, route_to_classes, with_margin
from capsjax.models._strided_stem import StridedStem
from capsjax.nn._convolution import make_conv

_EM = nn.EMRouting()


class MatrixCapsNet(Classifier):
    """A 5x5 stride-2 convolution, primary capsules, two 3x3 capsule layers and class capsules.

    Args:
        input_shape: `(height, width, channels)`, at least 17x17; or the same with 1 or 3 axes.
        num_classes: The class capsules, E.
        channels: The first convolution's, A.
        types: The types B, C and D of the primary and the two convolutional capsule layers.
        head: `"shared"` routes the whole last grid through shared weights. `"max_pool"` routes
            only the most active capsule of each type.
        coordinate_addition: In the shared head, add the centre of each child's receptive field,
            as a share of the image's size, to its votes.
        routing: The rule of all three routed layers.
        decoder: Whether to have `model.decoder`, an `nn.Decoder`; otherwise it is None.
        any_size: Start with as many strided convolutions as `input_shape` needs. The network then
            takes examples of any size, and a mask. It is the default for signals and volumes.
        sample_rate: With that, the signals are sound, and become log-mel spectrograms first.
        hears_loudness: Whether those keep a recording's loudness.
        dtype: The precision of the computation; parameters and routing statistics are float32.
        rngs: The source of random first values.

    Examples:
        >>> model = nnx.eval_shape(lambda: MatrixCapsNet((32, 32, 2), 5, rngs=nnx.Rngs(0)))
        >>> sum(p.size for p in jax.tree.leaves(nnx.state(model, nnx.Param)))
        316650
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        channels: int = 32,
        types: Sequence[int] = (32, 32, 32),
        head: Literal["shared", "max_pool"] = "shared",
        coordinate_addition: bool = True,
        routing: nn.Routing = _EM,
        decoder: bool = False,
        any_size: bool | None = None,
        sample_rate: int | None = None,
        hears_loudness: bool = True,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        any_size = len(input_shape) != 3 if any_size is None else any_size
        super().__init__(input_shape, num_classes, [(5, 2), (1, 1), (3, 2), (3, 1)], any_size)
        if head not in ("shared", "max_pool"):
            raise InputError(f'head must be "shared" or "max_pool", but is {head!r}.')
        b, c, d = per_axis("types", types, 3)
        common: Common = {"dtype": dtype, "rngs": rngs}
        routed: dict[str, Any] = common | {
            "routing": routing,
            "padding": 1 if any_size else "VALID",
        }
        self.head = head
        if any_size:
            self.stem = StridedStem(
                input_shape, channels, sample_rate, False, hears_loudness, **common
            )
        else:
            window = (5,) * self.rank
            self.conv = make_conv(input_shape[-1], channels, window, 2, padding="VALID", **common)
        self.primary = nn.PrimaryCapsules(
            channels, b, (1,) * self.rank, use_bias=any_size, **common
        )
        self.conv_capsules_1 = nn.ConvCapsules(b, c, (3,) * self.rank, 2, **routed)
        self.conv_capsules_2 = nn.ConvCapsules(c, d, (3,) * self.rank, 1, **routed)
        self.classes = nn.ClassCapsules(
            d,
            num_classes,
            grid_rank=self.rank,
            coordinate_addition=coordinate_addition and head == "shared",
            routing=routing,
            **common,
        )
        self.decoder = (
            nn.Decoder(num_classes, input_shape, pose_shape=(4, 4), **common) if decoder else None
        )

    def _features(self, images: Array) -> Array:
        return jax.nn.relu(self.conv(images))

    def _head(self, features: Array, mask: Array | None) -> nn.Capsules:
        features, mask = with_margin(features, mask, self.rank)
        capsules = self.conv_capsules_1(self.primary(features), mask=mask)
        mask = halved(mask, self.rank)
        capsules = self.conv_capsules_2(capsules, mask=mask)
        if self.head == "max_pool":
            poses, activations = nn.max_pool(capsules, grid_rank=self.rank, mask=mask)
            cell = (None,) * self.rank
            return self.classes(nn.Capsules(poses[..., *cell, :, :, :], activations[..., *cell, :]))
        if self.any_size or not self.classes.coordinate_addition:
            return route_to_classes(self.classes, capsules, mask)
        size, step = receptive_field(self._stack)
        centres = np.moveaxis(np.indices(self._grid), 0, -1) * step + size / 2
        return self.classes(capsules, coordinates=jnp.asarray(centres / self.input_shape[:-1]))
