"""`nnx.Conv` with the convolutions that are fast on a CPU."""

from typing import Any

from flax import nnx
from jax import lax

from capsjax._draws import lecun_normal
from capsjax._kernels import convolve


def make_conv(*args: Any, **kwargs: Any) -> nnx.Conv:
    """An `nnx.Conv` with the fast CPU path."""
    kwargs.setdefault("kernel_init", lecun_normal)
    return nnx.Conv(*args, conv_general_dilated=convolve, **kwargs)


def suit_to_loop(model: nnx.Module) -> None:
    """Give all the model's convolutions that path: inside a loop, XLA's are ten times slower."""
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, nnx.Conv) and layer.conv_general_dilated is lax.conv_general_dilated:
            layer.conv_general_dilated = convolve
