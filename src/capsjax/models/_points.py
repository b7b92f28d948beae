"""A network whose class capsules turn with a solid object."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from capsjax import nn
from capsjax._checks import check_shape
from capsjax._errors import InputError
from capsjax.models._classifier import Network

_DYNAMIC = nn.DynamicRouting()
_COLUMNS = 8


class PointCapsNet(Network):
    """`nn.PointCapsules` under class capsules.

    With `head="average_pool"`, the control, a mean and a linear layer take the routing's place.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        channels: int = 64,
        types: Sequence[int] = (4,),
        depth: int = 2,
        routing: nn.Routing = _DYNAMIC,
        head: Literal["shared", "average_pool"] = "shared",
        rngs: nnx.Rngs,
    ) -> None:
        if input_shape[-1] != 3:
            raise InputError(
                f"This network takes x, y and z alone, but a point has {input_shape[-1]} numbers. "
                "Leave out normals, which turn. For colours, use nn.PointCapsules yourself."
            )
        self.head, self.decoder = head, None
        self.primary = nn.PointCapsules(
            types[0],
            columns=_COLUMNS,
            channels=channels,
            depth=depth,
            rngs=rngs,
        )
        self.classes: nn.ClassCapsules | nnx.Linear
        if head == "average_pool":
            self.classes = nnx.Linear(types[0] * _COLUMNS, num_classes, rngs=rngs)
            return
        self.classes = nn.ClassCapsules(
            types[0],
            num_classes,
            grid_rank=1,
            pose_shape=self.primary.pose_shape,
            routing=routing,
            rngs=rngs,
        )

    def _check(self, clouds: Array) -> None:
        check_shape("clouds", clouds, (*clouds.shape[:-1], 3), "..., points, 3")

    def _forward(self, clouds: Array, mask: Array | None = None) -> nn.Capsules | Array:
        capsules = self.primary(clouds, mask=mask)
        if isinstance(self.classes, nn.ClassCapsules):
            return self.classes(capsules)
        assert capsules.mask is not None
        rows = capsules.activations[..., None] * capsules.poses[..., 3, :]
        rows = jnp.where(capsules.mask[..., None], jax.lax.collapse(rows, rows.ndim - 2), 0)
        return self.classes(rows.sum(-2) / jnp.maximum(capsules.mask.sum(-1, keepdims=True), 1))

    def __call__(self, images: Array, *, mask: Array | None = None, **options: Any) -> Any:
        return super().__call__(images, mask=mask, **options)
