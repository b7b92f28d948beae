"""Capsules on a pretrained network."""

from collections.abc import Sequence
from typing import Literal

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax import nn
from capsjax._checks import at_least_float32
from capsjax._errors import InputError
from capsjax.models._backbones import BACKBONES
from capsjax.models._blocks import Common
from capsjax.models._classifier import Classifier

_EM = nn.EMRouting()


class BackboneCapsNet(Classifier):
    """A backbone under primary and class capsules, or under average pooling as the control.

    It takes pictures. `backbone` is `"resnet18"` or `"resnet50"`. Its weights are random here;
    `training.train(backbone=...)` loads ImageNet's.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        backbone: str = "resnet18",
        types: Sequence[int] = (32,),
        routing: nn.Routing = _EM,
        head: Literal["shared", "average_pool"] = "shared",
        coordinate_addition: bool = True,
        decoder: bool = False,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(input_shape, num_classes)
        if self.rank != 2 or input_shape[2] not in (1, 3):
            raise InputError(
                f"A backbone takes grey or colour images, but these have the shape {input_shape}."
            )
        common: Common = {"dtype": dtype, "rngs": rngs}
        self.backbone = BACKBONES[backbone].build(**common)
        self.head = head
        width = BACKBONES[backbone].width
        self.classes: nn.ClassCapsules | nnx.Linear
        if head == "average_pool":
            self.classes = nnx.Linear(width, num_classes, **common)
        else:
            self.primary = nn.PrimaryCapsules(width, types[0], (1, 1), **common)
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

    def _features(self, images: Array) -> Array:
        return images if self._takes_features else self.backbone(images)

    def _head(self, features: Array, mask: Array | None) -> nn.Capsules | Array:
        if isinstance(self.classes, nnx.Linear):
            return at_least_float32(self.classes(features.mean((-3, -2))))
        return self.classes(self.primary(features))
