"""The table of implementations. Each says what it serves, or why it declines a problem.

The logger `capsjax` gets each answer at the level DEBUG.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from capsjax._core import Parents, Problem, zero_unless
from capsjax._kernels import _equations as equations
from capsjax._kernels import _fused as fused
from capsjax._kernels._casting import MOST_SMALL_COLUMNS
from capsjax._kernels._choice import EXPORTING, implementation, is_demanded
from capsjax._kernels._facts import Facts
from capsjax._kernels._libraries import WIDTHS
from capsjax._kernels._operation import Library, NoKernelError
from capsjax._kernels._routing import VoteSource
from capsjax._kernels._rows import declines_factoring, declines_votes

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


class Path(NamedTuple):
    """One way to solve a problem. `declines` gives a reason, or None if the path serves it."""

    name: str
    serves: str
    declines: Callable[[Facts], str | None]
    run: Callable[[Problem], Parents]


def solve(problem: Problem) -> Parents:
    """Route by the first path that serves the problem. A masked parent's results are zeros."""
    facts = Facts(problem)
    if is_demanded() and facts.obstacle not in (None, EXPORTING):
        raise NoKernelError(str(facts.obstacle))
    log = logging.getLogger("capsjax")
    for path in TABLE:
        reason = path.declines(facts)
        if reason is None:
            break
        log.debug("The path %s declines %s: %s.", path.name, facts, reason)
    log.debug("The path %s routes %s. It serves %s.", path.name, facts, path.serves)
    return zero_unless(problem.batch.parent_mask, path.run(problem))


def _declines_equations(facts: Facts) -> str | None:
    """What stands against any form of the equations that does not hold the votes."""
    if is_demanded() and facts.obstacle is None:
        return "the native kernel is demanded"
    if facts.problem.batch.pair_mask is not None:
        return "it takes no pair mask"
    return None


def _declines_factored(facts: Facts) -> str | None:
    if facts.problem.is_given or facts.problem.positions > 1:
        return "the votes are given, or come from windows"
    if reason := _declines_equations(facts):
        return reason
    if not _factoring_pays(facts):
        return "making the votes costs less"
    if any(facts.needs):
        return "the rule needs more than sums and agreements"
    return None


def _factoring_pays(facts: Facts) -> bool:
    """Compare the costs of one parent, forward and backward."""
    children = facts.problem.children
    rows, columns, out_columns = facts.pose
    if jax.export.is_symbolic_dim(children):
        return True
    if children == facts.own_weights:
        return False
    product = rows * columns * out_columns
    factored = 3 * _PASSES * (children * rows * columns + facts.own_weights * product)
    made = children * (4 * product + _ENTRY_COST * facts.problem.dim)
    if facts.obstacle is not None:
        return factored < made
    return _THIN_PRODUCTS * factored + _FACTORED_PAIR_COST * children < made + _PAIR_COST * children


def _declines_shared(facts: Facts) -> str | None:
    problem = facts.problem
    if not problem.is_given or problem.batch.votes.shape[-2] == problem.parents:
        return "each parent has votes of its own"
    if facts.obstacle is None and problem.parents <= _MOST_COPIED_PARENTS:
        return "the kernel copies the votes for so few parents at less cost"
    return _declines_equations(facts)


def _declines_given(facts: Facts) -> str | None:
    return facts.obstacle if facts.problem.is_given else "the votes are not given"


def _declines_remade(facts: Facts) -> str | None:
    if facts.obstacle is not None:
        return facts.obstacle
    if not facts.is_on_cpu:
        return None if facts.pose == (4, 4, 4) else "on a GPU it makes only the votes of 4x4 poses"
    _, columns, out_columns = facts.pose
    weights = facts.problem.children * facts.problem.parents * columns * out_columns
    is_small = columns <= _MOST_REMADE_COLUMNS and weights <= _MOST_REMADE_WEIGHTS
    return None if is_small else "the poses are wide or the weights many"


def _declines_product(facts: Facts) -> str | None:
    if facts.obstacle is not None:
        return facts.obstacle
    assert isinstance(facts.library, Library)
    problem = facts.problem
    rows, columns, _ = facts.pose
    is_shared_and_wide = facts.own_weights < problem.children and columns > MOST_SMALL_COLUMNS
    if is_shared_and_wide or not facts.is_on_cpu:
        return None
    # The kernel's products leave a lane idle for each child that its last vector lacks.
    idle_lanes = -problem.children % WIDTHS[facts.library.name]
    has_rows = problem.examples * problem.positions * rows >= _LEAST_PRODUCT_ROWS
    if has_rows and columns * idle_lanes > _XLA_PRODUCT_COLUMNS * problem.children:
        return None
    return "the kernel makes these votes faster than XLA"


def _declines_swept(facts: Facts) -> str | None:
    problem = facts.problem
    if not facts.is_on_cpu:
        return "it needs the CPU's native library"
    if problem.is_given or facts.pose[1] > MOST_SMALL_COLUMNS or problem.dtype != jnp.float32:
        return "it needs small poses in float32"
    if reason := _declines_equations(facts):
        return reason
    if facts.needs.values:
        return "the rule reads the votes themselves"
    return None


def _by_equations(problem: Problem) -> Parents:
    """What the kernel must compute: the same problem, solved with no native code."""
    with implementation("jax"):
        return solve(dataclasses.replace(problem, wants_extras=True))


TABLE = (
    Path(
        "native-factored",
        "dynamic routing with shared or small weights, which the kernel runs with no votes",
        declines_factoring,
        functools.partial(fused.route_factored, _by_equations),
    ),
    Path(
        "factored",
        "many children that share their weights, by a rule of sums and agreements, with no votes",
        _declines_factored,
        equations.without_votes,
    ),
    Path(
        "shared",
        "given votes that many parents share, by matrix products with no copies",
        _declines_shared,
        functools.partial(equations.in_chunks, equations.shared_votes),
    ),
    Path(
        "native-rows",
        "given votes of few children, with an example in each lane of a vector",
        lambda facts: _declines_given(facts) or declines_votes(facts),
        functools.partial(fused.route, _by_equations, VoteSource.GIVEN, lanes_are_rows=True),
    ),
    Path(
        "native-given",
        "given votes, which the kernel reads once forward and once backward",
        _declines_given,
        functools.partial(fused.route, _by_equations, VoteSource.GIVEN),
    ),
    Path(
        "native-remade",
        "small poses and few weights, whose votes the kernel makes again in each pass",
        _declines_remade,
        functools.partial(fused.route, _by_equations, VoteSource.REMADE),
    ),
    Path(
        "native-product",
        "a GPU's other layers, or wide poses with shared weights or few children: XLA makes votes",
        _declines_product,
        functools.partial(fused.route_products, _by_equations),
    ),
    Path(
        "native-stored",
        "any other layer of a rule that the kernel knows, whose votes it makes once",
        lambda facts: facts.obstacle,
        functools.partial(fused.route, _by_equations, VoteSource.STORED),
    ),
    Path(
        "swept",
        "any rule on small poses, by its equations on native operations",
        _declines_swept,
        functools.partial(equations.in_chunks, equations.swept_votes, holds_votes=False),
    ),
    Path(
        "held",
        "everything, by the equations on the votes of a chunk",
        lambda facts: None,
        functools.partial(equations.in_chunks, equations.held_votes),
    ),
)
