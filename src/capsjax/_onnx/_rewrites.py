"""The primitives that ONNX lacks, in terms of those that it has."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

_SHIFT = 6  # From here up, the asymptotic series is exact in float32.


def _digamma(x: Array) -> Array:
    far = x + _SHIFT
    series = (
        jnp.log(far) - 1 / (2 * far) - 1 / (12 * far**2) + 1 / (120 * far**4) - 1 / (252 * far**6)
    )
    return series - sum(1 / (x + k) for k in range(_SHIFT))


def filling_gather(x: Array, indices: Array, **options: Any) -> Array:
    """A gather that gives `fill_value` for an index out of range, from one that clips it."""
    numbers, sizes = options["dimension_numbers"], options["slice_sizes"]
    found = lax.gather(x, indices, numbers, sizes, mode="clip")
    is_inside = jnp.ones(indices.shape[:-1], bool)
    for column, axis in enumerate(numbers.start_index_map):
        starts = lax.index_in_dim(indices, column, -1, keepdims=False)
        is_inside &= (starts >= 0) & (starts <= x.shape[axis] - sizes[axis])
    is_inside = jnp.expand_dims(is_inside, numbers.offset_dims)
    return jnp.where(is_inside, found, np.array(options["fill_value"], x.dtype))


def _integer_power(x: Array, y: int) -> Array:
    power = functools.reduce(jnp.multiply, [x] * abs(y)) if y else jnp.ones_like(x)
    return 1 / power if y < 0 else power


def _split(x: Array, sizes: Sequence[int], axis: int) -> list[Array]:
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [lax.slice_in_dim(x, start, end, axis=axis) for start, end in ends]


def _pool(combine: Callable[[Array, Array], Array], fill: float, x: Array, **options: Any) -> Array:
    margins = [
        (*ends, gap - 1)
        for ends, gap in zip(options["padding"], options["base_dilation"], strict=True)
    ]
    x = lax.pad(x, np.array(fill, x.dtype), margins)
    names = ("window_dimensions", "window_strides", "window_dilation")
    for axis, (window, stride, step) in enumerate(
        zip(*map(options.__getitem__, names), strict=True)
    ):
        if (window, stride) != (1, 1):
            room = x.shape[axis] - (window - 1) * step
            starts = range(0, window * step, step)
            x = functools.reduce(
                combine, [lax.slice_in_dim(x, k, k + room, stride, axis) for k in starts]
            )
    return x


REWRITES: dict[str, Callable[..., Any]] = {
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "digamma": _digamma,
    "erfc": lambda x: 1 - lax.erf(x),
    "expm1": lambda x: jnp.where(jnp.abs(x) < 1e-2, x + x * x / 2 + x**3 / 6, jnp.exp(x) - 1),
    "integer_pow": _integer_power,
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
    "log1p": lambda x: jnp.where(jnp.abs(x) < 1e-2, x - x * x / 2 + x**3 / 3, jnp.log(1 + x)),
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),  # ONNX Runtime's Sigmoid ends at 0 too soon.
    "ne": lambda x, y: ~(x == y),
    "not": lambda x: x.astype(jnp.int32) == 0 if x.dtype == bool else -x - np.ones((), x.dtype),
    "reduce_window_max": functools.partial(_pool, jnp.maximum, -np.inf),
    "reduce_window_sum": functools.partial(_pool, jnp.add, 0),
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "split": _split,
    "square": lambda x: x * x,
    "stack": lambda *x, axis: jnp.concatenate([jnp.expand_dims(y, axis) for y in x], axis),
    "unstack": lambda x, axis: [lax.index_in_dim(x, k, axis, False) for k in range(x.shape[axis])],
}
