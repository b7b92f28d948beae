"""ImageNet's ResNets (He, Zhang, Ren and Sun 2016), and the names of their published weights."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array

from capsjax.models._blocks import Block, Common, Norm, convolution

_TORCH_NAMES = {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "var"}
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

    def __init__(self, counts: Sequence[int], bottleneck: bool, **options: Unpack[Common]) -> None:
        self.conv1 = convolution(3, 64, 7, 2, **options)
        self.bn1 = Norm(64, fixed=True, **options)
        features = 64
        for stage, count in enumerate(counts):
            blocks = []
            for k in range(count):
                shape = (features, 64 << stage, 2 if stage and not k else 1)
                blocks.append(Block(*shape, bottleneck=bottleneck, fixed=True, **options))
                features = blocks[-1].outputs
            setattr(self, f"layer{stage + 1}", nnx.List(blocks))

    def __call__(self, images: Array) -> Array:
        return self.stages(images)[-1]

    def stages(self, images: Array) -> list[Array]:
        """The features of the last three stages, from the finest."""
        shape = (*images.shape[:-1], 3)
        means, deviations = (jnp.broadcast_to(jnp.array(x), shape) for x in (_MEANS, _DEVIATIONS))
        x = jax.nn.relu(self.bn1(self.conv1((images - means) / deviations)))
        x = _max_pool(x)
        found = []
        for stage in range(1, 5):
            for block in getattr(self, f"layer{stage}"):
                x = block(x)
            found.append(x)
        return found[-3:]


def from_torch(published: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Give PyTorch's arrays the names and layouts of `ResNet`'s."""
    arrays = {}
    for name, x in published.items():
        layer, _, theirs = name.rpartition(".")
        kind = "kernel" if x.ndim == 4 else _TORCH_NAMES.get(theirs)
        if kind and re.match("conv|bn|layer", layer):
            arrays[f"{layer.replace('.', '/')}/{kind}"] = (
                x.transpose(2, 3, 1, 0) if x.ndim == 4 else x
            )
    return arrays
