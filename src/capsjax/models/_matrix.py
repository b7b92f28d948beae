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
from capsjax.models._blueprint import Blueprint
from capsjax.models._classifier import Classifier, receptive_field
from capsjax.models._grid_nets import MATRIX_FOR_ARRAYS
from capsjax.nn._internal import make_conv

_EM = nn.EMRouting()


class MatrixCapsNet(Classifier):
    """A 5x5 stride-2 convolution, primary capsules, two 3x3 capsule layers and class capsules.

    Args:
        input_shape: `(height, width, channels)`, at least 17x17.
        num_classes: The class capsules, E.
        channels: The first convolution's, A.
        types: The types B, C and D of the primary and the two convolutional capsule layers.
        head: `"shared"` routes the whole last grid through shared weights. `"max_pool"` routes
            only the most active capsule of each type.
        coordinate_addition: In the shared head, add the centre of each child's receptive field,
            as a share of the image's size, to its votes.
        routing: The rule of all three routed layers.
        decoder: Whether to have `model.decoder`, an `nn.Decoder`; otherwise it is None.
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
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(input_shape, num_classes, [(5, 2), (1, 1), (3, 2), (3, 1)])
        if head not in ("shared", "max_pool"):
            raise InputError(f'head must be "shared" or "max_pool", but is {head!r}.')
        b, c, d = per_axis("types", types, 3)
        common: dict[str, Any] = {"dtype": dtype, "rngs": rngs}
        self.head = head
        self.conv = make_conv(input_shape[2], channels, (5, 5), 2, padding="VALID", **common)
        self.primary = nn.PrimaryCapsules(channels, b, (1, 1), use_bias=False, **common)
        self.conv_capsules_1 = nn.ConvCapsules(b, c, (3, 3), 2, routing=routing, **common)
        self.conv_capsules_2 = nn.ConvCapsules(c, d, (3, 3), 1, routing=routing, **common)
        coordinate_addition = coordinate_addition and head == "shared"
        self.classes = nn.ClassCapsules(
            d, num_classes, coordinate_addition=coordinate_addition, routing=routing, **common
        )
        self.decoder = (
            nn.Decoder(num_classes, input_shape, pose_shape=(4, 4), **common) if decoder else None
        )

    def _forward(self, images: Array) -> nn.Capsules:
        primary = self.primary(jax.nn.relu(self.conv(images)))
        capsules = self.conv_capsules_2(self.conv_capsules_1(primary))
        if self.head == "max_pool":
            poses, activations = nn.max_pool(capsules)
            return self.classes(
                nn.Capsules(poses[..., None, None, :, :, :], activations[..., None, None, :])
            )
        if not self.classes.coordinate_addition:
            return self.classes(capsules)
        size, step = receptive_field(self._stack)
        centres = np.moveaxis(np.indices(self._grid), 0, -1) * step + size / 2
        return self.classes(capsules, coordinates=jnp.asarray(centres / self.input_shape[:2]))


BLUEPRINT = Blueprint(
    MatrixCapsNet,
    heads={"shared": (), "max_pool": ("coordinate_addition",)},
    least_side=17,
    for_arrays=MATRIX_FOR_ARRAYS,
)
