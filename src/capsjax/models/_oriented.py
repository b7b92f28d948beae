"""A network whose class capsules turn with the image."""

import itertools
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax import nn
from capsjax._checks import at_least_float32
from capsjax._errors import InputError
from capsjax._turning import places
from capsjax.models._blocks import Common, Norm
from capsjax.models._classifier import Classifier

_EM = nn.EMRouting()
_FIRST_WINDOW, _WINDOW, _LARGEST_GRID = 7, 5, 8


def _halved(x: Array) -> Array:
    """Blur and shrink `[..., height, width, rows, channels]` evenly about its middle.

    It adds slices, because XLA cannot compile the same as a matrix product for an H100.
    """
    for axis in (x.ndim - 4, x.ndim - 3):
        side = x.shape[axis]
        taps = (1, 2, 1) if side % 2 else (1, 3, 3, 1)
        padded = jnp.pad(x, [(1, 1) if k == axis else (0, 0) for k in range(x.ndim)])
        x = jnp.zeros((), x.dtype)
        for first, tap in enumerate(taps):
            cells = jax.lax.slice_in_dim(padded, first, first + side - 1 + side % 2, 2, axis)
            x = x + cells * (tap / sum(taps))
    return x


class OrientedCapsNet(Classifier):
    """Oriented convolutions, which halve the grid until it is small, and capsules above them.

    With `head="average_pool"`, the control, a mean and a linear layer take the capsules' place.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        channels: int = 8,
        types: Sequence[int] = (8,),
        routing: nn.Routing = _EM,
        head: Literal["shared", "average_pool"] = "shared",
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(input_shape, num_classes, [(_FIRST_WINDOW, 1)])
        if self.rank != 2:
            raise InputError(f"Oriented networks take pictures, not the shape {input_shape}.")
        common: Common = {"dtype": dtype, "rngs": rngs}
        halvings = max(2, int(np.ceil(np.log2(max(self._grid) / _LARGEST_GRID))))
        widths = [channels * (2 + k) // 2 for k in range(halvings + 1)]
        first = nn.OrientedConv(
            input_shape[2],
            channels,
            _FIRST_WINDOW,
            from_image=True,
            padding="VALID",
            use_bias=False,
            **common,
        )
        others = (
            nn.OrientedConv(a, b, _WINDOW, use_bias=False, **common)
            for a, b in itertools.pairwise(widths)
        )
        self.convs = nnx.List([first, *others])
        self.norms = nnx.List(Norm(width, fixed=False, **common) for width in widths)
        self.head, self.decoder, self._stack = head, None, ()
        self.classes: nn.ClassCapsules | nnx.Linear
        if head == "average_pool":
            self.classes = nnx.Linear(widths[-1], num_classes, **common)
            return
        self.primary = nn.OrientedPrimaryCapsules(widths[-1], types[0], **common)
        self.classes = nn.ClassCapsules(
            types[0],
            num_classes,
            pose_shape=self.primary.pose_shape,
            out_columns=4,
            routing=routing,
            **common,
        )

    def _features(self, images: Array) -> Array:
        x = images
        for k, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            x = jax.nn.relu(norm(conv(_halved(x) if k else x)))
        return x

    def _head(self, x: Array, mask: Array | None) -> nn.Capsules | Array:
        grid = x.shape[-4:-2]
        # The corners would leave the image at other angles than quarter turns.
        is_within = np.linalg.norm(places(*grid), axis=-1) <= max(grid) / 2
        if isinstance(self.classes, nnx.Linear):
            kept = jnp.broadcast_to(is_within[:, :, None, None], x.shape)
            return at_least_float32(self.classes(x.mean((-4, -3, -2), where=kept)))
        return self.classes(self.primary(x), mask=jnp.broadcast_to(is_within, x.shape[:-2]))
