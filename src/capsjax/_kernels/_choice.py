"""Whether a layer is routed by the native kernel or by the JAX equations."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from capsjax._checks import InputError
from capsjax._kernels._chunks import Chunking
from capsjax._kernels._libraries import load_library
from capsjax._kernels._native import Library, gpu_obstacle

Implementation = Literal["auto", "native", "jax"]

_choice = jax.make_user_context("auto")
_REMEDIES = {
    "cpu": "install a C++17 compiler and then capsjax again",
    "gpu": "install capsjax again with nvcc on the path and CAPSJAX_CUDA_ARCH=native",
}


class NoKernelError(InputError):
    """The native kernel was demanded, and cannot do the work."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f'The native kernel cannot be used: {self.reason}. Use the implementation "auto".'


@contextlib.contextmanager
def implementation(name: Implementation) -> Iterator[None]:
    """Choose what computes EM, dynamic and uniform routing. Values agree to rounding.

    The setting is read when a function is traced and is part of `jax.jit`'s cache key, so it also
    applies to functions that were called before. Whatever it is, forward mode, higher derivatives
    and exports use the JAX equations.

    Args:
        name: `"auto"`, the default, takes the native kernel wherever it applies, and the JAX
            equations elsewhere. `"native"` raises a `ValueError` that says why, where the kernel
            does not apply. `"jax"` never takes it.

    Examples:
        >>> with implementation("jax"):
        ...     pass  # call or train a model here
    """
    if name not in ("auto", "native", "jax"):
        raise InputError(f'implementation must be "auto", "native" or "jax", but is {name!r}.')
    with _choice(name):
        yield


def is_demanded() -> bool:
    """Whether falling back to the JAX equations is an error."""
    return _choice.value == "native"


def is_declined() -> bool:
    """Whether the JAX equations were asked for."""
    return _choice.value == "jax"


def decline(reason: str) -> None:
    """Note why the kernel does not apply, which is an error only if it was demanded."""
    if is_demanded():
        raise NoKernelError(reason)


def choose_library(dtype: DTypeLike, pose: tuple[int, int, int], children: int) -> Library | None:
    """The library for votes of `dtype` from a `(rows, columns, out_columns)` product, if any."""
    platform = Chunking.current().expected_platform
    if is_declined():
        return None
    if dtype not in (jnp.float32, jnp.bfloat16):
        reason = f"it does not compute in {jnp.dtype(dtype).name}"
    elif platform == "gpu" and (obstacle := gpu_obstacle(pose, children)):
        reason = obstacle
    elif isinstance(found := load_library(platform), Library):
        return found
    elif platform not in _REMEDIES:
        reason = found
    else:
        reason = f"{found}; {_REMEDIES[platform]}"
        if not is_demanded() and platform == jax.default_backend() == "cpu":
            _say_once(f"capsjax routes several times slower without its native kernel: {reason}.")
    decline(reason)
    return None


@functools.cache
def _say_once(text: str) -> None:
    logging.getLogger("capsjax").warning(text)
