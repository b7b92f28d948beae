"""Weight initialisers that avoid one compilation per shape.

With JAX's default generator, a shape's values are the start of any longer flat draw. So outside
`jit` a few programs serve all the weights of a network.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array

_LENGTHS = (1 << 18, 1 << 22)
_WHOLE = np.nextafter(np.float32(-1), np.float32(0)), np.float32(1)
_WITHIN_TWO = np.float32(math.erf(-math.sqrt(2))), np.float32(math.erf(math.sqrt(2)))
_TRUNCATED_DEVIATION = 0.87962566103423978


@functools.partial(jax.jit, static_argnames="length")
def _flat(key: Array, low: Array, high: Array, length: int) -> Array:
    uniform = jax.random.uniform(key, (length,), jnp.float32, low, high)
    return np.float32(math.sqrt(2)) * jax.lax.erf_inv(uniform)


def _can_slice_longer_sample(key: Array, shape: Sequence[int]) -> bool:
    """Whether the start of a longer flat sample equals a sample of this shape."""
    options = jax.config.values
    is_default = options["jax_threefry_partitionable"] and not options["jax_enable_x64"]
    is_traced = isinstance(key, jax.core.Tracer) or isinstance(
        jax.random.key_data(key), jax.core.Tracer
    )
    fits = math.prod(shape) <= _LENGTHS[-1]
    return is_default and fits and not is_traced and jax.random.key_impl(key) == "threefry2x32"


def _sliced_sample(
    key: Array, shape: Sequence[int], limits: Sequence[ArrayLike], scale: float
) -> Array:
    size = math.prod(shape)
    flat = np.asarray(_flat(key, *limits, next(x for x in _LENGTHS if x >= size)))
    return jax.device_put(flat[:size].reshape(shape) * np.float32(scale))


def normal(key: Array, shape: Sequence[int], scale: float = 1.0) -> Array:
    """`scale * jax.random.normal(key, shape)`."""
    if _can_slice_longer_sample(key, shape):
        return _sliced_sample(key, shape, _WHOLE, scale)
    return scale * jax.random.normal(key, shape)


def for_each_key(draw: Callable[[Array], Array], keys: Array) -> Array | np.ndarray:
    """`jax.vmap(draw)(keys)`; outside `jit` as a NumPy array."""
    if _can_slice_longer_sample(keys, ()):
        return np.stack([draw(key) for key in keys])
    return jax.vmap(draw)(keys)


def _variance_scaling(
    gain: float, key: Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32
) -> Array:
    if dtype != jnp.float32 or not _can_slice_longer_sample(key, shape):
        return jax.nn.initializers.variance_scaling(gain, "fan_in", "truncated_normal")(
            key, shape, dtype
        )
    deviation = np.sqrt(np.float32(gain / math.prod(shape[:-1]))) / np.float32(_TRUNCATED_DEVIATION)
    return _sliced_sample(key, shape, _WITHIN_TWO, deviation)


def lecun_normal(key: Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> Array:
    """Flax's initialiser of that name."""
    return _variance_scaling(1, key, shape, dtype)


def he_normal(key: Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> Array:
    """Flax's initialiser of that name."""
    return _variance_scaling(2, key, shape, dtype)
