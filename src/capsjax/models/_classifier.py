"""What all the networks share: the call, its checks and the arithmetic of their grids."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from flax import nnx
from jaxtyping import Array

from capsjax._checks import check_count, check_shape, per_axis
from capsjax.nn import Capsules, Decoder

# The (window, stride) of each unpadded layer, from the image up.
Stack = Sequence[tuple[int, int]]


class Stage(NamedTuple):
    """The output of one of a network's layers, named like the attribute that holds the layer."""

    name: str
    output: Array | Capsules
    couplings: Array | None = None


def receptive_field(stack: Stack) -> tuple[int, int]:
    """The pixels that one cell above `stack` sees along an axis, and the step between cells."""
    size, step = 1, 1
    for window, stride in stack:
        size, step = size + (window - 1) * step, step * stride
    return size, step


class Classifier(nnx.Module):
    """A network written as a sequence of named stages."""

    decoder: Decoder | None

    def __init__(self, input_shape: Sequence[int], num_classes: int, stack: Stack) -> None:
        if not isinstance(input_shape, Sequence) or len(input_shape) != 3:
            raise ValueError(f"input_shape must be (height, width, channels), not {input_shape}.")
        self.input_shape = per_axis("input_shape", input_shape, 3)
        check_count("num_classes", num_classes)
        self.num_classes = num_classes
        size, step = receptive_field(stack)
        if min(input_shape[:2]) < size:
            raise ValueError(
                f"{type(self).__name__} needs images of at least {size}x{size}, but they are "
                f"{input_shape[0]}x{input_shape[1]}. Resize or pad them."
            )
        self._stack = tuple(stack)
        self._grid = tuple((pixels - size) // step + 1 for pixels in input_shape[:2])

    def __call__(self, images: Array, *, return_couplings: bool = False) -> Any:
        """Return the class `Capsules` of images `[..., height, width, channels]`.

        With `return_couplings`, return them and a dictionary of each routed layer's couplings.
        """
        expected = (*images.shape[:-3], *self.input_shape)
        check_shape("images", images, expected, "..., height, width, channels")
        stages = list(self._stages(images, return_couplings))
        couplings = {stage.name: stage.couplings for stage in stages if stage.couplings is not None}
        return (stages[-1].output, couplings) if return_couplings else stages[-1].output

    def _stages(self, images: Array, couplings: bool) -> Iterator[Stage]:
        raise NotImplementedError

    def _routed(self, name: str, children: Any, couplings: bool, **options: Any) -> Stage:
        output = getattr(self, name)(children, return_couplings=couplings, **options)
        return Stage(name, *output) if couplings else Stage(name, output)
