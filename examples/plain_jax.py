"""A routing function in plain JAX."""

import jax
import jax.numpy as jnp

import capsjax


@jax.jit
@jax.value_and_grad
def loss(weights: jax.Array, children: jax.Array, labels: jax.Array) -> jax.Array:
    votes = jnp.einsum("niq,ijqd->nijd", capsjax.squash(children), weights)
    return capsjax.margin_loss(capsjax.dynamic_routing(votes).activations, labels).mean()


children = jax.random.normal(jax.random.key(0), (6, 12, 8))
labels = jnp.arange(6) % 3
weights = 0.1 * jax.random.normal(jax.random.key(1), (12, 3, 8, 16))
losses = []
for _ in range(30):
    value, grads = loss(weights, children, labels)
    weights -= grads
    losses.append(float(value))
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
