"""Self-attention routing inside an Equinox module."""

import equinox as eqx
import jax
import jax.numpy as jnp

import capsjax


class CapsuleHead(eqx.Module):
    weights: jax.Array
    prior: jax.Array

    def __call__(self, children: jax.Array) -> jax.Array:
        votes = jnp.einsum("iq,ijqd->ijd", children, self.weights)
        return capsjax.self_attention_routing(votes, prior=self.prior).activations


@eqx.filter_jit
def step(head: CapsuleHead, x: jax.Array, y: jax.Array) -> tuple[CapsuleHead, jax.Array]:
    value, grads = eqx.filter_value_and_grad(
        lambda head: capsjax.margin_loss(jax.vmap(head)(x), y).mean()
    )(head)
    return eqx.apply_updates(head, jax.tree.map(jnp.negative, grads)), value


children = jax.random.normal(jax.random.key(0), (6, 12, 8))
labels = jnp.arange(6) % 3
head = CapsuleHead(0.05 * jax.random.normal(jax.random.key(1), (12, 3, 8, 16)), jnp.zeros((12, 3)))
losses = []
for _ in range(30):
    head, value = step(head, children, labels)
    losses.append(float(value))
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
