"""When a CPU's kernel should put an example in each lane of a vector, in place of a child.

Costs are those of one parent, forward and backward, in units of what one entry of a vote costs with
children in the lanes. They were fitted to timings.
"""

import jax.numpy as jnp

from capsjax._kernels._adapters import Adapter, adapter_for
from capsjax._kernels._facts import Facts
from capsjax._kernels._libraries import WIDTHS
from capsjax._kernels._operation import Library

# With children in the lanes: a parent's own work, in vectors, and a multiply-add of the votes.
_PARENT_COST, _PRODUCT_COST = 14, 1 / 15
# With examples there: an entry of a vote; or without votes an entry of a pose, a multiply-add by
# the kernel, and a pair.
_ENTRY_COST = 1.75
_POSE_COST, _MATRIX_COST, _PAIR_COST = 0.5, 0.3, 4
# In three iterations, the backward pass holds so many vectors for each entry of a parent. Without
# votes, their gradient has so many terms.
_PARENT_VECTORS, _TERMS = 16, 5
# What a core's own cache holds, and the most that a thread may hold without votes.
_CACHE_BYTES, _MOST_BYTES = 2**20, 2**23


def declines_votes(facts: Facts) -> str | None:
    """Why votes should not be routed so, once they are made."""
    problem = facts.problem
    if reason := _obstacle(facts, ("dynamic", "em")):
        return reason
    if problem.is_given and problem.batch.votes.shape[-2] != problem.parents:
        return "the parents share the votes"
    cost = _ENTRY_COST * (problem.children + 1) * problem.dim
    if _padded(facts, problem.examples) * cost > _cost_by_children(facts):
        return "children fill the lanes better"
    return _too_large(facts, problem.children * problem.parents * problem.dim)


def declines_factoring(facts: Facts) -> str | None:
    """Why a layer should not be routed so, with no votes made."""
    problem = facts.problem
    if reason := _obstacle(facts, ("dynamic",)):
        return reason
    if problem.is_given or problem.dtype != jnp.float32:
        return "the votes are given, or are to be rounded"
    rows, columns, _ = facts.pose
    poses, product = problem.children * rows * columns, columns * problem.dim
    cost = _POSE_COST * poses + _MATRIX_COST * facts.own_weights * product
    cost += _ENTRY_COST * problem.dim + _PAIR_COST * problem.children
    making = _PRODUCT_COST * problem.examples * problem.children * product
    padded = _padded(facts, problem.examples)
    if padded >= 2 * problem.examples:
        return "the examples would fill no more than half of the lanes"
    if padded * cost > _cost_by_children(facts) + making:
        return "making the votes costs less"
    each_parent = 2 * facts.own_weights * rows * columns + 2 * problem.dim + problem.children
    vector = 4 * _width(facts)
    if (
        vector * poses > _CACHE_BYTES
        or vector * _TERMS * problem.parents * each_parent > _MOST_BYTES
    ):
        return "the work would not stay in the cache"
    return None


def _obstacle(facts: Facts, rules: tuple[str, ...]) -> str | None:
    if facts.obstacle is not None:
        return facts.obstacle
    adapter = adapter_for(facts.problem)
    assert isinstance(adapter, Adapter)
    if not facts.is_on_cpu or adapter.options.rule not in rules:
        return f"it needs a CPU, and {' or '.join(rules)} routing without first logits"
    return "the votes come from windows" if facts.problem.geometry.window else None


def _cost_by_children(facts: Facts) -> float:
    problem = facts.problem
    entries = _padded(facts, problem.children) * _padded(facts, problem.dim)
    return problem.examples * (entries + _PARENT_COST * _width(facts))


def _too_large(facts: Facts, floats: int) -> str | None:
    """A thread may hold as much as the other paths keep for the backward pass."""
    problem = facts.problem
    entries = problem.parents * problem.dim
    held = 4 * _width(facts) * (floats + _PARENT_VECTORS * entries)
    kept = 4 * 3 * problem.examples * entries
    return "it would take more memory" if held > max(kept, _CACHE_BYTES) else None


def _width(facts: Facts) -> int:
    assert isinstance(facts.library, Library)
    return WIDTHS[facts.library.name]


def _padded(facts: Facts, count: int) -> int:
    return count + -count % _width(facts)
