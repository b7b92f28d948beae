"""The operations that routing rules are written in.

`Votes` owns the memory layout, the mask and the competition between windows, so that a rule
holds nothing but its equations. Children are the last axis because they are the longest, which
keeps every loop over the votes contiguous.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from capsjax._core._contract import expand, fence, keep, largest, summed
from capsjax._core._geometry import Geometry
from capsjax._core._held import HeldVotes
from capsjax._core._patches import across_windows

# These cap a weight before the child's activation multiplies it. The first alters a result only
# where a parent's children all have activations below 1e-35. The second is for an activation of 0,
# so that 0 * inf cannot arise, in the gradient either.
_MAX_LOG_WEIGHT, _MAX_INACTIVE_LOG_WEIGHT = 80.0, 30.0
_MIN_TOTAL_WEIGHT = 1e-12


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=[
        "values",
        "activations",
        "mask",
        "child_poses",
        "parent_mask",
        "pair_mask",
        "start",
        "key",
        "_logits",
    ],
    meta_fields=["_geometry", "_in_space"],
    drop_fields=["_shortcut"],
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
        parent_mask: True for a real parent, `[..., J]`; None if all are. `uniform` and the
            softmaxes apply it, and the results for the other parents become zeros. A rule needs
            it only to sum or average over the parents.
        pair_mask: True where a real child may vote for a real parent, `[..., J, I]`; None if the
            caller gave no such mask. The other votes are zeros, and `uniform` and the softmaxes
            give them no share.
        start: The parents' first poses, `[..., J, D]`, if the caller gave any. A rule that
            iterates should take its first couplings from them. For a rule that does not read
            them, they are refused.
        key: This example's own random key, if the caller gave one. For a rule that does not read
            it, it is refused.
    """

    values: Float[Array, "*lead J D I"]
    activations: Float[Array, "*lead 1 I"]
    mask: Bool[Array, "*lead 1 I"]
    child_poses: Array | None = None
    _geometry: Geometry = dataclasses.field(default_factory=Geometry)
    parent_mask: Array | None = dataclasses.field(default=None, kw_only=True)
    pair_mask: Array | None = dataclasses.field(default=None, kw_only=True)
    start: Array | None = dataclasses.field(default=None, kw_only=True)
    key: Array | None = dataclasses.field(default=None, kw_only=True)
    _logits: Array | None = dataclasses.field(default=None, kw_only=True)  # Dynamic routing's.
    _in_space: bool = dataclasses.field(default=False, kw_only=True)
    # A faster way to the same votes. A copy, whose values may differ, does not inherit it.
    _shortcut: HeldVotes | None = dataclasses.field(
        default=None, init=False, repr=False, compare=False
    )

    def _from(self, source: HeldVotes) -> "Votes":
        votes = dataclasses.replace(self, values=source.values)
        object.__setattr__(votes, "_shortcut", source)
        return votes

    def _restricted(self, pair_mask: Array) -> "Votes":
        """These votes under a mask of pairs. A child that is left with no parent is not real."""
        pair_mask &= self.mask
        if self.parent_mask is not None:
            pair_mask &= self.parent_mask[..., None]
        mask = self._parents_of_each_child(pair_mask) > 0
        return dataclasses.replace(
            self,
            values=jnp.where(pair_mask[..., None, :], self.values, 0.0),
            activations=jnp.where(mask, self.activations, 0.0),
            mask=mask,
            pair_mask=pair_mask,
        )

    @property
    def _source(self) -> HeldVotes:
        return self._shortcut or HeldVotes(self.values)

    def uniform(self) -> Float[Array, "... #J I"]:
        """Couplings that share each child equally among all the parents that see it.

        They are `[..., 1, I]`, or with a mask of parents or pairs `[..., J, I]`.
        """
        if self.parent_mask is None:
            return self._equal_share()
        return jnp.where(self.parent_mask[..., None], self._equal_share(), 0.0)

    def log_uniform(self) -> Float[Array, "... #J I"]:
        """The logarithm of `uniform`; minus infinity for a child or parent that is not real."""
        return jnp.log(self.uniform())

    def softmax(
        self, logits: Float[Array, "... I"], *, leaky: bool = False
    ) -> Float[Array, "... J I"]:
        """Normalise logits over all the parents of each child, in every window that holds it.

        With `leaky`, one more parent with logit 0 takes a share, which is dropped.
        """
        _, weights, total = self._compete(logits, leaky)
        return weights * self._per_pair(jnp.where(self.mask, 1 / total, 0.0))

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
        top = keep(jnp.where(jnp.isneginf(top), 0.0, top))
        cap = jnp.where(self.activations > 0, _MAX_LOG_WEIGHT, _MAX_INACTIVE_LOG_WEIGHT)
        weights = jnp.exp(jnp.minimum(log_couplings - top, cap))
        weights = fence(weights * expand(self.activations, weights.shape))
        total = summed(weights, -1)
        shares = weights * expand(
            1 / jnp.where(total > _MIN_TOTAL_WEIGHT, total, 1.0), weights.shape
        )
        mass = (total * jnp.exp(top))[..., 0]
        return self._per_pair(shares), jnp.broadcast_to(mass, self.values.shape[:-2])

    def weighted_sum(self, weights: Float[Array, "... #J I"]) -> Float[Array, "... J D"]:
        """`sum_i weights_ij V_ij`, for weights of shape `[..., J, I]` or `[..., 1, I]`."""
        return self._source.weighted_sum(self._per_pair(weights))

    def sum_scale(self) -> Float[Array, "... #J 1"]:
        """The factor that brings a coupled sum of votes to the size it has in a dense layer.

        It is 1 there. In a convolutional layer it makes up for the windows that share each
        child, and in a class layer it averages over the grid.
        """
        is_child = self.mask if self.pair_mask is None else self.pair_mask
        children = is_child.sum(-1, keepdims=True).astype(self.values.dtype)
        if self._geometry.is_shared:
            types = self.mask.shape[-1] // math.prod(self._geometry.grid)
            return types / jnp.maximum(children, types)
        if not self._geometry.window:
            return jnp.ones_like(children)
        mass = self._equal_share().sum(-1, keepdims=True) * self._real_parents()
        return children / jnp.where(mass > 0, mass, 1.0)

    def moments(
        self, shares: Float[Array, "... #J I"]
    ) -> tuple[Float[Array, "... J D"], Float[Array, "... J D"]]:
        """The votes' mean and variance under weights that sum to 1 per parent, or are all 0.

        If the poses turn in space, a column's x, y and z get one variance: the mean of theirs.
        """
        means, variances = self._source.moments(self._per_pair(shares))
        if self._in_space:
            x, y, z, fourth = jnp.split(variances, 4, -1)
            variances = jnp.concatenate([*[(x + y + z) / 3] * 3, fourth], -1)
        return means, variances

    def agreement(self, poses: Float[Array, "... J D"]) -> Float[Array, "... J I"]:
        """The dot product `V_ij . poses_j`."""
        return self._source.agreement(poses)

    def distance(
        self, centres: Float[Array, "... J D"], scales: Float[Array, "... J D"]
    ) -> Float[Array, "... J I"]:
        """The squared distance `sum_h scales_jh (V_ijh - centres_jh)^2`."""
        return self._source.distance(centres, scales)

    def per_child(self, x: Float[Array, "*lead own"]) -> Float[Array, "*lead I"]:
        """Repeat a parameter whose last axis has `LayerShape.own_weights` entries to length I."""
        return jnp.tile(x, self.values.shape[-1] // x.shape[-1])

    def _biased(self, bias: Array) -> "Votes":
        """These votes plus a bias `[J, D, own]`."""
        bias = jnp.broadcast_to(self.per_child(bias), self.values.shape).astype(self.values.dtype)
        values = self.values + jnp.where(self.mask[..., None, :], bias, 0.0)
        return dataclasses.replace(self, values=values)

    def _real_parents(self) -> Array | int:
        """The number of parents at a position, `[..., 1, 1]`, but at least 1."""
        if self.parent_mask is None:
            return self.values.shape[-3]
        count = self.parent_mask.sum(-1)[..., None, None].astype(self.values.dtype)
        return jnp.maximum(count, 1)

    def _parents_of_each_child(self, pair_mask: Array) -> Array:
        """The number of a child's parents, in all of its windows, `[..., 1, I]`."""
        counts = pair_mask.sum(-2, keepdims=True).astype(self.values.dtype)
        return self._across(counts, largest=False)

    def _activations_per_pair(self) -> Array:
        """The children's activations, as each parent sees them, `[..., 1 or J, I]`."""
        if self.pair_mask is None:
            return self.activations
        return jnp.where(self.pair_mask, self.activations, 0.0)

    def _equal_share(self) -> Array:
        """What each real parent gets of a child under uniform couplings, `[..., 1 or J, I]`."""
        if self.pair_mask is not None:
            parents = jnp.maximum(self._parents_of_each_child(self.pair_mask), 1)
            return jnp.where(self.pair_mask, 1 / parents, 0.0)
        share = jnp.asarray(1 / self._real_parents(), self.values.dtype)
        if self._geometry.window:
            overlaps = self._geometry.overlaps()
            overlaps = overlaps.repeat(self.mask.shape[-1] // overlaps.shape[-1], -1)[:, None]
            share /= overlaps.astype(share.dtype)
        return jnp.where(self.mask, share, 0.0)

    def _per_pair(self, x: Array) -> Array:
        *parents, _, children = self.values.shape
        return expand(x, (*parents, children))

    def _compete(self, logits: Array, leaky: bool) -> tuple[Array, Array, Array]:
        """Logits less each child's largest, their exponentials, and each child's total."""
        logits = jnp.where(self.mask, fence(self._per_pair(logits)), 0.0)
        if self.pair_mask is not None:
            logits = jnp.where(self.pair_mask, logits, -jnp.inf)
        elif self.parent_mask is not None:
            logits = jnp.where(self.parent_mask[..., None], logits, -jnp.inf)
        top = self._across(largest(lax.stop_gradient(logits), -2), largest=True)
        top = jnp.where(self.mask, jnp.maximum(top, 0) if leaky else top, 0.0)
        top = keep(fence(top))
        shifted = logits - top
        weights = jnp.exp(shifted)
        total = self._across(fence(summed(fence(weights), -2)), largest=False)
        total += jnp.exp(-top) if leaky else 0
        return shifted, weights, keep(jnp.where(self.mask, total, 1.0))

    def _across(self, x: Array, *, largest: bool) -> Array:
        if not self._geometry.window:
            return x
        return across_windows(x[:, 0], self._geometry, largest=largest)[:, None]
