"""EM routing inside a Flax Linen module."""

import jax
import jax.numpy as jnp
from flax import linen

import capsjax


class CapsuleHead(linen.Module):
    """Each token is a child; its votes and activation are linear in its features."""

    classes: int

    @linen.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        votes = linen.DenseGeneral((self.classes, 4))(tokens)
        activations = linen.sigmoid(linen.Dense(1)(tokens))[..., 0]
        beta_u = self.param("beta_u", linen.initializers.zeros, self.classes)
        beta_a = self.param("beta_a", linen.initializers.zeros, self.classes)
        return capsjax.em_routing(votes, activations, beta_u, beta_a).activations


head = CapsuleHead(classes=3)
tokens = jax.random.normal(jax.random.key(0), (6, 12, 8))
labels = jnp.arange(6) % 3
params = jax.jit(head.init)(jax.random.key(1), tokens)


@jax.jit
def step(params: dict) -> tuple[dict, jax.Array]:
    value, grads = jax.value_and_grad(
        lambda params: capsjax.spread_loss(head.apply(params, tokens), labels, 0.2).mean()
    )(params)
    return jax.tree.map(lambda x, grad: x - grad, params, grads), value


losses = []
for _ in range(100):
    params, value = step(params)
    losses.append(float(value))
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
