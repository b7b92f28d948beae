"""`nnx.Conv` with the convolutions that are fast on a CPU."""

import functools
from typing import Any

from flax import nnx
from jax import lax

from capsjax._kernels import convolve
from capsjax.nn._routed import RoutedLayer

_PLAIN = (convolve, lax.conv_general_dilated)


def make_conv(*args: Any, **kwargs: Any) -> nnx.Conv:
    """An `nnx.Conv` with the fast CPU path."""
    return nnx.Conv(*args, conv_general_dilated=convolve, **kwargs)


def suit_to_loop(model: nnx.Module) -> None:
    """Change the model's convolutions so that their gradients are fast inside a loop."""
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, nnx.Conv) and layer.conv_general_dilated in _PLAIN:
            layer.conv_general_dilated = functools.partial(convolve, in_loop=True)
        elif isinstance(layer, RoutedLayer):
            layer._shape = nnx.static(layer._shape._replace(in_loop=True))
