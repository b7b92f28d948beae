"""The native kernel as a JAX primitive that every transformation can go through.

The kernel knows a forward pass and its gradient. Each use of the primitive also carries the JAX
equations, which take over for all else: forward mode, higher derivatives, exports and other
platforms. They are traced only then, which is why a step on the kernel compiles quickly.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jaxtyping import Array

from capsjax._kernels import _native as native
from capsjax._kernels._choice import NoKernelError, is_demanded
from capsjax._kernels._chunks import map_chunks, memory_budget
from capsjax._kernels._contract import vary_alike
from capsjax._kernels._native import Operands, Parents, Spec

# Maps one group's operands to its parents. It must be hashable.
Equations = Callable[[Operands], Parents]

_OPERANDS, _SHARED = len(Operands._fields), 3
_MOVING = ("kernel", "params", "poses", "activations")  # What the kernel has gradients for.


@dataclasses.dataclass(frozen=True)
class _Pass:
    """One use of the primitive. Its arguments are the operands, and then:

    kind      further arguments                        results
    forward   none                                     the parents
    keep      none                                     the parents, and two arrays to keep
    tangent   the kept arrays, tangents of `_MOVING`   the parents' tangents
    backward  the kept arrays, the parents' cotangents the cotangents of `_MOVING`
    """

    kind: Literal["forward", "keep", "tangent", "backward"]
    spec: Spec
    equations: Equations
    is_demanded: bool

    def shapes(self, *args: Any) -> list[native.Shape]:
        x = Operands(*args[:_OPERANDS])
        if self.kind == "backward":
            return [getattr(x, name).shape for name in _MOVING]
        return native.result_shapes(self.spec, x, keep=self.kind == "keep")

    def natively(self, *args: Array) -> list[Array]:
        x, kept, rest = _split(args)
        if self.kind == "backward":
            return native.backward(self.spec, x, Parents(*rest), kept)
        return native.forward(self.spec, x, keep=self.kind == "keep")

    def in_jax(self, *args: Array) -> list[Array]:
        x, _, rest = _split(args)
        moving = [getattr(x, name) for name in _MOVING]

        def parents(*moving: Array) -> list[Array]:
            operands = x._replace(**dict(zip(_MOVING, moving, strict=True)))
            if x.poses.shape[0] == 1:  # One more axis would change the layouts that XLA picks.
                found = jax.tree.map(lambda y: y[None], self.equations(_first_group(operands)))
            else:
                found = jax.vmap(self.equations)(operands)
            shapes = native.result_shapes(self.spec, x, keep=False)
            empty = found.poses[..., :0]
            empties = (empty, found.poses[..., :0, 0], empty, empty)
            return [y if s[-1] else e for y, s, e in zip(found, shapes, empties, strict=True)]

        if self.kind == "tangent":
            return jax.jvp(parents, moving, list(rest))[1]
        if self.kind == "backward":
            results, pull_back = jax.vjp(parents, *moving)
            pairs = zip(results, rest, strict=True)
            return list(pull_back([d if d.shape[-1] else jnp.zeros_like(y) for y, d in pairs]))
        # Only the kernel can make or use what it keeps, so any other use must show.
        kept = [jnp.full(shape, jnp.nan, jnp.float32) for shape in self.shapes(*x)[4:]]
        return [*parents(*moving), *vary_alike(kept, x)]

    def __call__(self, *args: Array) -> list[Array]:
        if _is_sharded(args):
            return self.in_jax(*args)
        return _primitive.bind(*vary_alike(args), use=self)


def _split(args: Sequence[Array]) -> tuple[Operands, Sequence[Array], Sequence[Array]]:
    return Operands(*args[:_OPERANDS]), args[_OPERANDS : _OPERANDS + 2], args[_OPERANDS + 2 :]


def _first_group(x: Operands) -> Operands:
    return Operands(*(y[0] for y in x))


def _is_sharded(args: Sequence[Array]) -> bool:
    return any(axis is not None for x in args for axis in jax.typeof(x).sharding.spec)


def route_fused(spec: Spec, equations: Equations, x: Operands) -> Parents:
    """`equations(x)`, by the kernel, for operands without the axis of groups."""
    use = _Pass("forward", spec, equations, is_demanded())

    def route(shared: Sequence[Array], examples: Sequence[Array]) -> Parents:
        return Parents(*(y[0] for y in use(*(y[None] for y in (*shared, *examples)))))

    # A GPU works on all of a call's examples at once, in memory that the budget bounds.
    grouped = jax.eval_shape(lambda: jax.tree.map(lambda y: y[None], x))
    none, one = (native.scratch_floats(spec, grouped, n, is_backward=True) for n in (0, 1))
    size = max(1, 3 * memory_budget() // (4 * (one - none))) if one else None
    return map_chunks(route, x[:_SHARED], x[_SHARED:], size)


def _abstract(*avals: Any, use: _Pass) -> list[Any]:
    like, whole = avals[0], avals[0].sharding.update(spec=jax.P())
    return [like.update(shape=x, sharding=whole, weak_type=False) for x in use.shapes(*avals)]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, use: _Pass) -> tuple[Any, Any]:
    moving = Operands(*tangents[:_OPERANDS])
    if use.kind == "forward" and isinstance(moving.offsets, ad.Zero):
        results = dataclasses.replace(use, kind="keep")(*primals)
        inputs = (ad.instantiate_zeros(getattr(moving, name)) for name in _MOVING)
        tangent = dataclasses.replace(use, kind="tangent")
        return results[:4], tangent(*primals, *results[4:], *inputs)
    # What is kept follows from the operands, so the equations' derivative is the whole of it.
    dense = tuple(map(ad.instantiate_zeros, tangents))
    results, slopes = jax.jvp(use.in_jax, tuple(primals), dense)
    return use(*primals) if use.kind == "keep" else results, slopes


def _transpose(cotangents: Sequence[Any], *args: Any, use: _Pass) -> list[Any]:
    x, kept, tangents = _split(args)
    given = [
        # The kernel can skip the variances and the couplings.
        ad.instantiate_zeros(d)[..., :0] if k > 1 and isinstance(d, ad.Zero) else d
        for k, d in enumerate(cotangents)
    ]
    found = dataclasses.replace(use, kind="backward")(*x, *kept, *map(ad.instantiate_zeros, given))
    pairs = zip(found, tangents, strict=True)
    return [None] * (_OPERANDS + 2) + [d if ad.is_undefined_primal(y) else None for d, y in pairs]


def _batch(args: Sequence[Array], axes: Sequence[int | None], *, use: _Pass) -> tuple[Any, Any]:
    if _is_sharded(args):
        results = jax.vmap(use.in_jax, tuple(axes))(*args)
        return results, [0] * len(results)
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    # The mapped axis joins the examples if they still share their weights, and else the groups.
    at = int(use.kind == "forward" and all(axis is None for axis in axes[:_SHARED]))
    inner = jax.eval_shape(lambda: _mapped_at(args[_SHARED], axes[_SHARED], at, size)).shape[at + 1]

    def merged(x: Array, axis: int | None) -> Array:
        x = _mapped_at(x, axis, at, size)
        return x.reshape(*x.shape[:at], size * inner, *x.shape[at + 2 :])

    start = at * _SHARED
    results = use(*args[:start], *map(merged, args[start:], axes[start:]))
    results = [y.reshape(*y.shape[:at], size, inner, *y.shape[at + 1 :]) for y in results]
    return results, [at] * len(results)


def _mapped_at(x: Array, axis: int | None, at: int, size: Any) -> Array:
    if axis is None:
        x, axis = jnp.broadcast_to(x, (size, *x.shape)), 0
    return jnp.moveaxis(x, axis, at)


def _drop_unused(used: Sequence[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Couplings are a sixteenth of all the votes, so do not make them for nobody."""
    equation = rest[-1]  # JAX 0.12 passes one more argument before it.
    use = equation.params["use"]
    if not any(used):
        return [False] * len(equation.invars), None
    if use.kind in ("forward", "keep") and use.spec.couplings and not used[3]:
        use = dataclasses.replace(use, spec=dataclasses.replace(use.spec, couplings=False))
        results = list(equation.outvars)
        results[3] = type(results[0])(_abstract(*(x.aval for x in equation.invars), use=use)[3])
        equation = equation.replace(outvars=results, params={"use": use})
    return [True] * len(equation.invars), equation


def _lower(context: Any, *args: Any, use: _Pass) -> Any:
    module = context.module_context
    is_native = use.kind != "tangent" and not module.lowering_parameters.for_export
    if is_native and (platforms := tuple(module.platforms)) != (use.spec.library.platform,):
        is_native = False
        if use.is_demanded:
            raise NoKernelError(f"this program is being lowered for {' and '.join(platforms)}")
    return mlir.lower_fun(use.natively if is_native else use.in_jax)(context, *args)


@functools.partial(jax.jit, static_argnames="use")
def _compiled(*args: Array, use: _Pass) -> list[Array]:
    return _primitive.bind(*args, use=use)


def _run(*args: Array, use: _Pass) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(*args, use=use)


_primitive = Primitive("capsjax_route")
_primitive.multiple_results = True
_primitive.def_impl(_run)
_primitive.def_abstract_eval(_abstract)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
partial_eval.dce_rules[_primitive] = _drop_unused
mlir.register_lowering(_primitive, _lower)
