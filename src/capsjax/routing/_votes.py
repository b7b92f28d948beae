"""The operations that routing rules are written in.

`Votes` owns the memory layout, the mask and the competition between windows, so that a rule
holds nothing but its equations. Children are the last axis because they are the longest, which
keeps every loop over the votes contiguous.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from capsjax import _kernels as kernels
from capsjax._kernels import contract, expand, fence, keep, largest, summed
from capsjax.routing._windows import Windows

# Caps a weight before the child's activation multiplies it, so that 0 * inf cannot arise.
# It alters a result only where a parent's children all have activations below 1e-13.
_MAX_LOG_WEIGHT = 30.0
_MIN_TOTAL_WEIGHT = 1e-12


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["values", "activations", "mask", "child_poses"],
    meta_fields=["_windows", "_shared_types"],
)
@dataclasses.dataclass(frozen=True)
class Votes:
    """The votes of one example, as a layer hands them to a routing rule.

    Layers build this object; rules only read it. With I children, J parents and poses of D
    entries, a value per parent is `[..., J, D]` or `[..., J]`, and a value per pair is
    `[..., J, I]`. The leading axes are the parents' positions.

    Attributes:
        values: The votes, `[..., J, D, I]`; zero for a child that is not real.
        activations: The children's activations, `[..., 1, I]`; zero likewise.
        mask: True for a real child, `[..., 1, I]`.
        child_poses: The flattened poses that voted, `[..., entries, I]`.
    """

    values: Float[Array, "*lead J D I"]
    activations: Float[Array, "*lead 1 I"]
    mask: Bool[Array, "*lead 1 I"]
    child_poses: Array | None = None
    _windows: Windows | None = None
    _shared_types: int | None = None  # Set if all of a grid's cells vote through one kernel.

    def uniform(self) -> Float[Array, "... 1 I"]:
        """Couplings that share each child equally among all the parents that see it."""
        parents: Any = self.values.shape[-3]
        if self._windows is not None:
            overlaps = self._windows.overlaps()
            parents *= overlaps.repeat(self.mask.shape[-1] // overlaps.shape[-1], -1)[:, None]
        return jnp.where(self.mask, jnp.asarray(1 / parents, self.values.dtype), 0)

    def log_uniform(self) -> Float[Array, "... 1 I"]:
        """The logarithm of `uniform`; minus infinity for a child that is not real."""
        return jnp.log(self.uniform())

    def softmax(
        self, logits: Float[Array, "... I"], *, leaky: bool = False
    ) -> Float[Array, "... J I"]:
        """Normalise logits over all the parents of each child, in every window that holds it.

        With `leaky`, one more parent with logit 0 takes a share, which is dropped.
        """
        _, weights, total = self._compete(logits, leaky)
        return weights * self._per_pair(jnp.where(self.mask, 1 / total, 0))

    def log_softmax(self, logits: Float[Array, "... I"]) -> Float[Array, "... J I"]:
        """The logarithm of `softmax`; minus infinity for a child that is not real."""
        shifted, _, total = self._compete(logits, leaky=False)
        return jnp.where(self.mask, shifted - self._per_pair(jnp.log(total)), -jnp.inf)

    def shares(
        self, log_couplings: Float[Array, "... #J I"]
    ) -> tuple[Float[Array, "*lead J I"], Float[Array, "*lead J"]]:
        """Weigh couplings by the children's activations, `r_ij = R_ij a_i`.

        Returns:
            `r_ij / m_j`, accurate even where every `r_ij` underflows, and each parent's mass
            `m_j = sum_i r_ij`, `[..., J]`. Both are zero for a parent with no active child.
        """
        log_weights = lax.stop_gradient(log_couplings + jnp.log(self.activations))
        top = largest(log_weights, -1)
        top = keep(jnp.where(jnp.isneginf(top), 0, top))
        weights = jnp.exp(jnp.minimum(log_couplings - top, _MAX_LOG_WEIGHT))
        weights = fence(weights * expand(self.activations, weights.shape))
        total = summed(weights, -1)
        shares = weights * expand(1 / jnp.where(total > _MIN_TOTAL_WEIGHT, total, 1), weights.shape)
        mass = (total * jnp.exp(top))[..., 0]
        return self._per_pair(shares), jnp.broadcast_to(mass, self.values.shape[:-2])

    def weighted_sum(self, weights: Float[Array, "... #J I"]) -> Float[Array, "... J D"]:
        """`sum_i weights_ij V_ij`, for weights of shape `[..., J, I]` or `[..., 1, I]`."""
        return kernels.weighted_sum(self.values, self._per_pair(weights))

    def sum_scale(self) -> Float[Array, "... 1 1"]:
        """The factor that brings a coupled sum of votes to the size it has in a dense layer.

        It is 1 there. In a convolutional layer it makes up for the windows that share each
        child, and in a class layer it averages over the grid.
        """
        children = self.mask.sum(-1, keepdims=True).astype(self.values.dtype)
        if self._shared_types is not None:
            return self._shared_types / jnp.maximum(children, self._shared_types)
        if self._windows is None:
            return jnp.ones_like(children)
        mass = self.uniform().sum(-1, keepdims=True) * self.values.shape[-3]
        return children / jnp.where(mass > 0, mass, 1)

    def moments(
        self, shares: Float[Array, "... #J I"]
    ) -> tuple[Float[Array, "... J D"], Float[Array, "... J D"]]:
        """The votes' mean and variance under weights that sum to 1 per parent, or are all 0."""
        return kernels.moments(self.values, self._per_pair(shares))

    def agreement(self, poses: Float[Array, "... J D"]) -> Float[Array, "... J I"]:
        """The dot product `V_ij . poses_j`."""
        return jnp.einsum("...jd,...jdi->...ji", poses, self.values, precision="highest")

    def distance(
        self, centres: Float[Array, "... J D"], scales: Float[Array, "... J D"]
    ) -> Float[Array, "... J I"]:
        """The squared distance `sum_h scales_jh (V_ijh - centres_jh)^2`."""
        gap = (self.values, centres[..., None])
        return contract(fence(scales)[..., None], squared_gap=gap, axis=-2)

    def per_child(self, x: Float[Array, "*lead own"]) -> Float[Array, "*lead I"]:
        """Repeat a parameter whose last axis has `LayerShape.own_weights` entries to length I."""
        return jnp.tile(x, self.values.shape[-1] // x.shape[-1])

    def _per_pair(self, x: Array) -> Array:
        *parents, _, children = self.values.shape
        return expand(x, (*parents, children))

    def _compete(self, logits: Array, leaky: bool) -> tuple[Array, Array, Array]:
        """Logits less each child's largest, their exponentials, and each child's total."""
        logits = jnp.where(self.mask, fence(self._per_pair(logits)), 0)
        top = self._across(largest(lax.stop_gradient(logits), -2), largest=True)
        top = jnp.where(self.mask, jnp.maximum(top, 0) if leaky else top, 0)
        top = keep(fence(top))
        shifted = logits - top
        weights = jnp.exp(shifted)
        total = self._across(fence(summed(fence(weights), -2)), largest=False)
        total += jnp.exp(-top) if leaky else 0
        return shifted, weights, keep(jnp.where(self.mask, total, 1))

    def _across(self, x: Array, *, largest: bool) -> Array:
        if self._windows is None:
            return x
        return self._windows.across(x[:, 0], largest=largest)[:, None]
