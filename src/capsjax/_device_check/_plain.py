"""Routing as most JAX code writes it, to be timed beside capsjax's. Votes are `[n, I, J, D]`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

_ITERATIONS = 3


def dynamic(votes: Array, activations: Array) -> tuple[Array, Array]:
    """The parents' poses and activations. The children's activations have no part."""
    logits = jnp.zeros(votes.shape[:-1])
    for _ in range(_ITERATIONS):
        total = jnp.einsum("nij,nijd->njd", jax.nn.softmax(logits), votes)
        length = jnp.linalg.norm(total, axis=-1, keepdims=True)
        poses = total * length / (1 + length**2)
        logits += jnp.einsum("nijd,njd->nij", votes, poses)
    return poses, jnp.linalg.norm(poses, axis=-1)


def em(votes: Array, activations: Array) -> tuple[Array, Array]:
    """The parents' poses and activations."""
    couplings = jnp.full(votes.shape[:-1], 1 / votes.shape[-2])
    for _ in range(_ITERATIONS):
        weights = (couplings * activations[..., None])[..., None]
        mass = weights.sum(1, keepdims=True) + 1e-9
        means = (weights * votes).sum(1, keepdims=True) / mass
        squares = jnp.square(votes - means)
        variances = (weights * squares).sum(1, keepdims=True) / mass + 1
        logits = -0.01 * (mass * jnp.log(variances) / 2).sum(-1)
        log_densities = -(squares / variances + jnp.log(variances)).sum(-1) / 2
        couplings = jax.nn.softmax(jax.nn.log_sigmoid(logits) + log_densities)
    return means[:, 0], jax.nn.sigmoid(logits[:, 0])
