"""Capsules on an ImageNet ResNet (He, Zhang, Ren and Sun 2016)."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax import nn
from capsjax._checks import InputError, at_least_float32
from capsjax.models._blocks import Block, Norm, convolution
from capsjax.models._classifier import Classifier

_BLOCKS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}
# Of ImageNet's red, green and blue, as the weights expect.
_MEANS, _DEVIATIONS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _max_pool(x: Array) -> Array:
    """3x3 with stride 2, of values from 0 up. XLA's own has a scatter in its gradient."""
    for axis in (-3, -2):
        side = x.shape[axis]
        x = jnp.pad(x, [(int(k == axis),) * 2 for k in range(-x.ndim, 0)])
        x = functools.reduce(
            jnp.maximum, (lax.slice_in_dim(x, k, k + side, 2, axis) for k in range(3))
        )
    return x


class ResNet(nnx.Module):
    """Maps grey or colour images from 0 to 1 to features on a grid 32 times coarser.

    Its batch statistics stay ImageNet's in training, since small batches would spoil them.
    """

    def __init__(self, depth: int, **options: Any) -> None:
        self.conv1 = convolution(3, 64, 7, 2, **options)
        self.bn1 = Norm(64, fixed=True, **options)
        self.features = 64
        for stage, count in enumerate(_BLOCKS[depth]):
            blocks = []
            for k in range(count):
                shape = (self.features, 64 << stage, 2 if stage and not k else 1)
                blocks.append(Block(*shape, bottleneck=depth == 50, fixed=True, **options))
                self.features = blocks[-1].outputs
            setattr(self, f"layer{stage + 1}", nnx.List(blocks))

    def __call__(self, images: Array) -> Array:
        shape = (*images.shape[:-1], 3)
        means, deviations = (jnp.broadcast_to(jnp.array(x), shape) for x in (_MEANS, _DEVIATIONS))
        x = jax.nn.relu(self.bn1(self.conv1((images - means) / deviations)))
        x = _max_pool(x)
        for stage in range(1, 5):
            for block in getattr(self, f"layer{stage}"):
                x = block(x)
        return x


class BackboneCapsNet(Classifier):
    """A ResNet under primary and class capsules, or under average pooling as the control."""

    _takes_features = False  # While a run trains on features that it has computed once.

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        depth: int,
        types: Sequence[int],
        routing: nn.Routing,
        head: Literal["shared", "average_pool"] = "shared",
        coordinate_addition: bool = True,
        decoder: bool = False,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(input_shape, num_classes)
        if input_shape[2] not in (1, 3):
            raise InputError(
                f"A backbone takes grey or colour images, but these have {input_shape[2]} channels."
            )
        common: dict[str, Any] = {"dtype": dtype, "rngs": rngs}
        self.backbone, self.head = ResNet(depth, **common), head
        self.classes: Any
        if head == "average_pool":
            self.classes = nnx.Linear(self.backbone.features, num_classes, **common)
        else:
            self.primary = nn.PrimaryCapsules(self.backbone.features, types[0], (1, 1), **common)
            self.classes = nn.ClassCapsules(
                types[0],
                num_classes,
                coordinate_addition=coordinate_addition,
                routing=routing,
                **common,
            )
        self.decoder = (
            nn.Decoder(num_classes, input_shape, pose_shape=(4, 4), **common) if decoder else None
        )

    def _check(self, images: Array) -> None:
        if not self._takes_features:
            super()._check(images)

    def _forward(self, images: Array) -> Any:
        features = images if self._takes_features else self.backbone(images)
        if self.head == "average_pool":
            return at_least_float32(self.classes(features.mean((-3, -2))))
        return self.classes(self.primary(features))
