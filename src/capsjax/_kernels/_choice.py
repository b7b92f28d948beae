"""Whether the native kernel may be used, must be, and can be."""

import contextlib
import functools
import logging
import typing
from collections.abc import Iterator, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from capsjax._core import Problem, chosen, has_primitives
from capsjax._errors import InputError
from capsjax._kernels._chunks import Chunking
from capsjax._kernels._libraries import load_library
from capsjax._kernels._operation import Library

Implementation = Literal["auto", "native", "jax", "standard"]

EXPORTING = "the sizes are symbolic, as in an export"

# The device check tries the GPU kernel's launch shapes through this.
launch_shape = jax.make_user_context(0)


@contextlib.contextmanager
def implementation(name: Implementation) -> Iterator[None]:
    """Choose what computes the routed layers and functions. Values agree to rounding.

    The setting is read when a function is traced and is part of `jax.jit`'s cache key, so it also
    applies to functions that were called before. Whatever it is, forward mode, higher derivatives
    and exports use the JAX equations.

    Args:
        name: `"auto"`, the default, takes whatever is cheapest for the sizes. `"native"` has the
            native kernel run the whole rule, and raises a `ValueError` that says why where it
            cannot. `"jax"` uses no native code. `"standard"` also uses none of capsjax's own JAX
            primitives, and no chunks unless `chunking` sets a budget. It is slower, and is for
            converters such as jax2onnx.

    Examples:
        >>> with implementation("jax"):
        ...     pass  # call or train a model here
    """
    if name not in typing.get_args(Implementation):
        raise InputError(
            f'implementation must be "auto", "native", "jax" or "standard", but is {name!r}.'
        )
    with chosen(name):
        yield


def is_demanded() -> bool:
    """Whether falling back to the JAX equations is an error."""
    return chosen.value == "native"


def is_declined() -> bool:
    """Whether the JAX equations were asked for."""
    return chosen.value == "jax" or not has_primitives()


def library_of(problem: Problem) -> Library | str:
    """The library for a routing problem, or why there is none."""
    return find_library(problem.dtype, (problem.examples, problem.positions, problem.children))


def find_library(dtype: DTypeLike, sizes: Sequence[int]) -> Library | str:
    """The library for arrays of a type and of some sizes, or why there is none."""
    platform = Chunking.current().expected_platform
    if is_declined():
        return 'the implementation is "jax"'
    if any(map(jax.export.is_symbolic_dim, sizes)):
        return EXPORTING
    if dtype not in (jnp.float32, jnp.bfloat16):
        return f"it does not compute in {jnp.dtype(dtype).name}"
    found = load_library(platform)
    if isinstance(found, Library) or platform != "cpu":
        return found
    reason = f"{found}; install a C++17 compiler and then capsjax again"
    if not is_demanded() and platform == jax.default_backend() == "cpu":
        _say_once(f"capsjax routes several times slower without its native kernel: {reason}.")
    return reason


@functools.cache
def _say_once(text: str) -> None:
    logging.getLogger("capsjax").warning(text)
