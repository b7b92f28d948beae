"""A native operation as a JAX primitive that every transformation can go through.

Native code knows a forward pass and its gradient. Each operation also carries JAX equations, which
take over for all else: forward mode, higher derivatives, exports and other platforms. They are
traced only then, which is why a step on the kernel compiles quickly.
"""

import abc
import ctypes
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._core import (
    Zero,
    define,
    instantiate_zeros,
    is_undefined,
    keep,
    lower_fun,
    vary_alike,
)
from capsjax._errors import InputError
from capsjax._kernels._chunks import chunked
from capsjax._kernels._partitioning import may_be_partitioned, partitioned

Shape = tuple[int, ...]
Arrays = Sequence[Any]
_Kind = Literal["forward", "keep", "tangent", "backward"]


class NoKernelError(InputError):
    """The native kernel was demanded, and cannot do the work."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f'The native kernel cannot be used: {self.reason}. Use the implementation "auto".'


@dataclasses.dataclass(frozen=True)
class Library:
    """One build of the kernel.

    Attributes:
        platform: What JAX calls the platform that it runs on.
        is_cuda: Whether it is of the CUDA source. The tests build that for a CPU too.
    """

    name: str
    handle: ctypes.CDLL = dataclasses.field(repr=False)
    platform: str = "cpu"
    is_cuda: bool = False

    def target(self, entry: str) -> str:
        """The name of an entry point's custom call."""
        return f"capsjax_{entry}_{self.name}"

    def call(self, entry: str, args: Arrays, shapes: Sequence[Shape], **attributes: Any) -> Arrays:
        """Call an entry point, whose results are float32."""
        results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        arrays = vary_alike([jnp.asarray(x) for x in args])
        return list(jax.ffi.ffi_call(self.target(entry), results)(*arrays, **attributes))


@dataclasses.dataclass(frozen=True)
class Operation(abc.ABC):
    """Native code on float32 arrays.

    Every array's first axis is the group, which is what `vmap` over weights needs. The operands
    that a group's examples share come first; the others, and the results, have the examples as
    their second axis. A result that is not wanted has an empty last axis.
    """

    library: Library

    operands: ClassVar[int]
    shared: ClassVar[int]
    moving: ClassVar[tuple[int, ...]]  # The operands that `backward` has gradients for.
    constant: ClassVar[tuple[int, ...]] = ()  # Those whose tangents are of no account.
    optional: ClassVar[tuple[int, ...]] = ()  # The results whose cotangents may be empty.

    @abc.abstractmethod
    def shapes(self, x: Arrays) -> list[Shape]:
        """The shapes of the results."""

    def kept_shapes(self, x: Arrays) -> list[Shape]:
        """The shapes of what a forward pass keeps for `backward`."""
        return []

    @abc.abstractmethod
    def forward(self, x: Arrays, *, keep: bool) -> Arrays:
        """The results, followed by what is kept."""

    @abc.abstractmethod
    def backward(self, x: Arrays, kept: Arrays, cotangents: Arrays) -> Arrays:
        """The gradients of the moving operands."""

    @abc.abstractmethod
    def in_jax(self, x: Arrays) -> Arrays:
        """One group's results by the equations; None for one that is not wanted."""

    def needing(self, used: Sequence[bool]) -> Self:
        """The operation that is enough if only some results are used."""
        return self

    def examples_at_once(self, x: Arrays) -> int | None:
        """How many examples one call may have."""
        return None

    def __call__(self, *x: Array, is_demanded: bool = False) -> list[Array]:
        """The results, for operands without the axis of groups."""
        use = _Pass("forward", self, is_demanded)

        def apply(shared: Arrays, examples: Arrays) -> list[Array]:
            return [y[0] for y in use(*(y[None] for y in (*shared, *examples)))]

        size = self.examples_at_once([jax.ShapeDtypeStruct((1, *y.shape), y.dtype) for y in x])
        shared, examples = x[: self.shared], x[self.shared :]
        return chunked(apply, examples, size)(shared, examples)


@dataclasses.dataclass(frozen=True)
class _Pass:
    """One use of the primitive. Its arguments are the operands, and then:

    kind      further arguments                        results
    forward   none                                     the operation's
    keep      none                                     those, and the arrays to keep
    tangent   the kept arrays, the moving tangents     the results' tangents
    backward  the kept arrays, the results' cotangents the moving operands' cotangents
    """

    kind: _Kind
    operation: Operation
    is_demanded: bool

    def as_(self, kind: _Kind) -> "_Pass":
        return dataclasses.replace(self, kind=kind)

    def split(self, args: Arrays) -> tuple[Arrays, Arrays, Arrays]:
        x, rest = args[: self.operation.operands], args[self.operation.operands :]
        count = len(self.operation.kept_shapes(x))
        return x, rest[:count], rest[count:]

    def shapes(self, *args: Any) -> list[Shape]:
        x = args[: self.operation.operands]
        if self.kind == "backward":
            return [x[k].shape for k in self.operation.moving]
        kept = self.operation.kept_shapes(x) if self.kind == "keep" else []
        return [*self.operation.shapes(x), *kept]

    def natively(self, *args: Array) -> Arrays:
        x, kept, rest = self.split(args)
        if self.kind == "backward":
            return self.operation.backward(x, kept, rest)
        return self.operation.forward(x, keep=self.kind == "keep")

    def natively_on_each_device(self, *args: Array) -> Arrays:
        shared = self.operation.shared
        results = [True] * len(self.shapes(*args))
        if self.kind == "backward":
            results = [k >= shared for k in self.operation.moving]
        return partitioned(self.natively, [k >= shared for k in range(len(args))], results)(*args)

    def in_jax(self, *args: Array) -> list[Array]:
        operation = self.operation
        x, _, rest = self.split(args)
        moving = [x[k] for k in operation.moving]

        def results(*moving: Array) -> list[Array]:
            moved = dict(zip(operation.moving, moving, strict=True))
            operands = [moved.get(k, y) for k, y in enumerate(x)]
            if x[0].shape[0] == 1:  # One more axis would change the layouts that XLA picks.
                found = jax.tree.map(lambda y: y[None], operation.in_jax([y[0] for y in operands]))
            else:
                found = jax.vmap(operation.in_jax)(operands)
            pairs = zip(found, operation.shapes(x), strict=True)
            return [y if shape[-1] else _emptied(found[0], len(shape)) for y, shape in pairs]

        if self.kind == "tangent":
            return jax.jvp(results, moving, list(rest))[1]
        if self.kind == "backward":
            found, pull_back = jax.vjp(results, *moving)
            pairs = zip(found, rest, strict=True)
            return list(pull_back([d if d.shape[-1] else jnp.zeros_like(y) for y, d in pairs]))
        # Only native code can make or use what it keeps, so any other use must show.
        shapes = operation.kept_shapes(x) if self.kind == "keep" else []
        kept = [jnp.full(shape, jnp.nan, jnp.float32) for shape in shapes]
        return [*results(*moving), *vary_alike(kept, x)]

    def __call__(self, *args: Array) -> list[Array]:
        if _is_sharded(args):
            return self.in_jax(*args)
        primitive = _partitioned_primitive if may_be_partitioned() else _primitive
        return primitive.bind(*vary_alike(args), use=self)


def _emptied(like: Array, rank: int) -> Array:
    """An array with an empty last axis, whose other axes are another's first."""
    return like[..., *[0] * (like.ndim - rank)][..., :0]


def _is_sharded(args: Arrays) -> bool:
    return any(axis is not None for x in args for axis in jax.typeof(x).sharding.spec)


def _abstract(*avals: Any, use: _Pass) -> list[Any]:
    like = avals[0]
    whole = avals[0].sharding.update(spec=jax.P())
    return [like.update(shape=x, sharding=whole, weak_type=False) for x in use.shapes(*avals)]


def _jvp(primals: Arrays, tangents: Arrays, *, use: _Pass) -> tuple[Arrays, Arrays]:
    operation = use.operation
    others = set(range(operation.operands)) - {*operation.moving, *operation.constant}
    if use.kind == "forward" and all(isinstance(tangents[k], Zero) for k in others):
        found = use.as_("keep")(*primals)
        count = len(operation.shapes(primals))
        inputs = (instantiate_zeros(tangents[k]) for k in operation.moving)
        return found[:count], use.as_("tangent")(*primals, *map(keep, found[count:]), *inputs)
    # What is kept follows from the operands, so the equations' derivative is the whole of it.
    dense = tuple(map(instantiate_zeros, tangents))
    results, slopes = jax.jvp(use.in_jax, tuple(primals), dense)
    return use(*primals) if use.kind == "keep" else results, slopes


def _transpose(cotangents: Arrays, *args: Any, use: _Pass) -> list[Any]:
    x, kept, tangents = use.split(args)
    given = [instantiate_zeros(d) for d in cotangents]
    for k in use.operation.optional:
        if isinstance(cotangents[k], Zero):
            given[k] = given[k][..., :0]
    pairs = zip(use.as_("backward")(*x, *kept, *given), tangents, strict=True)
    gradients = [d if is_undefined(y) else None for d, y in pairs]
    return [None] * (len(x) + len(kept)) + gradients


def _batch(args: Arrays, axes: Sequence[int | None], *, use: _Pass) -> tuple[Arrays, list[int]]:
    if _is_sharded(args):
        results = jax.vmap(use.in_jax, tuple(axes))(*args)
        return results, [0] * len(results)
    shared = use.operation.shared
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    # The mapped axis joins the examples if they still share their weights, and else the groups.
    at = int(use.kind == "forward" and all(axis is None for axis in axes[:shared]))
    inner = jax.eval_shape(lambda: _mapped_at(args[shared], axes[shared], at, size)).shape[at + 1]

    def merged(x: Array, axis: int | None) -> Array:
        x = _mapped_at(x, axis, at, size)
        return x.reshape(*x.shape[:at], size * inner, *x.shape[at + 2 :])

    start = at * shared
    results = use(*args[:start], *map(merged, args[start:], axes[start:]))
    results = [y.reshape(*y.shape[:at], size, inner, *y.shape[at + 1 :]) for y in results]
    return results, [at] * len(results)


def _mapped_at(x: Array, axis: int | None, at: int, size: int) -> Array:
    if axis is None:
        x = jnp.broadcast_to(x, (size, *x.shape))
        axis = 0
    return jnp.moveaxis(x, axis, at)


def _drop_unused(used: Sequence[bool], *rest: Any) -> tuple[list[bool], Any]:
    equation = rest[-1]  # JAX 0.12 passes one more argument before it.
    use = equation.params["use"]
    if not any(used):
        return [False] * len(equation.invars), None
    if use.kind in ("forward", "keep") and use.operation.needing(used) != use.operation:
        use = dataclasses.replace(use, operation=use.operation.needing(used))
        avals = _abstract(*(x.aval for x in equation.invars), use=use)
        variable = type(equation.outvars[0])
        pairs = zip(equation.outvars, avals, strict=True)
        results = [y if y.aval.shape == aval.shape else variable(aval) for y, aval in pairs]
        equation = equation.replace(outvars=results, params={"use": use})
    return [True] * len(equation.invars), equation


def _lower(is_partitioned: bool, context: Any, *args: Any, use: _Pass) -> Any:
    module = context.module_context
    platforms = tuple(module.platforms)
    is_native = use.kind != "tangent" and not module.lowering_parameters.for_export
    if is_native and platforms != (use.operation.library.platform,):
        is_native = False
        if use.is_demanded:
            raise NoKernelError(f"this program is being lowered for {' and '.join(platforms)}")
    natively = use.natively_on_each_device if is_partitioned else use.natively
    return lower_fun(natively if is_native else use.in_jax)(context, *args)


@functools.partial(jax.jit, static_argnames="use")
def _compiled(*args: Array, use: _Pass) -> list[Array]:
    return use(*args)


def _run(*args: Array, use: _Pass) -> list[Array]:
    # On finding a NaN, jit would call this again without end. The next operation reports it.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        return _compiled(*args, use=use)


def _define(name: str, *, is_partitioned: bool) -> Any:
    return define(
        name,
        run=_run,
        abstract=_abstract,
        jvp=_jvp,
        transpose=_transpose,
        batch=_batch,
        drop_unused=_drop_unused,
        lowerings={None: functools.partial(_lower, is_partitioned)},
        is_partitioned=is_partitioned,
    )


_primitive = _define("capsjax_native", is_partitioned=False)
# Apart, because a program that holds this one can only be lowered for devices that are at hand.
_partitioned_primitive = _define("capsjax_partitioned_native", is_partitioned=True)
