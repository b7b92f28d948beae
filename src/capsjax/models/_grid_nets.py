"""The classifiers of the presets, for signals, recordings, bands and volumes."""

from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax import nn
from capsjax._checks import at_least_float32, check_shape
from capsjax.models._blueprint import POOLING_HEADS, Blueprint
from capsjax.models._classifier import Network
from capsjax.models._grid_stem import GridStem

_CNN_CHANNELS = 96


class _GridNet(Network):
    """A stem under some head. It takes a grid of any size, and a mask of its real cells."""

    primary: Any
    classes: Any

    def __init__(
        self,
        input_shape: Sequence[int],
        channels: int,
        sample_rate: int | None,
        skips: bool,
        **options: Any,
    ) -> None:
        self.input_shape = tuple(input_shape)
        self.rank = len(input_shape) - 1
        self.decoder = None
        self.stem = GridStem(input_shape, channels, sample_rate, skips, **options)

    def _check(self, images: Array) -> None:
        check_shape(
            "examples", images, (*images.shape[:-1], self.input_shape[-1]), "..., *grid, channels"
        )

    def _forward(self, images: Array, mask: Array | None = None) -> Any:
        mask = jnp.ones(images.shape[:-1], bool) if mask is None else mask
        return self._head(*self.stem(at_least_float32(images), mask))

    def __call__(self, images: Array, *, mask: Array | None = None, **options: Any) -> Any:
        return super().__call__(images, mask=mask, **options)

    def _head(self, features: Array, mask: Array) -> Any:
        raise NotImplementedError

    def _mean(self, features: Array, mask: Array) -> Array:
        axes = tuple(range(-self.rank - 1, -1))
        return features.sum(axes) / jnp.maximum(mask[..., None].sum(axes), 1).astype(features.dtype)

    def _window(self, below: int, types: int, stride: int, **options: Any) -> nn.ConvCapsules:
        return nn.ConvCapsules(below, types, (3,) * self.rank, stride, padding=1, **options)

    def _primary(self, features: Array, mask: Array) -> tuple[nn.Capsules, Array]:
        """A signal gets a masked margin, since parents past its end compete for its last cells."""
        if self.rank == 1:
            lead = [(0, 0)] * (mask.ndim - 1)
            features = jnp.pad(features, [*lead, (0, 2), (0, 0)])
            mask = jnp.pad(mask, [*lead, (0, 2)])
        return self.primary(features), mask

    def _classes(self, capsules: nn.Capsules, mask: Array) -> nn.Capsules:
        coordinates = None
        if self.rank == 1 and self.classes.coordinate_addition:  # As a share of its own length.
            places = (mask.cumsum(-1) - 0.5) / jnp.maximum(mask.sum(-1, keepdims=True), 1)
            coordinates = places[..., None]
        return self.classes(capsules, mask=mask, coordinates=coordinates)


def _strided(mask: Array, rank: int) -> Array:
    return mask[..., *[slice(None, None, 2)] * rank]


class GridCNN(_GridNet):
    """The stem's mean and maximum, and a linear layer. It returns logits."""

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        sample_rate: int | None = None,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(input_shape, _CNN_CHANNELS, sample_rate, False, dtype=dtype, rngs=rngs)
        self.classes = nnx.Linear(2 * _CNN_CHANNELS, num_classes, dtype=dtype, rngs=rngs)

    def _head(self, features: Array, mask: Array) -> Array:
        peaks = features.max(tuple(range(-self.rank - 1, -1)))
        return at_least_float32(
            self.classes(jnp.concatenate([self._mean(features, mask), peaks], -1))
        )


class GridMatrixCapsNet(_GridNet):
    """`MatrixCapsNet`, with the stem in place of its convolution."""

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        channels: int,
        types: Sequence[int],
        routing: nn.Routing,
        head: Literal["shared", "max_pool"] = "shared",
        coordinate_addition: bool = True,
        sample_rate: int | None = None,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        common: dict[str, Any] = {"dtype": dtype, "rngs": rngs}
        super().__init__(input_shape, channels, sample_rate, False, **common)
        b, c, d = types
        self.head = head
        self.primary = nn.PrimaryCapsules(channels, b, (1,) * self.rank, **common)
        self.conv_capsules_1 = self._window(b, c, 2, routing=routing, **common)
        self.conv_capsules_2 = self._window(c, d, 1, routing=routing, **common)
        self.classes = nn.ClassCapsules(
            d,
            num_classes,
            grid_rank=self.rank,
            coordinate_addition=coordinate_addition and head == "shared",
            routing=routing,
            **common,
        )

    def _head(self, features: Array, mask: Array) -> nn.Capsules:
        capsules, mask = self._primary(features, mask)
        capsules = self.conv_capsules_1(capsules, mask=mask)
        mask = _strided(mask, self.rank)
        capsules = self.conv_capsules_2(capsules, mask=mask)
        if self.head == "shared":
            return self._classes(capsules, mask)
        poses, activations = nn.max_pool(capsules, grid_rank=self.rank, mask=mask)
        cell = (None,) * self.rank
        return self.classes(nn.Capsules(poses[..., *cell, :, :, :], activations[..., *cell, :]))


class GridResidualCapsNet(_GridNet):
    """`ResidualCapsNet`, on the stem with skip connections."""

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
        sample_rate: int | None = None,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        common: dict[str, Any] = {"dtype": dtype, "rngs": rngs}
        width, self.head = 2 * channels, head
        super().__init__(input_shape, width, sample_rate, True, **common)
        if head == "average_pool":
            self.classes = nnx.Linear(width, num_classes, **common)
            return
        b, c = types
        routed: dict[str, Any] = common | {"routing": routing}
        self.primary = nn.PrimaryCapsules(width, b, (1,) * self.rank, **common)
        self.strided = self._window(b, c, 2, **routed)
        self.skipped = nnx.List(self._window(c, c, 1, **routed) for _ in range(depth))
        self.classes = nn.ClassCapsules(
            c, num_classes, grid_rank=self.rank, coordinate_addition=coordinate_addition, **routed
        )

    def _head(self, features: Array, mask: Array) -> Any:
        if self.head == "average_pool":
            return at_least_float32(self.classes(self._mean(features, mask)))
        capsules, mask = self._primary(features, mask)
        capsules = self.strided(capsules, mask=mask)
        mask = _strided(mask, self.rank)
        for layer in self.skipped:
            capsules = nn.add_skip(layer(capsules, mask=mask), capsules)
        return self._classes(capsules, mask)


CNN_FOR_ARRAYS = Blueprint(GridCNN)
MATRIX_FOR_ARRAYS = Blueprint(
    GridMatrixCapsNet, heads={"shared": (), "max_pool": ("coordinate_addition",)}
)
RESIDUAL_FOR_ARRAYS = Blueprint(GridResidualCapsNet, heads=POOLING_HEADS)
