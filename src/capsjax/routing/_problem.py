"""What is to be routed: a rule's equations, the weights, the children and the request."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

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

    def masked(self) -> "Children":
        """The same, with zeros for whatever stands under the mask."""
        poses, activations, mask = self
        if mask is None:
            return self
        if poses is not None:
            poses = jnp.where(mask[..., None, None], poses, 0)
        return Children(poses, jnp.where(mask, activations, 0), mask)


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
