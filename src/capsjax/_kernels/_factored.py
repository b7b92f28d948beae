"""Sums and agreements of votes that are never made, because weights or votes are shared.

    sum_i c_ij (u_i W_j) = (sum_i c_ij u_i) W_j          (u_i W_j) . v_j = u_i . (v_j W_j^T)

Both are matrix products, on any platform.
"""

import dataclasses
import functools

import jax.numpy as jnp
from jaxtyping import Array

from capsjax._core import HeldVotes, keep

_einsum = functools.partial(jnp.einsum, precision="highest")


@dataclasses.dataclass(frozen=True)
class Factored(HeldVotes):
    """The votes of one position's children."""

    kernel: Array  # [types, J, Q, R]
    poses: Array  # [cells, types, P, Q]

    def weighted_sum(self, weights: Array) -> Array:
        cells, types, _, _ = self.poses.shape
        weights = weights.reshape(-1, cells, types)
        mixed = _einsum("jcb,cbpq->bjpq", weights, self.poses)
        sums = _einsum("bjpq,bjqr->jpr", mixed, self.kernel)
        return keep(sums.reshape(self.values.shape[:-1]))

    def agreement(self, poses: Array) -> Array:
        _, parents, dim, children = self.values.shape
        if poses.shape != (1, parents, dim):
            return super().agreement(poses)
        poses = poses.reshape(parents, -1, self.kernel.shape[-1])
        pulled = _einsum("jpr,bjqr->bjpq", poses, self.kernel)
        return _einsum("bjpq,cbpq->jcb", pulled, self.poses).reshape(1, parents, children)


@dataclasses.dataclass(frozen=True)
class Shared(HeldVotes):
    """The votes of children that each cast one vote for all the parents."""

    votes: Array  # [I, D]

    def weighted_sum(self, weights: Array) -> Array:
        return keep(_einsum("nji,id->njd", weights, self.votes))

    def agreement(self, poses: Array) -> Array:
        return _einsum("...jd,id->...ji", poses, self.votes)
