"""A routing problem on flat arrays, its result, and the call of a rule on one of its examples.

E examples each have N positions, which route I children to J parents. A vote has D entries.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from capsjax._checks import check_shape
from capsjax._core._contract import fence
from capsjax._core._geometry import Geometry
from capsjax._core._held import HeldVotes
from capsjax._core._patches import patches, window_poses
from capsjax._core._votes import Votes
from capsjax._errors import InputError

T = TypeVar("T")
# None in the kinds of problem that have no use for it. Code that knows the kind need not check.
ArrayIfUsed: TypeAlias = Array | Any


class Rule(Protocol):
    """What a problem needs of a `Routing`."""

    def route(self, votes: Votes, params: PyTree) -> PyTree: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Parents:
    """A rule's result. It unpacks into the first three, as the result of any `route` does."""

    poses: Array  # [E, N, J, D]
    activations: Array  # [E, N, J]
    couplings: ArrayIfUsed  # [E, N, J, I]; None if they are not wanted.
    extras: Mapping[str, Array] = dataclasses.field(default_factory=dict)  # Each [E, N, J, ...].

    def __iter__(self) -> Iterator[Array]:
        return iter((self.poses, self.activations, self.couplings))


class Weights(NamedTuple):
    """The arrays that all the examples share."""

    params: PyTree  # The rule's.
    kernel: ArrayIfUsed = None  # [own, J, Q, R]; child i has the matrices of i % own.
    coordinates: Array | None = None  # [I, P], added to the last column of the votes.


class RoutingInputs(NamedTuple):
    """The arrays with a row for each example. Any of these may be None."""

    votes: ArrayIfUsed = None  # [E, N, I, J or 1, D], in place of a kernel.
    poses: ArrayIfUsed = None  # [E, cells, types, P, Q]
    activations: ArrayIfUsed = None  # [E, cells, types]
    mask: Array | None = None  # [E, cells, types]
    coordinates: Array | None = None  # [E, cells, types, P]
    parent_mask: Array | None = None  # [E, N, J], the same at all positions.
    pair_mask: Array | None = None  # [E, N, J, I]
    start: Array | None = None  # [E, N, J, D]
    logits: Array | None = None  # [E, N, J, I]
    key: Array | None = None  # [E]

    def masked(self) -> "RoutingInputs":
        """A copy with zeros for the children's values under their mask."""
        poses, activations, coordinates = zero_unless(
            self.mask, (self.poses, self.activations, self.coordinates)
        )
        return self._replace(poses=poses, activations=activations, coordinates=coordinates)

    def restricted(self, is_real: Array) -> "RoutingInputs":
        """A copy with more children masked. `is_real` has the first axes of the activations."""
        mask = jnp.ones_like(self.activations, bool) if self.mask is None else self.mask
        return self._replace(mask=zero_unless(is_real, mask))


def zero_unless(mask: Array | None, tree: T) -> T:
    """Zero each array where a mask over its leading axes is False."""
    if mask is None:
        return tree

    def apply(x: Array) -> Array:
        where = jnp.expand_dims(mask, range(mask.ndim, x.ndim))
        return jnp.where(where, x, np.zeros((), x.dtype))

    return jax.tree.map(apply, tree)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """A rule, and all that it is to route. The children's values are 0 under their mask."""

    rule: Rule
    parents: int
    dtype: DTypeLike  # The precision that the votes are rounded to.
    geometry: Geometry = dataclasses.field(default_factory=Geometry)
    in_space: bool = False  # Whether a vote has four rows, of which three turn.
    wants_couplings: bool = False
    wants_extras: bool = False
    weights: Weights
    batch: RoutingInputs

    @property
    def is_given(self) -> bool:
        """Whether the votes are in the batch, and not to be made with a kernel."""
        return self.batch.votes is not None

    @property
    def examples(self) -> int:
        """E."""
        return self.batch.activations.shape[0]

    @property
    def positions(self) -> int:
        """N."""
        return math.prod(self.geometry.out)

    @property
    def children(self) -> int:
        """I."""
        return math.prod(self.geometry.window) * self.batch.activations.shape[-1]

    @property
    def dim(self) -> int:
        """D."""
        if self.is_given:
            return self.batch.votes.shape[-1]
        return self.batch.poses.shape[-2] * self.weights.kernel.shape[-1]

    @property
    def wide_dtype(self) -> np.dtype:
        """The precision of everything but the votes."""
        return jnp.promote_types(self.dtype, jnp.float32)

    def settled(self) -> Self:
        """A copy with its numbers in one type, and zeros for a masked parent or child."""

        def widened(x: Array) -> Array:
            return x.astype(self.wide_dtype) if jnp.issubdtype(x.dtype, jnp.number) else x

        params, kernel, coordinates = self.weights
        batch = self.batch
        if kernel is not None:
            kernel = kernel.astype(self.dtype)
            batch = batch._replace(poses=batch.poses.astype(self.dtype))
        kernel, coordinates, batch = jax.tree.map(widened, (kernel, coordinates, batch))
        start, logits = zero_unless(batch.parent_mask, (batch.start, batch.logits))
        if logits is not None:
            logits = jnp.where(batch.mask[:, :, None], logits, 0.0)
        batch = batch._replace(start=start, logits=logits)
        return dataclasses.replace(self, weights=Weights(params, kernel, coordinates), batch=batch)

    def votes(self, source: HeldVotes, example: RoutingInputs) -> Votes:
        """One example's votes, as its rule gets them."""
        mask = jnp.ones(example.activations.shape, bool) if example.mask is None else example.mask
        votes = Votes(
            source.values,
            fence(patches(example.activations, self.geometry)[:, None]),
            patches(mask, self.geometry)[:, None],
            None if example.poses is None else window_poses(example.poses, self.geometry),
            self.geometry,
            parent_mask=example.parent_mask,
            start=example.start,
            key=example.key,
            _logits=example.logits,
            _in_space=self.in_space,
        )
        if example.pair_mask is not None:
            return votes._restricted(example.pair_mask)
        return votes._from(source)

    def route_example(self, source: HeldVotes, params: PyTree, example: RoutingInputs) -> Parents:
        """Call the rule, check its result, and drop what is not wanted."""
        votes = self.votes(source, example)
        found = self.rule.route(votes, params)
        parents = found if isinstance(found, Parents) else Parents(*found)
        origin = f"from {type(self.rule).__name__}.route"
        each = votes.values.shape[:-1]
        check_shape(f"poses {origin}", parents.poses, each, "positions, parents, dim")
        check_shape(f"activations {origin}", parents.activations, each[:-1], "positions, parents")
        for name, x in parents.extras.items():
            expected = (*each[:-1], *x.shape[2:])
            check_shape(f"the extra {name!r} {origin}", x, expected, "positions, parents, ...")
        return Parents(
            parents.poses,
            parents.activations,
            votes._per_pair(parents.couplings) if self.wants_couplings else None,
            dict(parents.extras) if self.wants_extras else {},
        )

    def blank_example(self) -> tuple[Array, RoutingInputs]:
        """Zeros with the shapes of one example's votes, `[N, J, D, I]`, and of the example."""
        values = jnp.zeros((self.positions, self.parents, self.dim, self.children), self.wide_dtype)
        return values, jax.tree.map(lambda x: jnp.zeros(x.shape[1:], x.dtype), self.batch)

    def refuse_unread(self, **given: Array | None) -> None:
        """Refuse arguments that the rule would ignore. They are named as in `Votes`."""

        def route_with(name: str, votes: Votes, x: Array) -> PyTree:
            changes: dict[str, Any] = {name: x}
            return self.rule.route(dataclasses.replace(votes, **changes), self.weights.params)

        def check(name: str) -> None:
            values, example = self.blank_example()
            votes = self.votes(HeldVotes(values), example)
            if not reads(functools.partial(route_with, name, votes), getattr(votes, name)):
                raise InputError(
                    f"{type(self.rule).__name__} does not read votes.{name}, so {name} would have "
                    "no effect."
                )

        for name, x in given.items():
            if x is not None:
                jax.eval_shape(functools.partial(check, name))


def reads(function: Callable[[Array], PyTree], x: jax.ShapeDtypeStruct | Array) -> bool:
    """Whether a function uses more of its argument than the shape."""
    jaxpr = jax.make_jaxpr(function)(x).jaxpr
    inputs = [*jaxpr.outvars, *(y for equation in jaxpr.eqns for y in equation.invars)]
    return any(y is jaxpr.invars[0] for y in inputs)
