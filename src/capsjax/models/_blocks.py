"""Residual blocks. Their attributes are named as in the published ResNet weights."""

from typing import TypedDict, Unpack

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax._draws import he_normal
from capsjax.nn._convolution import make_conv


class Common(TypedDict):
    """The options that a network gives to all its layers."""

    dtype: DTypeLike | None
    rngs: nnx.Rngs


def convolution(
    inputs: int, outputs: int, side: int, stride: int = 1, rank: int = 2, **options: Unpack[Common]
) -> nnx.Conv:
    """A convolution with no bias, padded alike on all sides as PyTorch's is."""
    padding = "SAME" if stride == 1 or side == 1 else side // 2
    return make_conv(
        inputs, outputs, (side,) * rank, stride,
        padding=padding, use_bias=False, kernel_init=he_normal, **options,
    )  # fmt: skip


class Norm(nnx.BatchNorm):
    """Batch norm that starts in evaluation mode, and stays there if its statistics are fixed."""

    def __init__(self, features: int, *, fixed: bool, **options: Unpack[Common]) -> None:
        super().__init__(features, momentum=0.9, use_running_average=True, **options)
        self.fixed = fixed

    def __call__(self, x: Array, mask: Array | None = None) -> Array:  # type: ignore[override]
        return super().__call__(
            x, use_running_average=self.fixed or self.use_running_average, mask=mask
        )


class Block(nnx.Module):
    """Two 3x3 convolutions, or a bottleneck of three, and a skip connection."""

    def __init__(
        self,
        inputs: int,
        width: int,
        stride: int,
        *,
        bottleneck: bool,
        fixed: bool,
        **options: Unpack[Common],
    ) -> None:
        self.outputs = width * (4 if bottleneck else 1)
        shapes = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if bottleneck:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        self.count = len(shapes)
        for k, shape in enumerate(shapes, 1):
            setattr(self, f"conv{k}", convolution(*shape, **options))
            setattr(self, f"bn{k}", Norm(shape[1], fixed=fixed, **options))
        shortcut: list[nnx.Module] = []
        if (inputs, stride) != (self.outputs, 1):
            shortcut.append(convolution(inputs, self.outputs, 1, stride, **options))
            shortcut.append(Norm(self.outputs, fixed=fixed, **options))
        self.downsample = nnx.List(shortcut)

    def __call__(self, x: Array) -> Array:
        y = x
        for k in range(1, self.count + 1):
            y = getattr(self, f"bn{k}")(getattr(self, f"conv{k}")(jax.nn.relu(y) if k > 1 else y))
        for layer in self.downsample:
            x = layer(x)
        return jax.nn.relu(x + y)
