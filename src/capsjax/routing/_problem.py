"""What is to be routed: a rule's equations, the weights, the children and the request."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax._kernels import Options, Parents
from capsjax.routing._votes import Votes


class Fusable(abc.ABC):
    """The equations of a rule that the native kernel knows. They must be hashable."""

    @abc.abstractmethod
    def __call__(self, votes: Votes, params: Any, /) -> Parents:
        """What the kernel computes."""

    @abc.abstractmethod
    def finish(self, parents: Parents) -> tuple[Array, Array]:
        """The poses and the activations that follow from that."""

    @property
    @abc.abstractmethod
    def options(self) -> Options:
        """The settings in the kernel's terms."""

    def scale(self, votes: Votes) -> Array:
        """The one number that the kernel is given for each position."""
        return votes.sum_scale()

    @abc.abstractmethod
    def pack(self, params: Any, parents: int, dim: int, children: int, /) -> Array:
        """The parameters as `[iterations, parents, ...]`."""

    @abc.abstractmethod
    def unpack(self, params: Array) -> Any:
        """Undo `pack`."""


@dataclasses.dataclass(frozen=True)
class Unfused:
    """Equations that the kernel does not know, and why. They return a tuple with `couplings`."""

    equations: Callable[[Votes, Any], Any]
    reason: str

    def __call__(self, votes: Votes, params: Any) -> Any:
        return self.equations(votes, params)


Rule = Fusable | Unfused


class Weights(NamedTuple):
    """What all the examples share."""

    kernel: Array  # [own, J, Q, R]; child i has the matrices of i % own.
    params: Any  # The rule's.
    coordinates: Array | None = None  # [I, P], added to the last column of the votes.


class Children(NamedTuple):
    """A layer's input."""

    poses: Any  # [E, cells, types, P, Q]
    activations: Array  # [E, cells, types]
    mask: Array | None  # Likewise.
    coordinates: Array | None = None  # [E, cells, types, P], where each example has its own.

    def masked(self) -> "Children":
        """The same, with zeros for whatever stands under the mask."""
        if self.mask is None:
            return self
        poses, activations, coordinates = jax.tree.map(
            functools.partial(zero_unless, self.mask),
            (self.poses, self.activations, self.coordinates),
        )
        return Children(poses, activations, self.mask, coordinates)

    def without_orphans(self, parent_mask: Array | None) -> "Children":
        """The same, with the children masked in each example that has no parent."""
        if parent_mask is None:
            return self
        mask = jnp.ones_like(self.activations, bool) if self.mask is None else self.mask
        return self._replace(mask=zero_unless(parent_mask.any(-1), mask))


def zero_unless(mask: Array, x: Array) -> Array:
    """Zero `x` where a mask over its leading axes is False."""
    return jnp.where(jnp.expand_dims(mask, range(mask.ndim, x.ndim)), x, jnp.zeros((), x.dtype))


class Outset(NamedTuple):
    """What the caller says of the parents before routing begins."""

    mask: Array | None = None  # [E, N, J], the same at all positions.
    start: Array | None = None  # [E, N, J, D]
    logits: Array | None = None  # [E, N, J, I]

    def applied_to(self, tree: Any) -> Any:
        """Values per parent, with zeros for the masked ones."""
        if self.mask is None:
            return tree
        return jax.tree.map(functools.partial(zero_unless, self.mask), tree)


class Batch(NamedTuple):
    """All that each example has of its own."""

    children: Children
    outset: Outset = Outset()


class Request(NamedTuple):
    """The votes' precision, and which of the optional results to return."""

    dtype: DTypeLike | None = None
    variances: bool = False
    couplings: bool = False

    def of(self, parents: Any) -> Any:
        """The results, with None for those that were not requested."""
        if not self.couplings:
            parents = parents._replace(couplings=None)
        if isinstance(parents, Parents) and not self.variances:
            parents = parents._replace(variances=None)
        return parents
