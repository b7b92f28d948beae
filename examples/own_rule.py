"""A routing rule of one's own, which gets convolution, masks and chunking from the layers."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx

from capsjax import Votes, nn, testing


@dataclasses.dataclass(frozen=True)
class SoftKMeans(nn.Routing):
    iterations: int = 3

    def init(self, key: jax.Array, shape: nn.LayerShape) -> dict[str, jax.Array]:
        return {"bias": jnp.zeros((1, shape.parents))}

    def route(self, votes: Votes, params: Mapping[str, jax.Array]) -> tuple[jax.Array, ...]:
        log_couplings = votes.log_uniform()
        centres = votes.start
        for _ in range(self.iterations):
            if centres is not None:
                log_couplings = votes.log_softmax(-votes.distance(centres, jnp.ones_like(centres)))
            shares, mass = votes.shares(log_couplings)
            centres = votes.weighted_sum(shares)
        return centres, jax.nn.sigmoid(mass + params["bias"]), jnp.exp(log_couplings)


testing.check_routing(SoftKMeans())
layer = nn.ConvCapsules(4, 6, (3, 3), padding="SAME", routing=SoftKMeans(), rngs=nnx.Rngs(0))
poses = jax.random.normal(jax.random.key(0), (2, 5, 5, 4, 4, 4))
parents, couplings = layer(nn.Capsules(poses, jnp.ones((2, 5, 5, 4))), return_couplings=True)
print(parents.poses.shape, f"{couplings.sum():.0f} couplings for {2 * 5 * 5 * 4} children")
