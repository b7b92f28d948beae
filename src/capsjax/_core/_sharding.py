"""Leaves the batch sharded over an explicit mesh, and gathers every other axis."""

from typing import TypeVar

import jax
from jaxtyping import Array

T = TypeVar("T")


def sharded_like(tree: T, like: Array, batch_rank: int = 0) -> T:
    """Shard each array's first `batch_rank` axes as those of `like` are, and no others."""
    model = jax.typeof(like).sharding
    batch = tuple(model.spec)[:batch_rank]

    def place(x: Array) -> Array:
        own = jax.typeof(x).sharding
        if any(axis is not None for axis in batch):
            return jax.reshard(x, model.update(spec=jax.P(*batch)))
        if any(axis is not None for axis in own.spec):
            return jax.reshard(x, own.update(spec=jax.P()))
        return x

    return jax.tree.map(place, tree)
