"""Routing of a sequence of vectors, with no votes (Heinsen 2022). The names are the paper's."""

import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax.routing._dynamic import RoutingResult
from capsjax.routing._problem import zero_unless
from capsjax.routing._vectors import standardize

_ITERATIONS, _EPSILON = 2, 1e-5

_matmul = functools.partial(jnp.matmul, precision="highest")


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def init_sequence(key: Array, d: int, m: int, h: int) -> dict[str, Array]:
    """The first weights, for tokens of d entries and m parents of h."""
    shapes_and_deviations = {
        "w_a": ((d, 1), 2 / math.sqrt(d)),
        "w_use": ((d, m), 1 / math.sqrt(d)),
        "w_ignore": ((d, m), 1 / math.sqrt(d)),
        "f1": ((m, d), 1),
        "f2": ((d, h), 2 / math.sqrt(d)),
        "g1": ((h, d), 1 / math.sqrt(h)),
        "g2": ((m, d), 1),
        "w_s": ((m,), 1 / math.sqrt(d)),
    }
    biases = {"b_a": 1, "b_use": m, "b_ignore": m, "b_f": (m, h), "b_g": (m, d), "b_s": m}
    weights = {name: jnp.zeros(shape) for name, shape in biases.items()}
    for number, (name, (shape, deviation)) in enumerate(shapes_and_deviations.items()):
        weights[name] = deviation * jax.random.normal(jax.random.fold_in(key, number), shape)
    return weights


@jax.jit
def route_sequence(w: Mapping[str, Array], x: Array, mask: Array | None) -> RoutingResult:
    """Route tokens `[..., n, d]`. `nn.SequenceCapsules` gives the equations."""
    is_real = jnp.ones(x.shape[:-1], bool) if mask is None else mask
    x = x if mask is None else zero_unless(mask, x)
    count = is_real.sum(-1)[..., None, None].astype(x.dtype)
    shrink = jax.lax.rsqrt(jnp.maximum(count, 1))  # z_i = x_i / sqrt(n)
    parents = len(w["f1"])

    # One product reads the tokens for all three maps.
    mapped = _matmul(x, jnp.concatenate([w["w_use"], w["w_ignore"], w["w_a"]], -1))
    use, ignore, activation = jnp.split(mapped, [parents, 2 * parents], -1)
    use = use + _like(w["b_use"], use)
    ignore = ignore + _like(w["b_ignore"], ignore)
    f = zero_unless(is_real, jax.nn.sigmoid(activation * shrink + _like(w["b_a"], activation)))

    couplings = jnp.full_like(use, 1 / parents)
    for iteration in range(1, _ITERATIONS + 1):
        used = f * couplings
        phi = use * used - ignore * (f - used)
        credit = phi.sum(-2)[..., None]
        mixed = _matmul(phi.mT, x) * shrink
        y = _matmul(mixed * _like(w["f1"], mixed), w["f2"])
        y += credit * _like(w["b_f"], y)
        poses = y if y.shape[-1] == 1 else standardize(y, _EPSILON)
        if iteration < _ITERATIONS:
            predicted = _matmul(poses, w["g1"])
            predicted = predicted * _like(w["g2"], predicted) + _like(w["b_g"], predicted)
            scores = _matmul(x, predicted.mT)
            scores = scores * _like(w["w_s"], scores) + _like(w["b_s"], scores)
            couplings = jax.nn.softmax(jax.nn.log_sigmoid(scores))
    activations = jax.nn.sigmoid(credit * shrink)[..., 0]
    return RoutingResult(poses, activations, zero_unless(is_real, couplings))


def _like(weight: Array, x: Array) -> Array:
    return jnp.broadcast_to(weight.astype(x.dtype), x.shape)
