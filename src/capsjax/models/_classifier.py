"""What the networks share: the call, its checks and the arithmetic of their grids."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from capsjax import nn
from capsjax._checks import at_least_float32, check_shape
from capsjax._errors import InputError, check_count, per_axis
from capsjax.nn._internal import trace

# The (window, stride) of each unpadded layer, from the image up.
Stack = Sequence[tuple[int, int]]


def receptive_field(stack: Stack) -> tuple[int, int]:
    """The pixels that one cell above `stack` sees along an axis, and the step between cells."""
    size, step = 1, 1
    for window, stride in stack:
        size, step = size + (window - 1) * step, step * stride
    return size, step


class Network(nnx.Module):
    """A network whose call can also return its couplings."""

    decoder: nn.Decoder | None
    # Each channel's mean, and its deviation. `train` has the network apply them, and not the
    # preprocessing, so that `run.model` takes images from 0 to 1 either way.
    _standardize: tuple[tuple[float, ...], ...] | None = None
    _takes_features = False  # While a run trains on a backbone's features, computed once.
    _poses_are_logits = False

    def __call__(self, images: Array, *, return_couplings: bool = False, **options: Any) -> Any:
        """Return the class `Capsules` of images `[..., height, width, channels]`.

        With `return_couplings`, return them and a dictionary of each routed layer's couplings.
        """
        if return_couplings:
            output, calls = trace(self, images, **options)
            found = {name: call.couplings for each in calls for name, call in each.items()}
            return output, {name: x for name, x in found.items() if x is not None}
        if not self._takes_features:
            self._check(images)
        if self._standardize:
            mean, deviation = (
                jnp.broadcast_to(jnp.array(x, jnp.float32), images.shape) for x in self._standardize
            )
            images = (images - mean) / deviation
        output = self._forward(images, **options)
        if isinstance(output, nn.Capsules):  # Losses and answers are not to round the poses again.
            return output.replace(poses=at_least_float32(output.poses))
        return output

    def _check(self, images: Array) -> None:
        raise NotImplementedError

    def _forward(self, images: Array) -> Any:
        raise NotImplementedError


class Classifier(Network):
    """A network for images of one size."""

    def __init__(self, input_shape: Sequence[int], num_classes: int, stack: Stack = ()) -> None:
        if not isinstance(input_shape, Sequence) or len(input_shape) != 3:
            raise InputError(f"input_shape must be (height, width, channels), not {input_shape}.")
        self.input_shape = per_axis("input_shape", input_shape, 3)
        check_count("num_classes", num_classes)
        self.num_classes = num_classes
        size, step = receptive_field(stack)
        if min(input_shape[:2]) < size:
            raise InputError(
                f"{type(self).__name__} needs images of at least {size}x{size}, but they are "
                f"{input_shape[0]}x{input_shape[1]}. Resize or pad them."
            )
        self._stack = tuple(stack)
        self._grid = tuple((pixels - size) // step + 1 for pixels in input_shape[:2])

    def _check(self, images: Array) -> None:
        expected = (*images.shape[:-3], *self.input_shape)
        check_shape("images", images, expected, "..., height, width, channels")


def standardize_inputs(network: Network, statistics: Sequence[Sequence[float]]) -> None:
    """Have a network scale each channel by a mean and a deviation."""
    network._standardize = tuple(map(tuple, statistics))


def has_backbone(model: object) -> bool:
    """Whether a model is a built-in network on a backbone."""
    return isinstance(model, Network) and hasattr(model, "backbone")


def take_features(network: Network) -> None:
    """Have a network take its backbone's features in place of images."""
    network._takes_features = True


def has_logits_as_poses(model: object) -> bool:
    """Whether a model's capsules only carry a plain classifier's logits."""
    return isinstance(model, Network) and model._poses_are_logits


def primary_extent(model: object, grid: Sequence[int]) -> list[float] | None:
    """The left, right, bottom and top of the primary capsules' grid, in pixels, if known."""
    if not isinstance(model, Classifier) or not model._stack:
        return None
    size, step = receptive_field(model._stack[:2])  # The convolution and the primary capsules.
    low = (size - step - 1) / 2
    return [low, low + step * grid[1], low + step * grid[0], low]
