"""Fingerprints of a user's model or rule, since a run stores no code."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from capsjax._kernels import chunking, implementation
from capsjax._runs._arrays import Arrays, Skeleton, modules_of
from capsjax._spec import describe_rule
from capsjax.data import Preprocessing
from capsjax.data._augment import apply_model
from capsjax.nn import Capsules
from capsjax.nn._routed import RoutedLayer

_KEPT_VALUES = 24


def outputs_on_made_up_input(
    skeleton: Skeleton, shapes: Arrays, preprocessing: Preprocessing
) -> tuple[tuple[float, ...], float]:
    """Some of a model's outputs, in evaluation and in training, and how far rounding moves them."""
    random = np.random.RandomState(0)  # NumPy never changes this stream.

    def made_up(x: Array) -> np.ndarray:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return np.zeros(x.shape, x.dtype)
        if len(x.shape) < 2:  # It may be a variance.
            return np.asarray(random.uniform(0.1, 0.9, x.shape), x.dtype)
        fan_in = math.prod(x.shape[:-1])
        return (random.standard_normal(x.shape) / math.sqrt(fan_in)).astype(x.dtype)

    def run(arrays: Arrays, images: jax.Array) -> jax.Array:
        evaluating, training = skeleton.fill(arrays), skeleton.fill(arrays)
        training.train()
        training.set_attributes(nnx.BatchNorm, axis_name=None, raise_if_not_found=False)
        found = [apply_model(x, images, preprocessing) for x in (evaluating, training)]
        found = [tuple(x) if isinstance(x, Capsules) else x for x in found]  # Without a mask.
        outputs = (x.ravel().astype(jnp.float32) for x in jax.tree.leaves(found))
        return jnp.concatenate([x[:: -(-x.size // _KEPT_VALUES)] for x in outputs if x.size])

    arrays = {name: made_up(shapes[name]) for name in sorted(shapes)}
    images = random.random_sample((2, *preprocessing.input_shape)).astype(np.float32)
    images *= 2 if preprocessing.is_array else 1  # So that token ids are not all 0.
    # On a CPU, so that every machine rounds alike.
    cpu = jax.local_devices(backend="cpu")[0]
    with jax.default_device(cpu), chunking(platform="cpu"), implementation("auto"):
        traced = jax.jit(run).trace(arrays, images)
        outputs = np.nan_to_num(traced.lower().compile()(arrays, images))
    return tuple(outputs.tolist()), 5e-2 if "f16[" in str(traced.jaxpr) else 5e-4


def _numbers(holder: object) -> dict[str, Any]:
    attributes = getattr(holder, "__dict__", {}).items()
    return {k: v for k, v in attributes if type(v) in (bool, int, float) and k[0] != "_"}


def traits_of(code: object) -> dict[str, Any]:
    """A rule's plain numbers, or a model's rules, rates and own numbers."""
    if not isinstance(code, nnx.Module):
        return _numbers(code)
    traits: dict[str, Any] = {}
    for prefix, module in modules_of(code).items():
        numbers = {}
        if isinstance(module, RoutedLayer):
            name = describe_rule(module.routing).name or "a rule of your own"
            numbers = _numbers(module.routing) | {"routing": name}
        elif isinstance(module, nnx.Dropout):
            numbers = {"rate": float(module.rate)}
        elif type(module).__module__.partition(".")[0] not in ("flax", "capsjax"):
            numbers = _numbers(module)
        traits |= {prefix + name: x for name, x in numbers.items()}
    return traits
