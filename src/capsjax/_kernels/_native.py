"""The arrays of the native kernel, and the calls to it. `native/call.h` checks the same shapes.

G groups, each with weights of its own, hold E examples. An example has N positions, each of which
routes I children to J parents in T iterations. A vote has D entries. An array that is not wanted
has an empty last axis.
"""

import ctypes
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from capsjax._kernels._contract import vary_alike
from capsjax._kernels._rows import Sliding

Shape = tuple[Any, ...]

_MOST_GPU_CHILDREN = 2304


@dataclasses.dataclass(frozen=True)
class Library:
    """One build of the kernel."""

    name: str
    handle: ctypes.CDLL = dataclasses.field(repr=False)

    @property
    def platform(self) -> str:
        """What JAX calls the platform that it runs on."""
        return "cuda" if self.name == "cuda" else "cpu"

    @property
    def target(self) -> str:
        """The name of its custom call."""
        return f"capsjax_route_{self.name}"


def gpu_obstacle(pose: tuple[int, int, int], children: int) -> str | None:
    """Why a parent's votes would not fit the registers of a block of threads."""
    if pose != (4, 4, 4):
        return "on a GPU it takes only layers with 4x4 poses"
    if children > _MOST_GPU_CHILDREN:
        return f"on a GPU a parent can have {_MOST_GPU_CHILDREN} children, and one has {children}"
    return None


class Options(NamedTuple):
    """The rule's settings, in the order of `Option` in `native/call.h`."""

    is_em: bool
    accumulates: bool = True  # Whether an iteration adds to the last one's scores.
    leaky: bool = False
    relative_cost: bool = False
    stop_gradient: bool = False
    bfloat16: bool = False


@dataclasses.dataclass(frozen=True)
class Spec:
    """What a call is, besides its arrays. Without `sliding`, one parent sees one whole cell."""

    library: Library
    options: Options
    sliding: Sliding | None
    variances: bool = False
    couplings: bool = False


class Operands(NamedTuple):
    """A layer's input in float32, with the axis G first. Masked poses and activations are 0."""

    kernel: Array  # [own, J, Q, R]; child i has the matrices of i % own.
    params: Array  # [T, J, ...]: EM's beta_u, beta_a, lambda and floor; or the bias.
    offsets: Array  # [I or 0, D], added to the votes.
    poses: Array  # [E, cells, types, P, Q]
    activations: Array  # [E, cells, types]
    log_first: Array  # [E, cells, types]: a child's first log coupling; -inf under a mask.
    scales: Array  # [E, N]: what divides EM's cost, or multiplies dynamic routing's sum.


class Parents(NamedTuple):
    """A layer's output, with the axes G and E first."""

    poses: Any  # [N, J, D]
    logits: Any  # [N, J], of EM.
    variances: Any  # [N, J, D], of EM.
    couplings: Any  # [N, J, I]


def _tables(spec: Spec) -> tuple[np.ndarray, np.ndarray]:
    if spec.sliding is None:
        return np.zeros((1, 1), np.int32), np.zeros((1, 1), np.int32)
    return spec.sliding.cells(), spec.sliding.positions()


def result_shapes(spec: Spec, x: Operands, *, keep: bool) -> list[Shape]:
    """The shapes of `Parents`; with `keep`, also of the two arrays that `backward` needs."""
    groups, examples, cells, types, rows, _ = x.poses.shape
    iterations, dim, is_em = x.params.shape[1], rows * x.kernel.shape[-1], spec.options.is_em
    positions, slots = _tables(spec)[0].shape
    each = (groups, examples, positions, x.kernel.shape[2])
    shapes = [
        (*each, dim),
        (*each[:-1], each[-1] * is_em),
        (*each, dim * spec.variances),
        (*each, slots * types * spec.couplings),
    ]
    records = (*each, iterations, 2 * dim + 4 if is_em else dim + 1)
    normalisers = (groups, examples, iterations - 1, 2, cells * types)
    return [*shapes, records, normalisers] if keep else shapes


def scratch_floats(spec: Spec, x: Operands, examples: int, *, is_backward: bool) -> int:
    """The working memory that XLA must provide. A CPU's threads allocate their own."""
    if spec.library.platform == "cpu":
        return 0
    sizes = (examples, *_tables(spec)[0].shape, *x.poses.shape[2:4], x.kernel.shape[2])
    count = spec.library.handle.capsjax_scratch_size
    count.restype = ctypes.c_int64
    return count((ctypes.c_int64 * 6)(*sizes), x.params.shape[1], spec.options.is_em, is_backward)


def _call(spec: Spec, x: Operands, more: Sequence[Array], shapes: Sequence[Shape]) -> list[Array]:
    scratch = (scratch_floats(spec, x, x.poses.shape[1], is_backward=bool(more)),)
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (*shapes, scratch)]
    options = sum(int(flag) << bit for bit, flag in enumerate((*spec.options, bool(more))))
    arguments = vary_alike((*map(jnp.asarray, _tables(spec)), *x, *more))
    call = jax.ffi.ffi_call(spec.library.target, results)
    return list(call(*arguments, options=np.int64(options)))[:-1]


def forward(spec: Spec, x: Operands, *, keep: bool) -> list[Array]:
    """The arrays of `result_shapes`."""
    shapes = result_shapes(spec, x, keep=keep)
    return _call(spec, x, (), shapes if keep else [*shapes, (0,), (0,)])[: len(shapes)]


def backward(spec: Spec, x: Operands, cotangents: Parents, kept: Sequence[Array]) -> list[Array]:
    """The gradients of the kernel, the parameters, the poses and the activations."""
    shapes = [x.kernel.shape, x.params.shape, x.poses.shape, x.activations.shape]
    return _call(spec, x, (*cotangents, *kept), shapes)
