"""A convolution whose CPU gradient stays fast inside a loop.

XLA's fast CPU kernel needs channels last. It rearranges other convolutions to suit, as those of
a gradient are, but only outside loops. So the gradient here is written with channels last. That
rules out forward mode, which is why only gradient accumulation uses it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


def convolve_in_loop(
    x: Array, kernel: Array, strides: Sequence[int], padding: str, **options: Any
) -> Array:
    """`lax.conv_general_dilated` for channels last, strides of 1 and no dilation."""
    convolve: Callable[..., Array] = functools.partial(
        lax.conv_general_dilated, window_strides=strides, **options
    )
    window, grid = kernel.shape[:-2], tuple(range(len(strides)))

    @jax.custom_vjp
    def unpadded(x: Array, kernel: Array) -> Array:
        return convolve(x, kernel, padding="VALID")

    def backward(inputs: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
        x, kernel = inputs
        mirrored = jnp.flip(kernel, grid).swapaxes(-1, -2)
        dx = convolve(dy, mirrored, padding=[(w - 1, w - 1) for w in window])
        # The batch takes the place of the channels, and the cotangent that of the kernel.
        dkernel = convolve(x.swapaxes(0, -1), jnp.moveaxis(dy, 0, -2), padding="VALID")
        return dx, jnp.moveaxis(dkernel, 0, -2)

    unpadded.defvjp(lambda *inputs: (unpadded(*inputs), inputs), backward)
    pads = lax.padtype_to_pads(x.shape[1:-1], window, strides, padding)
    return unpadded(jnp.pad(x, [(0, 0), *pads, (0, 0)]), kernel)
