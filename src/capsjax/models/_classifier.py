"""The networks' base classes: the call, its checks and the arithmetic of their grids."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from capsjax import nn
from capsjax._checks import at_least_float32, check_shape
from capsjax._errors import InputError, check_count, per_axis
from capsjax.nn._tracing import trace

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

    def _forward(self, images: Array) -> nn.Capsules | Array:
        raise NotImplementedError


class Classifier(Network):
    """A stem, which gives a grid of features, and a head, which gives the classes.

    The stem is the network's own, for examples of one size, or with `any_size` a `StridedStem`.
    """

    stem: Any

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        stack: Stack = (),
        any_size: bool = False,
    ) -> None:
        if not isinstance(input_shape, Sequence) or not 2 <= len(input_shape) <= 4:
            raise InputError(
                "input_shape must be (height, width, channels), or the same with 1 or 3 axes, not "
                f"{input_shape}."
            )
        check_count("num_classes", num_classes)
        self.input_shape = per_axis("input_shape", input_shape, len(input_shape))
        self.num_classes = num_classes
        self.rank = len(input_shape) - 1
        self.any_size = any_size
        self._stack = () if any_size else tuple(stack)
        size, step = receptive_field(self._stack)
        if min(input_shape[:-1]) < size:
            least, given = ("x".join(map(str, x)) for x in ([size] * self.rank, input_shape[:-1]))
            raise InputError(
                f"{type(self).__name__} needs examples of at least {least}, but they are {given}. "
                "Resize or pad them."
            )
        self._grid = tuple((side - size) // step + 1 for side in input_shape[:-1])

    def __call__(self, images: Array, *, mask: Array | None = None, **options: Any) -> Any:
        """Return the class `Capsules`, or the logits, of examples `[..., *grid, channels]`.

        With `any_size`, `mask` is `[..., *grid]`, and True where an example is not padding. With
        `return_couplings`, a dictionary of each routed layer's couplings is returned too.
        """
        if mask is not None and not self.any_size:
            raise InputError("Only a network with any_size=True takes a mask.")
        return super().__call__(images, mask=mask, **options)

    def _check(self, images: Array) -> None:
        fixed = self.input_shape[-1:] if self.any_size else self.input_shape
        axes = "height, width" if self.rank == 2 else "*grid"
        expected = (*images.shape[: -len(fixed)], *fixed)
        check_shape("images", images, expected, f"..., {axes}, channels")

    def _forward(self, images: Array, mask: Array | None = None) -> nn.Capsules | Array:
        if self.any_size:
            return self._head(*self.stem(images, mask))
        return self._head(self._features(images), None)

    def _features(self, images: Array) -> Array:
        """What the network's own stem gives."""
        return self.stem(images)

    def _head(self, features: Array, mask: Array | None) -> nn.Capsules | Array:
        raise NotImplementedError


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
    if not isinstance(model, Classifier) or not model._stack or model.rank != 2:
        return None
    size, step = receptive_field(model._stack[:2])  # The convolution and the primary capsules.
    low = (size - step - 1) / 2
    return [low, low + step * grid[1], low + step * grid[0], low]
