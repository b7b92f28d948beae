"""`nnx.Conv` with the convolutions that are fast on a CPU."""

import functools
from typing import Any

from flax import nnx

from capsjax._kernels import convolve


def make_conv(*args: Any, **kwargs: Any) -> nnx.Conv:
    """An `nnx.Conv` with the fast CPU path."""
    return nnx.Conv(*args, conv_general_dilated=convolve, **kwargs)


def suit_to_loop(model: nnx.Module) -> None:
    """Change the model's convolutions so that their gradients are fast inside a loop."""
    model.set_attributes(conv_general_dilated=functools.partial(convolve, in_loop=True))
