"""Runs a rule for a public function, on votes that the caller has made."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._checks import at_least_float32, broadcast, check_mask, check_rank, check_shape
from capsjax._kernels import unsharded
from capsjax.routing._flat import route_given
from capsjax.routing._problem import Batch, Children, Outset, Request, Rule, Unfused
from capsjax.routing._votes import Votes

Result = TypeVar("Result")


class Given(NamedTuple):
    """The arguments of a public function that each example has of its own."""

    votes: Array
    activations: Array | None = None
    mask: Array | None = None
    parent_mask: Array | None = None
    start: Array | None = None
    logits: Array | None = None
    child_poses: Array | None = None

    @property
    def sizes(self) -> tuple[int, int, int]:
        """I, J and D. For votes that all parents share, another argument says what J is."""
        check_rank("votes", self.votes, ("children", "parents", "dim"))
        children, parents, dim = self.votes.shape[-3:]
        for x, axis in ((self.logits, -1), (self.start, -2), (self.parent_mask, -1)):
            if parents == 1 and x is not None and x.ndim >= -axis:
                parents = x.shape[axis]
        return children, parents, dim

    def outset(self) -> Outset:
        """What is said of the parents, checked, and with all the leading axes."""
        children, parents, dim = self.sizes
        lead = self.votes.shape[:-3]
        mask = broadcast("parent_mask", self.parent_mask, lead, (parents,), "parents")
        start = broadcast("start", self.start, lead, (parents, dim), "parents, dim")
        logits = broadcast("logits", self.logits, lead, (children, parents), "children, parents")
        return Outset(
            None if mask is None else unsharded(mask, len(lead)).astype(bool),
            start,
            None if logits is None else logits.swapaxes(-1, -2),
        )

    def children(self) -> Children:
        """The children, checked."""
        ones = jnp.ones_like(self.votes[..., 0, 0])  # Sharded like the votes.
        activations = ones if self.activations is None else self.activations
        check_shape("activations", activations, ones.shape, "..., children")
        poses, mask = self.child_poses, self.mask
        if poses is not None:
            poses = poses[..., None, :].astype(ones.dtype)
        if mask is not None:
            mask = ones.astype(bool) & check_mask(mask, ones.shape, "..., children")
        return Children(poses, activations, mask)


def route_votes(equations: Callable[[Votes, Any], Result], params: Any, given: Given) -> Result:
    """`route_arrays` for equations that the native kernel does not know."""
    return route_arrays(Unfused(equations, "it does not know this rule"), params, given)


def route_arrays(rule: Rule, params: Any, given: Given) -> Any:
    """Check a public function's arguments and route over their leading axes.

    The rule's couplings are `[J, I]`; they come back as `[..., I, J]`.
    """
    parents, batch_rank = given.sizes[1], given.votes.ndim - 3
    params, outset = unsharded(params), unsharded(given.outset(), batch_rank)
    given = unsharded(given._replace(votes=at_least_float32(given.votes)), batch_rank)
    children = given.children().without_orphans(outset.mask).masked()
    request = Request(variances=True, couplings=True)

    def route(votes: Array, batch: Batch) -> Any:
        lead = votes.shape[:-3]
        if any(axis is not None for axis in jax.typeof(votes).sharding.spec[1 : len(lead)]):
            return jax.vmap(route)(votes, batch)  # A sharded axis must be the first to be merged.

        def flatten(x: Array) -> Array:
            return x.reshape(math.prod(lead), *x.shape[len(lead) :])

        found = route_given(rule, request, params, parents, *jax.tree.map(flatten, (votes, batch)))
        return jax.tree.map(lambda x: x.reshape((*lead, *x.shape[2:])), found)

    result = route(given.votes, Batch(children, outset))
    return result._replace(couplings=result.couplings.swapaxes(-1, -2))
