"""Chooses how a layer is computed, from its sizes alone, and says why.

The logger `capsjax` gets each choice at the level DEBUG.
"""

import dataclasses
import enum
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax import _kernels as kernels
from capsjax._kernels import Held, Library
from capsjax.routing._problem import Outset, Rule, Unfused


class Path(enum.Enum):
    """A way to compute a layer."""

    REMADE = "the kernel makes the votes again in each pass"
    STORED = "the kernel makes the votes once"
    GIVEN = "the kernel routes votes that are in memory"
    FACTORED = "the votes are never made"
    SWEPT = "the equations run on native operations"
    HELD = "the equations hold the votes of a chunk"


class Choice(NamedTuple):
    """A path, why it was taken, and the library that it needs."""

    path: Path
    reason: str
    library: Any = None


class Sizes(NamedTuple):
    """A layer's sizes. Votes that are given have no columns, and no weights."""

    examples: Any
    positions: int
    children: Any
    parents: int
    rows: int
    columns: int
    out_columns: int
    own_weights: int
    dtype: Any
    masks_parents: bool = False
    has_start: bool = False
    shares_votes: bool = False  # A child has one given vote for all its parents.

    def with_outset(self, outset: Outset) -> "Sizes":
        """The same, with a note of what the caller says of the parents."""
        return self._replace(
            masks_parents=outset.mask is not None, has_start=outset.start is not None
        )

    @property
    def dim(self) -> int:
        """The entries of a vote."""
        return self.rows * self.out_columns

    @property
    def pairs(self) -> Any:
        """The votes of one example."""
        return self.positions * self.children * self.parents


class Needs(NamedTuple):
    """What a rule's equations do with the votes."""

    values: bool  # They read `Votes.values`.
    squares: bool  # They take moments or distances.


# The passes over the votes that a rule usually makes, forward.
_PASSES = 5
# Costs on a CPU, in multiply-adds at the rate of a matrix product: the kernel's routing of one
# entry of a vote and of one pair, and XLA's of one pair when no votes are made.
_ENTRY_COST, _PAIR_COST, _FACTORED_PAIR_COST = 60, 150, 700
# XLA's products of the factored form are thin, and so this much slower.
_THIN_PRODUCTS = 3
# Handing XLA's votes to the kernel costs as much as this many columns, given enough rows.
_XLA_PRODUCT_COLUMNS, _LEAST_PRODUCT_ROWS = 64, 8
# For so many parents, the kernel's copies of shared votes cost less than XLA's thin products.
_MOST_COPIED_PARENTS = 8
# Up to these, making a vote again costs less than fetching it.
_MOST_REMADE_COLUMNS, _MOST_REMADE_WEIGHTS = 5, 2**19


def choose(rule: Rule, sizes: Sizes, needs: Callable[[], Needs]) -> Choice:
    """The cheapest path that the current `implementation` allows."""
    choice = _cheapest(rule, sizes, needs)
    log = logging.getLogger("capsjax")
    log.debug("Routing %s: %s, because %s.", sizes, choice.path.value, choice.reason)
    return choice


def _cheapest(rule: Rule, sizes: Sizes, needs: Callable[[], Needs]) -> Choice:
    library = kernels.find_library(sizes.dtype, sizes[:3])
    obstacle = _obstacle(rule, sizes, library)
    if kernels.is_demanded() and obstacle not in (None, kernels.EXPORTING):
        raise kernels.NoKernelError(str(obstacle))

    may_factor = obstacle is not None or not kernels.is_demanded()
    if may_factor and _factoring_pays(sizes, has_kernel=obstacle is None) and not any(needs()):
        reason = "many children share their weights, and the rule needs only sums and agreements"
        return Choice(Path.FACTORED, reason)
    if may_factor and sizes.shares_votes and (obstacle or sizes.parents > _MOST_COPIED_PARENTS):
        return Choice(Path.FACTORED, "all the parents share each child's vote")
    if obstacle is None:
        assert isinstance(library, Library)
        return _in_kernel(sizes, library)
    is_on_cpu = isinstance(library, Library) and library.platform == "cpu"
    is_small = 0 < sizes.columns <= kernels.MOST_SMALL_COLUMNS and sizes.dtype == jnp.float32
    needs_equations = isinstance(rule, Unfused) or sizes.has_start
    if needs_equations and is_on_cpu and is_small and not needs().values:
        return Choice(
            Path.SWEPT, f"the poses are small, and the kernel declines ({obstacle})", library
        )
    return Choice(Path.HELD, f"the kernel declines ({obstacle})")


def _obstacle(rule: Rule, sizes: Sizes, library: Library | str) -> str | None:
    """Why the kernel cannot run the whole rule."""
    if isinstance(rule, Unfused) and library != kernels.EXPORTING:
        return rule.reason
    if isinstance(library, str):
        return library
    assert not isinstance(rule, Unfused)
    if sizes.has_start:
        return "it does not take first poses"
    if sizes.masks_parents and library.platform != "cpu":
        return "on a GPU it does not take a parent mask"
    pose = (sizes.rows, sizes.columns, sizes.out_columns)
    if not sizes.columns:
        pose = (1, 0, sizes.parents * sizes.dim)
    return kernels.obstacle(library, rule.options.rule, pose, sizes.children)


def _factoring_pays(sizes: Sizes, *, has_kernel: bool) -> bool:
    """Compare the costs of one parent, forward and backward."""
    if not sizes.columns or sizes.positions > 1:
        return False
    if jax.export.is_symbolic_dim(sizes.children):
        return True
    if sizes.children == sizes.own_weights:
        return False
    product = sizes.rows * sizes.columns * sizes.out_columns
    sums = sizes.children * sizes.rows * sizes.columns + sizes.own_weights * product
    factored = 3 * _PASSES * sums
    made = sizes.children * (4 * product + _ENTRY_COST * sizes.dim)
    if not has_kernel:
        return factored < made
    kernel = made + _PAIR_COST * sizes.children
    return _THIN_PRODUCTS * factored + _FACTORED_PAIR_COST * sizes.children < kernel


def _in_kernel(sizes: Sizes, library: Library) -> Choice:
    if not sizes.columns:
        return Choice(Path.GIVEN, "they were given", library)
    weights = sizes.children * sizes.parents * sizes.columns * sizes.out_columns
    is_small = sizes.columns <= _MOST_REMADE_COLUMNS and weights <= _MOST_REMADE_WEIGHTS
    if is_small or library.platform != "cpu":
        return Choice(Path.REMADE, "the poses are small and the weights fit the cache", library)
    if sizes.own_weights < sizes.children and sizes.columns > kernels.MOST_SMALL_COLUMNS:
        return Choice(Path.GIVEN, "one matrix product makes them from shared weights", library)
    # The kernel's products leave a lane idle for each child that its last vector lacks.
    idle_lanes = -sizes.children % kernels.WIDTHS[library.name]
    has_rows = sizes.examples * sizes.positions * sizes.rows >= _LEAST_PRODUCT_ROWS
    if has_rows and sizes.columns * idle_lanes > _XLA_PRODUCT_COLUMNS * sizes.children:
        return Choice(Path.GIVEN, "XLA makes the wide votes of so few children faster", library)
    return Choice(Path.STORED, "the poses are wide or the weights are many", library)


@dataclasses.dataclass(frozen=True)
class _Watched(Held):
    """Votes whose operations are only noted."""

    squares: list[bool]

    def weighted_sum(self, weights: Array) -> Array:
        return jnp.zeros(self.values.shape[:-1], self.values.dtype)

    def moments(self, shares: Array) -> tuple[Array, Array]:
        self.squares.append(True)
        return self.weighted_sum(shares), self.weighted_sum(shares)

    def agreement(self, poses: Array) -> Array:
        if poses.shape != self.values.shape[:-1]:
            return super().agreement(poses)
        return jnp.zeros((*poses.shape[:-1], self.values.shape[-1]), self.values.dtype)

    def distance(self, centres: Array, scales: Array) -> Array:
        self.squares.append(True)
        if not centres.shape == scales.shape == self.values.shape[:-1]:
            return super().distance(centres, scales)
        return self.agreement(centres)

    def biased(self, bias: Array, mask: Array) -> Held:
        self.squares.append(True)  # Nor has a bias a factored form.
        return self


def survey(equations: Callable[[Held], Any], sizes: Sizes, dtype: Any) -> Needs:
    """Trace a rule, to see what it does with the votes."""
    squares: list[bool] = []
    shape = (sizes.positions, sizes.parents, sizes.dim, sizes.children)
    values = jax.ShapeDtypeStruct(shape, dtype)
    reads_values = reads(lambda values: equations(_Watched(values, squares)), values)
    return Needs(reads_values, any(squares))


def reads(function: Callable[[Array], Any], x: Any) -> bool:
    """Whether a function uses more of its argument than the shape."""
    jaxpr = jax.make_jaxpr(function)(x).jaxpr
    inputs = [*jaxpr.outvars, *(y for equation in jaxpr.eqns for y in equation.invars)]
    return any(y is jaxpr.invars[0] for y in inputs)
