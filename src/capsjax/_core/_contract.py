"""Two JAX primitives that keep sums over votes, and their derivatives, in single passes.

On a CPU, XLA vectorises plain elementwise loops well and little else: a reduction writes its
input out first, and a gather or transpose that is fused into a loop makes the loop scalar.
Automatic differentiation creates just such reductions. So `contract` is a sum of products whose
derivatives and transposes are again `contract`, and `fence` stops fusion. Their CPU forms are
chosen when a program is lowered; on every other platform they are little more than a sum, and
the identity.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from capsjax._core._primitives import (
    Zero,
    define,
    has_primitives,
    is_undefined,
    lowered,
)
from capsjax._core._standard import is_standard

T = TypeVar("T")

KEPT = "capsjax_statistic"

# Terms that one CPU loop adds up. More run no faster and take longer to compile.
_MAX_TERMS = 32
_MAX_LANE_TERMS = 18
_LANES = 8
_SHORT = 4


def vary_alike(tree: T, *others: Any) -> T:
    """Inside `shard_map`, mark `tree` as varying over every mesh axis that any argument does."""

    def varying(x: Array) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves((tree, others))))

    def cast(x: Array) -> Array:
        missing = tuple(sorted(axes - varying(x), key=str))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree)


def keep(x: Array) -> Array:
    """Have the backward pass keep a small value that takes a pass over the votes to recompute."""
    return x if is_standard() else checkpoint_name(x, KEPT)


def fence(x: Array) -> Array:
    """Return `x`; on a CPU, force it into memory in this layout, and its gradient too."""
    return _fence_p.bind(x) if has_primitives() else x


def _fence_on_cpu(x: Array) -> Array:
    # XLA drops optimisation barriers before it fuses, but cannot fuse across a loop. This loop is
    # empty and never runs; the barriers hide that until it is too late to remove it.
    never = lax.optimization_barrier(jnp.asarray(False))
    # A barrier for each value: inside shard_map, a joint one would change the flag's type.
    body = functools.partial(jax.tree.map, lax.optimization_barrier)
    return lax.while_loop(lambda carry: carry[0], body, (never, x))[1]


_fence_p = define(
    "capsjax_fence",
    run=lambda x: x,
    abstract=lambda x: x,
    transpose=lambda cotangent, _: [fence(cotangent)],
    batch=lambda args, dims: (fence(args[0]), dims[0]),
    lowerings={None: lambda _, x: [x], "cpu": lowered(_fence_on_cpu)},
)


def contract(*factors: Array, axis: int, squared_gap: tuple[Array, Array] | None = None) -> Array:
    """Sum the product of `factors`, times `(x - y) ** 2` for `squared_gap=(x, y)`, over `axis`.

    All operands have the same rank and broadcast against each other.
    """
    operands = (*(squared_gap or ()), *factors)
    dtype = jnp.result_type(*operands)
    operands = tuple(x.astype(dtype) for x in operands)
    axis %= operands[0].ndim
    return _contract(operands, (axis,), 2 if squared_gap else 0).squeeze(axis)


def total(x: Array) -> Array:
    """The sum over the last axis."""
    return contract(x, axis=-1)


def summed(x: Array, axis: int) -> Array:
    """The sum over an axis, which stays with size 1."""
    return jnp.expand_dims(contract(x, axis=axis), axis)


def largest(x: Array, axis: int) -> Array:
    """The maximum over an axis, which stays with size 1."""
    return fence(x).max(axis, keepdims=True)


def expand(x: Array, shape: Sequence[int]) -> Array:
    """`jnp.broadcast_to`, with `contract` as the sum in its gradient."""
    if x.shape == tuple(shape):
        return x
    x = x.reshape((1,) * (len(shape) - x.ndim) + x.shape)
    return _contract((x, jnp.ones(shape, x.dtype)), (), 0)


def _contract(operands: Sequence[Array], axes: tuple[int, ...], power: int) -> Array:
    """With `power`, the first two operands enter as `(x - y) ** power`. Keeps summed axes."""
    if not has_primitives():
        return _plain(*operands, axes=axes, power=power)
    return _contract_p.bind(*vary_alike(operands), axes=axes, power=power)


def _product(operands: Sequence[Array], power: int) -> Array:
    if power:
        operands = (*operands[2:], (operands[0] - operands[1]) ** power)
    return functools.reduce(operator.mul, operands)


def _plain(*operands: Array, axes: tuple[int, ...], power: int) -> Array:
    product = _product(operands, power)
    return product.sum(axes, keepdims=True) if axes else product


def _on_accelerator(*operands: Array, axes: tuple[int, ...], power: int) -> Array:
    """Make a weight's gradient a sum of a matrix's rows, lest XLA transpose the votes for it."""
    product = _product(operands, power)
    *leading, last = axes or (0,)
    size = product.shape[last] if leading else None
    if leading != list(range(len(leading))) or not isinstance(size, int) or not 0 < size <= _SHORT:
        return _plain(*operands, axes=axes, power=power)
    product = functools.reduce(operator.add, jnp.split(product, size, last))
    kept = product.shape[len(leading) :]
    rows = product.reshape(math.prod(product.shape[: len(leading)]), math.prod(kept))
    return rows.sum(0).reshape(*(1 for _ in leading), *kept)


def _on_cpu(*operands: Array, axes: tuple[int, ...], power: int) -> Array:
    """Add slices of the summed axes in one elementwise loop, then sum the little that is left."""
    shape = jnp.broadcast_shapes(*(x.shape for x in operands))
    if any(jax.export.is_symbolic_dim(shape[axis]) for axis in axes):
        return _plain(*operands, axes=axes, power=power)
    last = len(shape) - 1
    pieces: dict[int, int] = {}
    for axis in sorted(axes, key=lambda axis: shape[axis]):
        room = _MAX_TERMS // math.prod(pieces.values())
        is_dot = axis == last and len(operands) == 1  # Nothing to fuse: the product below does it.
        pieces[axis] = 1 if is_dot else _pieces(shape[axis], room, innermost=axis == last)

    def piece(x: Array, index: Sequence[int]) -> Array:
        for (axis, count), k in zip(pieces.items(), index, strict=True):
            if x.shape[axis] != 1:
                width = shape[axis] // count
                x = lax.slice_in_dim(x, k * width, (k + 1) * width, axis=axis)
        return x

    indices = itertools.product(*map(range, pieces.values()))
    terms = (_product([piece(x, index) for x in operands], power) for index in indices)
    sums = functools.reduce(operator.add, terms)
    if sums.shape[last] != 1 and last in axes:
        sums = (_fence_on_cpu(sums) @ jnp.ones(sums.shape[last], sums.dtype))[..., None]
    if all(sums.shape[axis] == 1 for axis in axes):
        return sums
    finish = _plain if sums.shape == shape else _on_cpu
    return finish(_fence_on_cpu(sums), axes=axes, power=0)


def _lower_on_cpu(context: Any, *operands: Any, axes: tuple[int, ...], power: int) -> Any:
    """XLA may have spread the first axis, the batch, over devices. Slices of it would move."""

    def batch_last(*operands: Array) -> Array:
        others = tuple(axis for axis in axes if axis)
        return _on_cpu(*operands, axes=others, power=power).sum(0, keepdims=True)

    if 0 in axes and getattr(context.module_context.axis_context, "num_devices", 1) > 1:
        return lowered(batch_last)(context, *operands)
    return lowered(_on_cpu)(context, *operands, axes=axes, power=power)


def _pieces(size: int, room: int, *, innermost: bool) -> int:
    """How many equal slices to cut an axis into. The innermost must still fill a vector."""
    counts = [count for count in range(1, min(size, room) + 1) if size % count == 0]
    if innermost:
        counts = [c for c in counts if c <= _MAX_LANE_TERMS and size // c >= 2 * _LANES] or [1]
        counts = [c for c in counts if size // c % _LANES == 0] or counts
    return counts[-1]


def _abstract(*operands: Any, axes: tuple[int, ...], power: int) -> Any:
    plain = functools.partial(_plain, axes=axes, power=power)
    return jax.make_jaxpr(plain)(*operands).out_avals[0]


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, axes: tuple[int, ...], power: int
) -> tuple[Array, Array]:
    out = _contract(primals, axes, power)
    full = jnp.broadcast_shapes(*(x.shape for x in primals))
    terms = []
    for k, tangent in enumerate(tangents):
        if isinstance(tangent, Zero):
            continue
        if power and k < 2:  # d (x - y)^n = n (x - y)^(n - 1) (dx - dy)
            rest = primals if power > 1 else primals[2:]
            scale = power if k == 0 else -power
            terms.append(scale * _spanning(full, (*rest, tangent), axes, power - 1))
        else:
            terms.append(_contract((*primals[:k], tangent, *primals[k + 1 :]), axes, power))
    return out, functools.reduce(operator.add, terms)


def _spanning(
    full: Sequence[int], operands: Sequence[Array], axes: tuple[int, ...], power: int
) -> Array:
    """Contract operands as if broadcast to `full`, which a dropped operand may have spanned."""
    shape = jnp.broadcast_shapes(*(x.shape for x in operands))
    if shape != tuple(full):
        operands = (*operands[:-1], jnp.broadcast_to(operands[-1], full))
    return _contract(operands, axes, power)


def _transpose(
    cotangent: Any, *operands: Any, axes: tuple[int, ...], power: int
) -> list[Array | None]:
    (k,) = (k for k, x in enumerate(operands) if is_undefined(x))
    result: list[Array | None] = [None] * len(operands)
    if not isinstance(cotangent, Zero):
        shape = operands[k].aval.shape
        rest = (*operands[:k], cotangent, *operands[k + 1 :])
        full = jnp.broadcast_shapes(*(x.shape for x in rest))
        axes = tuple(axis for axis, size in enumerate(shape) if size == 1 and full[axis] != 1)
        result[k] = jnp.broadcast_to(_contract(rest, axes, power), shape)
    return result


def _batch(
    operands: Sequence[Array], dims: Sequence[int | None], *, axes: tuple[int, ...], power: int
) -> tuple[Array, int]:
    leading = [
        x[None] if dim is None else jnp.moveaxis(x, dim, 0)
        for x, dim in zip(operands, dims, strict=True)
    ]
    return _contract(leading, tuple(axis + 1 for axis in axes), power), 0


_contract_p = define(
    "capsjax_contract",
    run=_plain,
    abstract=_abstract,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    lowerings={None: lowered(_on_accelerator), "cpu": _lower_on_cpu},
)
