"""Routing of a sequence of vectors, with no votes (Heinsen 2022). The names are the paper's."""

import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._core import Parents, standardize, zero_unless
from capsjax._errors import check_count

_ITERATIONS, _EPSILON = 2, 1e-5

_matmul = functools.partial(jnp.matmul, precision="highest")


@functools.partial(jax.jit, static_argnames=("in_features", "out_capsules", "out_features"))
def init_sequence(
    key: Array, in_features: int, out_capsules: int, out_features: int
) -> dict[str, Array]:
    """The first parameters for `route_sequence`.

    Args:
        key: A random key.
        in_features: A token's entries.
        out_capsules: The parents, J.
        out_features: A parent's entries.
    """
    check_count("in_features", in_features)
    check_count("out_capsules", out_capsules)
    check_count("out_features", out_features)
    d, m, h = in_features, out_capsules, out_features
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


def sequence_routing(
    w: Mapping[str, Array], x: Array, mask: Array | None, pair_mask: Array | None
) -> Parents:
    """The equations of `route_sequence`, for tokens `[..., n, d]` and pairs `[..., n, J]`.

    Under a pair mask, every real token must have a parent.
    """
    is_real = jnp.ones(x.shape[:-1], bool) if mask is None else mask
    x = zero_unless(mask, x)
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
    if pair_mask is not None:
        f = jnp.where(pair_mask, f, 0.0)
        couplings = jax.nn.softmax(jnp.zeros_like(use), where=pair_mask)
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
            couplings = jax.nn.softmax(jax.nn.log_sigmoid(scores), where=pair_mask)
    logits = (credit * shrink)[..., 0]
    couplings = zero_unless(is_real, couplings)
    return Parents(poses, jax.nn.sigmoid(logits), couplings, {"logits": logits})


def _like(weight: Array, x: Array) -> Array:
    return jnp.broadcast_to(weight.astype(x.dtype), x.shape)
