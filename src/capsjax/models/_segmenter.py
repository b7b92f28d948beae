"""A class for each pixel, from a pretrained network."""

from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from capsjax import nn
from capsjax._checks import at_least_float32
from capsjax._errors import InputError
from capsjax.models._backbones import BACKBONES
from capsjax.models._blocks import Common, convolution
from capsjax.models._classifier import Classifier

_EM = nn.EMRouting()


def _enlarged(x: Array, factor: int, grid: Sequence[int]) -> Array:
    """Interpolate features whose cell k is centred on the cell `factor * k` of a finer grid."""
    for axis, side in zip((-3, -2), grid, strict=True):
        places = (np.arange(side) / factor).clip(max=x.shape[axis] - 1)
        weights = (1 - np.abs(places[:, None] - np.arange(x.shape[axis]))).clip(min=0)
        x = jnp.moveaxis(jnp.tensordot(x, weights.astype(x.dtype), (axis, 1)), -1, axis)
    return x


class BackboneSegmenter(Classifier):
    """A backbone's last three stages are joined on the finest grid, and routed to the classes.

    With `head="plain"`, the control, two convolutions take the place of the primary and the class
    capsules. It returns logits `[..., height, width, classes]`. The backbone is as in
    `BackboneCapsNet`.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        backbone: str = "resnet18",
        channels: int = 96,
        types: Sequence[int] = (16,),
        routing: nn.Routing = _EM,
        head: Literal["shared", "plain"] = "shared",
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(input_shape, num_classes)
        if input_shape[2] not in (1, 3):
            raise InputError(
                f"A backbone takes grey or colour images, but these have {input_shape[2]} channels."
            )
        common: Common = {"dtype": dtype, "rngs": rngs}
        entry = BACKBONES[backbone]
        self.backbone = entry.build(**common)
        self.head, self.stride, self.decoder = head, entry.stride // 4, None
        self.laterals = nnx.List(
            nnx.Sequential(
                convolution(entry.width // share, channels, 1, **common),
                nnx.LayerNorm(channels, **common),
            )
            for share in (4, 2, 1)
        )
        self.mixing = nnx.Sequential(
            jax.nn.relu,
            convolution(channels, channels, 3, **common),
            nnx.LayerNorm(channels, **common),
            jax.nn.relu,
        )
        self.primary: Callable[[Array], PyTree]
        self.classes: nn.ConvCapsules | nnx.Linear
        if head == "plain":
            self.primary = nnx.Linear(channels, 16 * types[0], **common)
            self.classes = nnx.Linear(16 * types[0], num_classes, **common)
        else:
            self.primary = nn.PrimaryCapsules(channels, types[0], (1, 1), **common)
            self.classes = nn.ConvCapsules(types[0], num_classes, (1, 1), routing=routing, **common)

    def _forward(self, images: Array, mask: Array | None = None) -> Array:
        *finer, x = (
            lateral(stage)
            for lateral, stage in zip(self.laterals, self.backbone.stages(images), strict=True)
        )
        for stage in reversed(finer):
            x = stage + _enlarged(x, 2, stage.shape[-3:-1])
        parts = self.primary(self.mixing(x))
        if isinstance(self.classes, nnx.Linear):
            logits = at_least_float32(self.classes(jax.nn.relu(parts)))
        else:
            logits = jax.scipy.special.logit(self.classes(parts).activations.clip(1e-6, 1 - 1e-6))
        return _enlarged(logits, self.stride, images.shape[-3:-1])
