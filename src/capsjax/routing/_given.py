"""Runs a rule on votes that the caller has made, for `route` and for each rule's function."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from capsjax._checks import at_least_float32, broadcast, broadcast_mask, check_rank, check_shape
from capsjax._core import Parents, Problem, RoutingInputs, Weights, sharded_like, zero_unless
from capsjax._errors import InputError
from capsjax._kernels import solve
from capsjax.routing._rule import LayerShape, Routing, check_rule, checked_params


class RoutingResult(NamedTuple):
    """The parents that a rule made.

    Attributes:
        poses: `[..., J, D]`.
        activations: `[..., J]`.
        couplings: `[..., I, J]`, the ones that made the parents.
    """

    poses: Array
    activations: Array
    couplings: Array


class EMResult(NamedTuple):
    """The parents that a Gaussian rule made. `conv_em_routing` states its own shapes.

    Attributes:
        poses: `[..., J, D]`, the means.
        activations: `[..., J]`.
        logits: `[..., J]`, the activations before the sigmoid.
        variances: `[..., J, D]`, floor included.
        couplings: `[..., I, J]`, the ones that made the parents, before the children's
            activations multiply them.
    """

    poses: Array
    activations: Array
    logits: Array
    variances: Array
    couplings: Array


jax.export.register_namedtuple_serialization(RoutingResult, serialized_name="capsjax.RoutingResult")
jax.export.register_namedtuple_serialization(EMResult, serialized_name="capsjax.EMResult")


def route(
    rule: Routing,
    votes: Array,
    activations: Array | None = None,
    *,
    params: PyTree = None,
    mask: Array | None = None,
    parent_mask: Array | None = None,
    pair_mask: Array | None = None,
    start: Array | None = None,
    child_poses: Array | None = None,
    key: Array | None = None,
    return_all: bool = False,
) -> Any:
    """Run any rule, your own too, on votes that you have made.

    The rule's `prepare` is not called, since it acts before the votes are cast. `activations`,
    `start`, `child_poses` and `key` are refused if the rule would ignore them.

    Args:
        rule: Such as `EMRouting()`.
        votes: `[..., I, J, D]`. If another argument says what J is, `[..., I, 1, D]` is one vote
            for all parents.
        activations: `[..., I]`, the children's; 1 by default.
        params: The rule's parameters, with the names and shapes that `rule.init` gives for
            `LayerShape(own_weights=I, parents=J, rows=1, in_columns=D, out_columns=D,
            shared=False)`. By default they are its first values for `jax.random.key(0)`, except
            that dynamic and inverted-attention routing have their functions' defaults.
        mask: `[..., I]`, True for a real child.
        parent_mask: `[..., J]`, True for a real parent. The others take no share, and are zeros.
        pair_mask: `[..., I, J]`, True where a child may vote for a parent.
        start: `[..., J, D]`, the parents' first poses, for a rule that iterates.
        child_poses: `[..., I, in_columns]`, for a rule that reads them, as self-routing does. By
            default each child's mean vote.
        key: A random key, for a rule that draws numbers.
        return_all: Also return a dictionary of all else that the rule found, such as EM's
            `"logits"` and `"variances"`.

    Returns:
        A `RoutingResult`: the poses, activations and couplings.

    Examples:
        >>> from capsjax import EMRouting
        >>> votes = jnp.ones((3, 2, 1))
        >>> route(EMRouting(), votes, parent_mask=jnp.array([True, False])).couplings[0].tolist()
        [1.0, 0.0]
    """
    check_rule(rule)
    given = RoutingInputs(
        votes=votes,
        poses=child_poses,
        activations=activations,
        mask=mask,
        parent_mask=parent_mask,
        pair_mask=pair_mask,
        start=start,
        key=key,
    )
    parents = _route_any(rule, params, given)
    result = RoutingResult(*parents)
    return (result, {"couplings": parents.couplings, **parents.extras}) if return_all else result


@functools.partial(jax.jit, static_argnames="rule")
def _route_any(rule: Routing, params: PyTree, given: RoutingInputs) -> Parents:
    children, parents, dim = sizes_of(given)
    shape = LayerShape(
        own_weights=children,
        parents=parents,
        rows=1,
        in_columns=dim if given.poses is None else given.poses.shape[-1],
        out_columns=dim,
        shared=False,
    )
    params = checked_params(rule, params, shape)
    optional = {
        "activations": given.activations,
        "child_poses": given.poses,
        "start": given.start,
        "key": given.key,
    }
    if given.poses is None:
        given = given._replace(poses=_mean_votes(_checked(given)))
    return route_given(rule, params, given, **optional)


def _mean_votes(batch: RoutingInputs) -> Array:
    """Each child's mean vote for the parents that it may vote for."""
    if batch.votes.shape[-2] == 1 or (batch.parent_mask is None and batch.pair_mask is None):
        return batch.votes.mean(-2)
    is_pair = True if batch.pair_mask is None else batch.pair_mask.mT
    if batch.parent_mask is not None:
        is_pair = batch.parent_mask[..., None, :] & is_pair
    count = jnp.maximum(jnp.sum(is_pair, -1, keepdims=True), 1).astype(batch.votes.dtype)
    return zero_unless(jnp.asarray(is_pair), batch.votes).sum(-2) / count


def sizes_of(given: RoutingInputs) -> tuple[int, int, int]:
    """I, J and D. For votes that all parents share, another argument says what J is."""
    check_rank("votes", given.votes, ("children", "parents", "dim"))
    children, parents, dim = given.votes.shape[-3:]
    others = ((given.logits, -1), (given.start, -2), (given.parent_mask, -1), (given.pair_mask, -1))
    for x, axis in others:
        if parents == 1 and x is not None and x.ndim >= -axis:
            parents = x.shape[axis]
    return children, parents, dim


def route_given(
    rule: Routing, params: PyTree, given: RoutingInputs, **optional: Array | None
) -> Parents:
    """Route a function's arguments, which have the caller's axes, as the results do.

    Any `optional` argument that the rule does not read is refused.
    """
    parents = sizes_of(given)[1]
    params = sharded_like(params, given.votes)

    def route_batch(batch: RoutingInputs) -> Parents:
        lead = batch.votes.shape[:-3]
        if any(axis is not None for axis in jax.typeof(batch.votes).sharding.spec[1 : len(lead)]):
            return jax.vmap(route_batch)(batch)  # A sharded axis must be the first to be merged.
        flat = jax.tree.map(lambda x: x.reshape(math.prod(lead), 1, *x.shape[len(lead) :]), batch)
        flat = flat._replace(
            poses=None if flat.poses is None else flat.poses[..., None, :],
            key=None if flat.key is None else flat.key[:, 0],
        )
        problem = Problem(
            rule=rule,
            parents=parents,
            dtype=batch.votes.dtype,
            wants_couplings=True,
            wants_extras=True,
            weights=Weights(params),
            batch=flat,
        ).settled()
        problem.refuse_unread(**optional)
        return jax.tree.map(lambda x: x.reshape((*lead, *x.shape[2:])), solve(problem))

    found = route_batch(_checked(given))
    return Parents(found.poses, found.activations, found.couplings.mT, found.extras)


def gaussians_of(parents: Parents) -> EMResult:
    """The result of a rule whose extras are logits and variances."""
    return EMResult(
        parents.poses, parents.activations, couplings=parents.couplings, **parents.extras
    )


def _checked(given: RoutingInputs) -> RoutingInputs:
    """Give every array all leading axes, put the parents first in pairs, and apply the masks."""
    children, parents, dim = sizes_of(given)
    lead = given.votes.shape[:-3]
    votes = at_least_float32(given.votes)
    activations = jnp.ones((*lead, children)) if given.activations is None else given.activations
    check_shape("activations", activations, (*lead, children), "..., children")
    if given.poses is not None:
        check_rank("poses", given.poses, ("children", "entries"))
        expected = (*lead, children, given.poses.shape[-1])
        check_shape("poses", given.poses, expected, "..., children, entries")
    pairs = (lead, (children, parents), "children, parents")
    pair_mask = broadcast_mask("pair_mask", given.pair_mask, *pairs)
    logits = broadcast("logits", given.logits, *pairs)
    batch = RoutingInputs(
        votes=votes,
        poses=given.poses,
        activations=activations,
        mask=broadcast_mask("mask", given.mask, lead, (children,), "children"),
        parent_mask=broadcast_mask("parent_mask", given.parent_mask, lead, (parents,), "parents"),
        pair_mask=None if pair_mask is None else pair_mask.mT,
        start=broadcast("start", given.start, lead, (parents, dim), "parents, dim"),
        logits=None if logits is None else logits.mT,
        key=example_keys(given.key, lead),
    )
    return _without_orphans(sharded_like(batch, votes, len(lead))).masked()


def _without_orphans(batch: RoutingInputs) -> RoutingInputs:
    """Mask the children that have no parent: all are masked, or have a first logit of -inf."""
    if batch.logits is not None:
        is_open = zero_unless(batch.pair_mask, ~jnp.isneginf(batch.logits))
        return batch.restricted(zero_unless(batch.parent_mask, is_open).any(-2))
    if batch.parent_mask is not None:
        return batch.restricted(batch.parent_mask.any(-1))
    return batch


def example_keys(key: Array | None, lead: tuple[int, ...]) -> Array | None:
    """Split one random key into one for each example."""
    if key is None:
        return None
    is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if key.shape != (() if is_typed else (2,)):
        raise InputError(f"Expected key to be one random key, but received the shape {key.shape}.")
    return jax.random.split(key if is_typed else jax.random.wrap_key_data(key), lead)
