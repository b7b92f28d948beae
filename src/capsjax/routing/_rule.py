"""The interface between layers and routing rules."""

import abc
import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from capsjax._checks import check_params
from capsjax._core import Votes, unit_rms, with_length
from capsjax._draws import normal
from capsjax._errors import InputError
from capsjax.routing._iterate import check_iterations

Params = Mapping[str, Array]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerShape:
    """The sizes of a routed layer, from which a rule makes its parameters.

    Attributes:
        own_weights: The children with a kernel of their own: the window's slots times the child
            types. Each parent has these children, or in `ClassCapsules` these at every position.
        parents: The parent types, J.
        rows: The rows of every pose.
        in_columns: The columns of a child's pose.
        out_columns: The columns of a parent's pose.
        shared: Whether a whole grid votes through the same weights, as in `ClassCapsules`.
    """

    own_weights: int
    parents: int
    rows: int
    in_columns: int
    out_columns: int
    shared: bool

    @property
    def dim(self) -> int:
        """The entries of a vote, D."""
        return self.rows * self.out_columns

    @property
    def kernel(self) -> tuple[int, int, int, int]:
        """The shape that `Routing.init_kernel` returns."""
        return (self.own_weights, self.parents, self.in_columns, self.out_columns)


class Routing(abc.ABC):
    """A routing rule. Subclass it as a frozen dataclass and write `route`.

    The layers supply windows, votes, masks, competition between positions and chunking. A rule
    holds no arrays and must be hashable, because it is part of the compiled program.
    `capsjax.testing.check_routing` checks it.

    Attributes:
        keeps_rotations: Set it to True, beside `route`, if rotating the first three rows of all
            votes rotates the parents' poses and changes nothing else. Only then does the rule
            take the capsules of `nn.PointCapsules`.
    """

    keeps_rotations: ClassVar[bool] = False
    # The parameters that have a value for each entry of a pose, and the axis of those entries.
    _entry_axes: ClassVar[Mapping[str, int]] = {}

    @abc.abstractmethod
    def route(self, votes: Votes, params: PyTree) -> Iterable[Any]:
        """Map one example's votes to poses `[..., J, D]`, activations `[..., J]` and couplings.

        The couplings are `[..., J, I]`, or `[..., 1, I]` if they are the same for all parents. A
        fourth result may be a dictionary of extras, each with a value or an array per parent,
        `[..., J, ...]`. Callers get them with `return_all=True`.
        """

    def init(self, key: Array, shape: LayerShape) -> PyTree:
        """The first values of the rule's own parameters: any tree of arrays. By default, none."""
        return {}

    def init_kernel(self, key: Array, shape: LayerShape) -> Array:
        """The first value of the layer's kernel, unless the layer has a `kernel_init`.

        By default it is normal, and scaled so that a uniformly coupled sum of votes is about as
        long as one child's pose, whatever the numbers of children and parents.
        """
        scale = shape.parents / math.sqrt(shape.own_weights * shape.out_columns)
        return normal(key, shape.kernel, scale)

    def prepare(self, poses: Array, activations: Array) -> Array:
        """The poses that the children vote with, `[..., rows, columns]`; by default their own."""
        return poses

    def _default_params(self, shape: LayerShape) -> PyTree:
        """The parameters for a caller who gives none."""
        return self.init(jax.random.key(0), shape)


def check_rule(rule: object) -> None:
    """Require a rule, and not its class or its function."""
    if not isinstance(rule, Routing):
        raise TypeError(f"routing must be a rule, such as nn.EMRouting(), but is {rule!r}.")


def checked_params(rule: Routing, params: PyTree, shape: LayerShape) -> PyTree:
    """A rule's parameters, which must be like those of its `init` if it has one."""
    if params is None:
        return rule._default_params(shape)
    if type(rule).init is not Routing.init:
        expected = jax.eval_shape(lambda: rule.init(jax.random.key(0), shape))
        check_params(type(rule).__name__, params, expected)
    return params


def alike_in_all_rows(rule: Routing, params: PyTree, rows: int) -> PyTree:
    """A built-in rule's parameters, with those for single entries averaged over a pose's rows."""
    for name, axis in rule._entry_axes.items():
        if name in params:
            shape = params[name].shape
            split = params[name].reshape(*shape[:axis], rows, -1)
            mean = jnp.broadcast_to(split.mean(axis, keepdims=True), split.shape)
            params = {**params, name: mean.reshape(shape)}
    return params


def for_rotations(rule: Routing, params: PyTree, rows: int) -> PyTree:
    """A rule's parameters, with zeros for the entries of a pose that turn in space."""
    # A subclass with equations of its own does not inherit the promise.
    owner = next(x for x in type(rule).__mro__ if vars(x).keys() & {"route", "keeps_rotations"})
    if not vars(owner).get("keeps_rotations"):
        raise InputError(
            f"{type(rule).__name__} does not keep rotations in space. Use EMRouting or "
            "DynamicRouting. If a rule of your own does, give it keeps_rotations = True."
        )
    if rows != 4:
        raise InputError(f"Poses that turn in space have 4 rows, but these have {rows}.")
    for name, axis in rule._entry_axes.items():
        if name in params:
            *turning, fourth = jnp.split(params[name], 4, axis)
            params = {
                **params,
                name: jnp.concatenate([*map(jnp.zeros_like, turning), fourth], axis),
            }
    return params


class Published(Routing):
    """A built-in rule."""

    _paper: ClassVar[Mapping[str, Any]] = {}  # The options that undo capsjax's departures.

    @classmethod
    def paper(cls, **options: Any) -> Self:
        """The rule as its function is by default, with no scaling, damping or bias of capsjax's."""
        return cls(**{**cls._paper, **options})

    def init(self, key: Array, shape: LayerShape) -> dict[str, Array]:
        return {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Iterative:
    """The settings of a rule that iterates."""

    iterations: int = 3
    stop_gradient: bool = False

    def __post_init__(self) -> None:
        check_iterations(self.iterations)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Summing(Published):
    """A rule whose activation is the length of a sum of votes."""

    normalize: bool = True

    # The first length of that sum, in children's lengths. Below 2, `squash` makes lengths shrink
    # from layer to layer until they vanish.
    _gain: ClassVar[float] = 2.5
    # The limit on the first length of a single vote. Long votes make the couplings hard at once,
    # which saturates the parents; a whole grid of like votes in a class layer does so sooner.
    _longest_vote: ClassVar[float] = 3.0
    _longest_shared_vote: ClassVar[float] = 2.0

    def init_kernel(self, key: Array, shape: LayerShape) -> Array:
        vote = shape.parents / math.sqrt(shape.own_weights)
        limit = self._longest_shared_vote if shape.shared else self._longest_vote
        return min(self._gain, limit / vote) * super().init_kernel(key, shape)

    def prepare(self, poses: Array, activations: Array) -> Array:
        # Nothing changes for squashed children; any others become vector capsules.
        return with_length(poses, activations) if self.normalize else poses

    def _sum_scale(self, votes: Votes) -> Array:
        scale = votes.sum_scale()
        return scale if self.normalize else jnp.ones_like(scale)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Averaging(Published):
    """A rule whose pose is a mean of the votes, and so independent of the layer's sizes."""

    normalize: bool = True

    def init_kernel(self, key: Array, shape: LayerShape) -> Array:
        noise = normal(key, shape.kernel, 0.6 / math.sqrt(shape.in_columns))
        return noise + np.eye(shape.in_columns, shape.out_columns, dtype=noise.dtype)[None, None]

    def prepare(self, poses: Array, activations: Array) -> Array:
        return unit_rms(poses) if self.normalize else poses
