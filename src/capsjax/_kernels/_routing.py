"""A whole layer's routing as a native operation. `native/call.h` checks the same shapes.

An example has N positions, each of which routes I children to J parents in T iterations. A vote
has D entries.
"""

import ctypes
import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Array

from capsjax._core import Geometry
from capsjax._core._problem import ArrayIfUsed
from capsjax._kernels._chunks import memory_budget
from capsjax._kernels._operation import Arrays, Library, Operation, Shape

_MOST_GPU_CHILDREN, _MOST_GPU_ENTRIES = 2304, 16
# The least children that a thread of a GPU holds. Fewer need fewer registers, and more warps.
LAUNCH_SHAPES = (1, 3, 5, 9)
_SHAPE_BIT = 8
_MOST_ENTRIES = 2**26 - 1


class _Traits(NamedTuple):
    record: Callable[[int], int]  # The floats that an iteration keeps of a parent with D entries.
    uses_activations: bool = False  # It then has logits of its own, too.
    on_gpu: bool = True


# In the order of `Rules` in `native/cpu.cc`.
RULES = {
    "dynamic": _Traits(lambda dim: dim + 1),
    "em": _Traits(lambda dim: 2 * dim + 4, uses_activations=True),
    "self-attention": _Traits(lambda dim: dim, on_gpu=False),
    "primed": _Traits(lambda dim: dim + 1, on_gpu=False),
    "variational-bayes": _Traits(lambda dim: 2 * dim + 7, uses_activations=True, on_gpu=False),
    "heinsen": _Traits(lambda dim: 2 * dim + 5, uses_activations=True, on_gpu=False),
}


class VoteSource(enum.IntEnum):
    """Where the kernel gets the votes from."""

    REMADE = 0  # From the poses, in each pass.
    STORED = 1  # From the poses, once.
    GIVEN = 2  # In the poses' place, as `[E, N, I, 1, J * D or D]`. The kernel is empty.


class RuleOptions(NamedTuple):
    """A rule, and its settings in the order of `Option` in `native/call.h`."""

    rule: str
    accumulates: bool = True  # Whether an iteration adds to the last one's scores.
    leaky: bool = False
    relative_cost: bool = False  # Whether EM's cost is divided by the scale.
    relative_beta: bool = False  # Whether its beta_a is too.
    stop_gradient: bool = False
    bfloat16: bool = False

    @property
    def uses_activations(self) -> bool:
        """Whether the children's activations make a difference."""
        return RULES[self.rule].uses_activations


def size_obstacle(
    library: Library, rule: str, pose: tuple[int, int, int], children: int, dim: int
) -> str | None:
    """Why a library cannot route votes that are `(rows, columns, out_columns)` products.

    Given votes count as one row, no columns, and the entries for all parents.
    """
    rows, columns, out_columns = pose
    if max(rows * columns, rows * out_columns, columns * out_columns) > _MOST_ENTRIES:
        return f"a pose or a matrix has more than {_MOST_ENTRIES:,} entries"
    if not library.is_cuda:
        return None
    # A parent's votes must fit the registers of a block of threads.
    if not RULES[rule].on_gpu:
        return "on a GPU it knows only EM, uniform routing, and dynamic routing without logits"
    if dim > _MOST_GPU_ENTRIES:
        return f"on a GPU a vote can have {_MOST_GPU_ENTRIES} entries, and these have {dim}"
    if children > _MOST_GPU_CHILDREN:
        return f"on a GPU a parent can have {_MOST_GPU_CHILDREN} children, and one has {children}"
    return None


class Operands(NamedTuple):
    """A layer's input. A masked child's activation is 0."""

    kernel: Array  # [own, J, Q, R]; child i has the matrices of i % own.
    params: Array  # [T, J, ...], the rule's.
    offsets: Array  # [I or 0, D], added to the votes.
    poses: Array  # [E, cells, types, P, Q]
    activations: Array  # [E, cells, types]
    log_first: Array  # [E, cells, types]: a child's first log coupling; -inf under a mask.
    scales: Array  # [E, N]: what divides EM's cost, or multiplies the other rules' sums.
    parent_mask: Array  # [E, N, J or 0]: 0 for a masked parent.
    first_logits: Array  # [E, N, J, I or 0]


class Results(NamedTuple):
    """The kernel's output, with the axis E first."""

    poses: Array  # [N, J, D]
    logits: ArrayIfUsed  # [N, J], of the rules that use activations.
    variances: ArrayIfUsed  # [N, J, D], likewise.
    couplings: ArrayIfUsed  # [N, J, I]


@dataclasses.dataclass(frozen=True)
class Route(Operation):
    """Maps `Operands` to `Results`, as the hashable function `equations` does."""

    options: RuleOptions
    geometry: Geometry
    source: VoteSource = VoteSource.REMADE
    variances: bool = False
    couplings: bool = False
    equations: Callable[[Operands], Results] | None = None
    launch_shape: int = 0  # One of `LAUNCH_SHAPES`, or 0 for the kernel's own choice.
    lanes_are_rows: bool = False  # See `_rows.py`. The kernel then keeps nothing.

    operands, shared, moving, constant, optional = 9, 3, (0, 3, 1, 4, 8), (5, 6, 7), (2, 3)

    def shapes(self, x: Arrays) -> list[Shape]:
        kernel, _, _, poses, activations, _, scales, _, _ = x
        types, rows = activations.shape[-1], poses.shape[-2]
        each, dim = (*scales.shape, kernel.shape[2]), rows * kernel.shape[-1]
        children = types * int(np.prod(self.geometry.window))
        variances = self.variances and self.options.uses_activations
        return [
            (*each, dim),
            each if self.options.uses_activations else (*each[:-1], 0),
            (*each, dim if variances else 0),
            (*each, children if self.couplings else 0),
        ]

    def kept_shapes(self, x: Arrays) -> list[Shape]:
        iterations = Operands(*x).params.shape[1]
        groups, examples, cells, types = Operands(*x).activations.shape
        if self.lanes_are_rows:
            return [(groups, examples, 0)] * 2
        *each, dim = self.shapes(x)[0]
        records = (*each, iterations, RULES[self.options.rule].record(dim))
        return [records, (groups, examples, iterations - 1, 2, cells * types)]

    def forward(self, x: Arrays, *, keep: bool) -> Arrays:
        found = self._call(x, (), [*self.shapes(x), *(self.kept_shapes(x) if keep else [(0,)] * 2)])
        return found if keep else found[:-2]

    def backward(self, x: Arrays, kept: Arrays, cotangents: Arrays) -> Arrays:
        return self._call(x, (*cotangents, *kept), [x[k].shape for k in self.moving])

    def in_jax(self, x: Arrays) -> Arrays:
        assert self.equations is not None
        return list(self.equations(Operands(*x)))

    def needing(self, used: Sequence[bool]) -> Self:
        # Couplings are a sixteenth of all the votes, so do not make them for nobody.
        is_used = used[Results._fields.index("couplings")]
        return dataclasses.replace(self, couplings=self.couplings and is_used)

    def examples_at_once(self, x: Arrays) -> int | None:
        # A GPU works on all of a call's examples at once, in memory that the budget bounds.
        none, one = (self._scratch_floats(x, examples, is_backward=True) for examples in (0, 1))
        return max(1, 3 * memory_budget() // (4 * (one - none))) if one else None

    @property
    def _rule_number(self) -> int:
        return list(RULES).index(self.options.rule)

    def _scratch_floats(self, x: Arrays, examples: int, *, is_backward: bool) -> int:
        """The working memory that XLA must provide. A CPU's threads allocate their own."""
        if not self.library.is_cuda:
            return 0
        kernel, params, _, poses, activations, *_ = x
        sizes = (examples, *self.geometry.cells().shape, *activations.shape[2:], kernel.shape[2])
        dim = poses.shape[-2] * kernel.shape[-1]
        others = (params.shape[1], self._rule_number, int(self.source), dim, is_backward)
        count = self.library.handle.capsjax_scratch_size
        count.restype = ctypes.c_int64
        return count((ctypes.c_int64 * 6)(*sizes), *others)

    def _call(self, x: Arrays, more: Arrays, shapes: Sequence[Shape]) -> Arrays:
        kernel, params, offsets, poses, *per_example = x
        is_backward = bool(more)
        scratch = (self._scratch_floats(x, poses.shape[1], is_backward=is_backward),)
        tables = self.geometry.cells(), self.geometry.positions()
        flags = (*self.options[1:], is_backward, self.lanes_are_rows)
        options = sum(int(flag) << bit for bit, flag in enumerate(flags))
        found = self.library.call(
            "route",
            (*tables, kernel, poses, params, offsets, *per_example, *more),
            (*shapes, scratch),
            rule=np.int64(self._rule_number),
            source=np.int64(self.source),
            options=np.int64(options | self.launch_shape << _SHAPE_BIT),
        )
        return found[:-1]
