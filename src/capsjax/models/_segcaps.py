"""SegCaps (LaLonde and Bagci 2018)."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax import nn
from capsjax._checks import at_least_float32, check_rank, check_shape
from capsjax._core import capsule_length, squash
from capsjax._errors import InputError, check_count
from capsjax.models._classifier import Network
from capsjax.nn._convolution import make_conv

_DYNAMIC = nn.DynamicRouting()
# A layer's own first values suit a few layers. Thirteen saturate the squash and learn slowly.
_KERNEL_SCALE, _BIAS_SCALE = 0.6, 0.1
# Layers 2 to 12: the window, the stride, the types and the pose's length. A layer with a fifth
# entry is transposed, and the capsules of the layer with that number are appended to its own.
_LAYERS: tuple[tuple[int, ...], ...] = (
    (5, 2, 2, 16),
    (5, 1, 4, 16),
    (5, 2, 4, 32),
    (5, 1, 8, 32),
    (5, 2, 8, 64),
    (5, 1, 8, 32),
    (4, 2, 8, 32, 5),
    (5, 1, 4, 32),
    (4, 2, 4, 16, 3),
    (5, 1, 4, 16),
    (4, 2, 2, 16, 1),
)


class SegCaps(Network):
    """A U-shaped capsule network of 13 layers, with class capsules at every pixel.

    It maps `[..., *grid, channels]` of any size to `Capsules` with activations
    `[..., *grid, num_classes]`. Class 0 is the background. As in the paper it has no capsule:
    its pose is zero, and its activation is 1 less the highest of the others.

    Departures: the first layer's features are squashed before they vote, the initialisers are the
    rule's own, scaled down, and there is no reconstruction network.

    Args:
        input_shape: `(height, width, channels)`, or the same with 1 or 3 axes.
        num_classes: The classes, with the background. With 1, only the foreground is returned.
        width: Scales every layer's types and pose length; 1 is the paper's.
        window: The side of the windows that are 5x5 in the paper; by default 5, or 9 on a signal.
        routing: The rule. The second layer, which has one child type, does not iterate.
        dtype: The precision of the computation; parameters and routing statistics are float32.
        rngs: The source of random first values.

    Examples:
        >>> model = nnx.eval_shape(lambda: SegCaps((512, 512, 1), 2, rngs=nnx.Rngs(0)))
        >>> sum(p.size for p in jax.tree.leaves(nnx.state(model, nnx.Param)))
        1416112

    References:
        LaLonde and Bagci 2018, Capsules for Object Segmentation.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        width: float = 1.0,
        window: int | None = None,
        routing: nn.Routing = _DYNAMIC,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_count("num_classes", num_classes)
        if (rank := len(input_shape) - 1) not in (1, 2, 3) or not width > 0:
            raise InputError(
                "SegCaps needs an input_shape of 1 to 3 axes and the channels, and a width above "
                f"0, but has {tuple(input_shape)} and {width}."
            )
        window = window or (9 if rank == 1 else 5)
        self.input_shape = tuple(input_shape)
        self.num_classes = num_classes
        self.decoder = None
        sizes = {1: (1, max(2, round(16 * width)))}  # Each layer's types and pose length.
        self.conv = make_conv(
            input_shape[-1], sizes[1][1], (window,) * rank, dtype=dtype, rngs=rngs
        )

        def layer(kind: Any, below: int, parents: tuple[int, int], side: int, stride: int) -> Any:
            rule: Any = routing
            side = window if side == 5 else side
            if below == 1 and hasattr(rule, "iterations"):
                rule = dataclasses.replace(rule, iterations=1)
            made = kind(
                sizes[below][0], parents[0], (side,) * rank, stride,
                padding="SAME", sum_window=True, pose_shape=(1, sizes[below][1]),
                out_columns=parents[1], routing=rule, dtype=dtype, rngs=rngs,
            )  # fmt: skip
            made.kernel[...] *= _KERNEL_SCALE
            if "bias" in made.routing_params:
                made.routing_params["bias"][...] *= _BIAS_SCALE
            return made

        layers = []
        for below, (side, stride, types, length, *skip) in enumerate(_LAYERS, 1):
            types, length = (max(2, round(size * width)) for size in (types, length))
            kind = nn.ConvTransposeCapsules if skip else nn.ConvCapsules
            layers.append(layer(kind, below, (types, length), side, stride))
            sizes[below + 1] = (types + sum(sizes[k][0] for k in skip), length)
        self.layers = nnx.List(layers)
        self.classes = layer(nn.ConvCapsules, 12, (max(1, num_classes - 1), sizes[1][1]), 1, 1)

    def _check(self, images: Array) -> None:
        axes = (*["grid"] * (len(self.input_shape) - 1), "channels")
        check_rank("images", images, axes)
        check_shape("images", images, (*images.shape[:-1], self.input_shape[-1]), ", ".join(axes))

    def _forward(self, images: Array) -> nn.Capsules:
        poses = squash(at_least_float32(jax.nn.relu(self.conv(images))))[..., None, None, :]
        lengths = capsule_length(poses, axis=(-2, -1))
        outputs = [nn.Capsules(poses.astype(self.classes.dtype or poses.dtype), lengths)]
        for layer, (_, _, _, _, *skip) in zip(self.layers, _LAYERS, strict=True):
            capsules = layer(outputs[-1])
            for appended in (outputs[number - 1] for number in skip):
                # An odd side has grown by one.
                grid = appended.activations.shape[-len(self.input_shape) : -1]
                within = (*[slice(None)] * (images.ndim - len(self.input_shape)), *map(slice, grid))
                capsules = nn.concatenate([nn.Capsules(*(x[within] for x in capsules)), appended])
            outputs.append(capsules)
        classes = self.classes(outputs[-1])
        if self.num_classes == 1:
            return classes
        background = 1 - classes.activations.max(-1, keepdims=True)
        return nn.concatenate(
            [nn.Capsules(jnp.zeros_like(classes.poses[..., :1, :, :]), background), classes]
        )
