"""JAX's primitives as ONNX nodes. Each rule takes the graph, the equation and its operands."""

import functools
import string
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from capsjax._onnx._graph import Graph, stored_type

_ALIKE = {
    "abs": "Abs", "add": "Add", "add_any": "Add", "ceil": "Ceil", "copy": "Identity",
    "cos": "Cos", "div": "Div", "erf": "Erf", "exp": "Exp", "floor": "Floor", "log": "Log",
    "max": "Max", "min": "Min", "mul": "Mul", "name": "Identity",
    "neg": "Neg", "pow": "Pow", "sign": "Sign", "sin": "Sin", "sqrt": "Sqrt",
    "stop_gradient": "Identity", "sub": "Sub", "tanh": "Tanh",
}  # fmt: skip
_COMPARISONS = {
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
}
_REDUCTIONS = {"and": "Min", "max": "Max", "min": "Min", "or": "Max", "prod": "Prod", "sum": "Sum"}

_END = np.iinfo(np.int32).max  # Of any axis.


class UnsupportedError(Exception):
    """A primitive is used in a way that has no rule."""


def operands_of(equation: JaxprEqn) -> list[ShapedArray]:
    """The shapes and types of what an equation takes."""
    return [cast(ShapedArray, x.aval) for x in equation.invars]


def result_of(equation: JaxprEqn) -> ShapedArray:
    """The shape and type of what it gives."""
    return cast(ShapedArray, equation.outvars[0].aval)


def _shape(equation: JaxprEqn) -> tuple[int, ...]:
    return result_of(equation).shape


def _alike(name: str, graph: Graph, _: JaxprEqn, *operands: str) -> str:
    return graph.add(name, *operands)


def _bitwise(
    of_flags: str, of_integers: str, graph: Graph, equation: JaxprEqn, *operands: str
) -> str:
    is_flag = result_of(equation).dtype == np.bool_
    return graph.add(of_flags if is_flag else of_integers, *operands)


def _compare(name: str, graph: Graph, _: JaxprEqn, x: str, y: str) -> str:
    return graph.cast(graph.add(name, x, y), np.int32)


def _reduce(name: str, graph: Graph, equation: JaxprEqn, x: str) -> str:
    dtype = result_of(equation).dtype
    if equation.primitive.name in ("reduce_and", "reduce_or") and dtype != np.bool_:
        raise UnsupportedError
    if not equation.params["axes"]:
        return x
    axes = graph.sizes(equation.params["axes"])
    y = graph.add(f"Reduce{name}", x, axes, keepdims=0)
    if name in ("Max", "Min") and stored_type(dtype) == np.float32:
        # Runtimes skip a NaN here. A sum of zeros and NaNs brings it back.
        marks = graph.add("Where", graph.add("IsNaN", x), x, graph.constant(0, np.float32))
        y = graph.add("Add", y, graph.add("ReduceSum", marks, axes, keepdims=0))
    return y


def _extreme_place(name: str, graph: Graph, equation: JaxprEqn, x: str) -> str:
    if stored_type(operands_of(equation)[0].dtype) == np.float32:  # In JAX, a NaN wins.
        extreme = graph.constant(np.inf if name == "ArgMax" else -np.inf, np.float32)
        x = graph.add("Where", graph.add("IsNaN", x), extreme, x)
    return graph.cast(graph.add(name, x, axis=equation.params["axes"][0], keepdims=0), np.int32)


def _convert(graph: Graph, equation: JaxprEqn, x: str) -> str:
    dtype = equation.params["new_dtype"]
    return graph.cast(graph.cast(x, bool) if dtype == np.bool_ else x, stored_type(dtype))


def _select(graph: Graph, equation: JaxprEqn, which: str, *cases: str) -> str:
    if len(cases) != 2:
        raise UnsupportedError
    return graph.add("Where", graph.cast(which, bool), cases[1], cases[0])


def _reshape(graph: Graph, equation: JaxprEqn, x: str, *_: str) -> str:
    if _shape(equation) == operands_of(equation)[0].shape and not equation.params.get("dimensions"):
        return x
    order = equation.params.get("dimensions") if equation.primitive.name == "reshape" else None
    return graph.reshape(graph.transpose(x, order or ()), _shape(equation))


def _broadcast(graph: Graph, equation: JaxprEqn, x: str) -> str:
    own = dict(
        zip(equation.params["broadcast_dimensions"], operands_of(equation)[0].shape, strict=True)
    )
    shape = _shape(equation)
    sides = tuple(own.get(k, 1) for k in range(len(shape)))
    x = x if sides == operands_of(equation)[0].shape else graph.reshape(x, sides)
    return x if sides == shape else graph.add("Expand", x, graph.sizes(shape))


def _iota(graph: Graph, equation: JaxprEqn) -> str:
    shape = _shape(equation)
    axis = equation.params["dimension"]
    zero, one = (graph.constant(x, np.int64) for x in (0, 1))
    steps = graph.add("Range", zero, graph.reshape(graph.sizes([shape[axis]]), ()), one)
    steps = graph.reshape(steps, [side if k == axis else 1 for k, side in enumerate(shape)])
    return graph.cast(
        graph.add("Expand", steps, graph.sizes(shape)), stored_type(equation.params["dtype"])
    )


def _size(graph: Graph, equation: JaxprEqn) -> str:
    return graph.cast(graph.reshape(graph.sizes([equation.params["dim"]]), ()), np.int32)


def _slice(graph: Graph, equation: JaxprEqn, x: str) -> str:
    starts, ends = equation.params["start_indices"], equation.params["limit_indices"]
    axes = range(len(starts))
    steps = equation.params["strides"] or [1] * len(starts)
    whole = operands_of(equation)[0].shape
    ends = [_END if end == side else end for end, side in zip(ends, whole, strict=True)]
    return graph.add("Slice", x, *map(graph.sizes, (starts, ends, axes, steps)))


def _dynamic_slice(graph: Graph, equation: JaxprEqn, x: str, *starts: str) -> str:
    return _window(graph, x, starts, _shape(equation), operands_of(equation)[0].shape)


def _window(
    graph: Graph, x: str, starts: Sequence[str], sizes: Sequence[int], whole: Sequence[int]
) -> str:
    first = graph.add("Concat", *(graph.reshape(y, [1]) for y in starts), axis=0)
    room = graph.sizes([side - size for side, size in zip(whole, sizes, strict=True)])
    first = graph.add("Min", graph.add("Max", graph.cast(first, np.int64), graph.sizes([0])), room)
    return graph.add("Slice", x, first, graph.add("Add", first, graph.sizes(sizes)))


def _reverse(graph: Graph, equation: JaxprEqn, x: str) -> str:
    axes = equation.params["dimensions"]
    back = [-1] * len(axes)
    ends = [np.iinfo(np.int64).min] * len(axes)
    return graph.add("Slice", x, *map(graph.sizes, (back, ends, axes, back)))


def _pad(graph: Graph, equation: JaxprEqn, x: str, value: str) -> str:
    shape = list(operands_of(equation)[0].shape)
    margins = equation.params["padding_config"]
    for axis, (_, _, gap) in enumerate(margins):
        if gap:  # Each cell is followed by a gap, of which the last is cut off below.
            x = graph.add("Unsqueeze", x, graph.sizes([axis + 1]))
            x = graph.add("Pad", x, graph.sizes([0, gap]), value, graph.sizes([axis + 1]))
            shape[axis] *= gap + 1
            x = graph.reshape(x, shape)
    ends = [before for before, _, _ in margins] + [after - gap for _, after, gap in margins]
    return graph.add("Pad", x, graph.sizes(ends), value) if any(ends) else x


def _product(graph: Graph, equation: JaxprEqn, x: str, y: str) -> str:
    (x_summed, y_summed), (x_batch, y_batch) = equation.params["dimension_numbers"]
    letters = iter(string.ascii_lowercase)
    left, right = ([next(letters) for _ in x.shape] for x in operands_of(equation))
    for ours, theirs in zip((*x_summed, *x_batch), (*y_summed, *y_batch), strict=True):
        right[theirs] = left[ours]
    free = [letter for letter in left + right if (letter in left) != (letter in right)]
    result = "".join([left[k] for k in x_batch] + free)
    return graph.add("Einsum", x, y, equation=f"{''.join(left)},{''.join(right)}->{result}")


def _convolve(graph: Graph, equation: JaxprEqn, x: str, kernel: str) -> str:
    options, layout = equation.params, equation.params["dimension_numbers"]
    if max(*options["lhs_dilation"], options["batch_group_count"]) > 1:
        raise UnsupportedError
    y = graph.add(
        "Conv",
        graph.transpose(x, layout.lhs_spec),
        graph.transpose(kernel, layout.rhs_spec),
        kernel_shape=[operands_of(equation)[1].shape[k] for k in layout.rhs_spec[2:]],
        strides=options["window_strides"],
        pads=np.transpose(options["padding"]).ravel().tolist(),
        dilations=options["rhs_dilation"],
        group=options["feature_group_count"],
    )
    return graph.transpose(y, np.argsort(layout.out_spec).tolist())


def _gather(graph: Graph, equation: JaxprEqn, x: str, indices: str) -> str:
    """Indexing: one cell along some axes, and all of the others."""
    numbers, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    shape, index_rank = operands_of(equation)[0].shape, operands_of(equation)[1].ndim - 1
    batch, picked = numbers.operand_batching_dims, numbers.start_index_map
    if not index_rank and not batch:  # A slice, as JAX writes one when a size is symbolic.
        zero = graph.constant(0, np.int32)
        own = {k: graph.add("Gather", indices, graph.sizes([n])) for n, k in enumerate(picked)}
        starts = [own.get(k, zero) for k in range(len(shape))]
        return graph.reshape(_window(graph, x, starts, sizes, shape), _shape(equation))
    columns = [n for n, k in enumerate(picked) if sizes[k] == 1]
    indices = graph.add("Gather", indices, graph.sizes(columns), axis=-1)
    picked = [picked[n] for n in columns]
    rest = [k for k in range(len(shape)) if k not in (*batch, *picked)]
    if any(sizes[k] != shape[k] for k in rest):
        raise UnsupportedError
    leading = list(numbers.start_indices_batching_dims)
    leading += [k for k in range(index_rank) if k not in leading]
    indices = graph.cast(graph.transpose(indices, [*leading, index_rank]), np.int64)
    indices = graph.add("Max", indices, graph.sizes([0]))
    indices = graph.add("Min", indices, graph.sizes([shape[k] - 1 for k in picked]))
    x = graph.transpose(x, [*batch, *picked, *rest])
    if len(picked) == 1 and not batch:
        y = graph.add("Gather", x, graph.add("Squeeze", indices, graph.sizes([index_rank])))
    else:
        y = graph.add("GatherND", x, indices, batch_dims=len(batch))

    kept = [k for k in range(len(shape)) if k not in (*batch, *numbers.collapsed_slice_dims)]
    offsets = dict(zip(kept, numbers.offset_dims, strict=True))
    others = [k for k in range(len(_shape(equation))) if k not in numbers.offset_dims]
    places = [others[k] for k in leading] + [offsets[k] for k in rest]
    return graph.reshape(graph.transpose(y, np.argsort(places).tolist()), _shape(equation))


def _cumulative_sum(graph: Graph, equation: JaxprEqn, x: str) -> str:
    axis = graph.constant(equation.params["axis"], np.int64)
    return graph.add("CumSum", x, axis, reverse=int(equation.params["reverse"]))


OPERATIONS: dict[str, Callable[..., str]] = {
    **{k: functools.partial(_alike, name) for k, name in _ALIKE.items()},
    **{k: functools.partial(_compare, name) for k, name in _COMPARISONS.items()},
    **{f"reduce_{k}": functools.partial(_reduce, name) for k, name in _REDUCTIONS.items()},
    "and": functools.partial(_bitwise, "Min", "BitwiseAnd"),
    "or": functools.partial(_bitwise, "Max", "BitwiseOr"),
    "xor": functools.partial(_bitwise, "BitwiseXor", "BitwiseXor"),
    "argmax": functools.partial(_extreme_place, "ArgMax"),
    "argmin": functools.partial(_extreme_place, "ArgMin"),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda graph, equation, *x: graph.add(
        "Concat", *x, axis=equation.params["dimension"]
    ),
    "conv_general_dilated": _convolve,
    "convert_element_type": _convert,
    "cumsum": _cumulative_sum,
    "dim_as_value": _size,
    "dot_general": _product,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "iota": _iota,
    "pad": _pad,
    "rem": lambda graph, _, x, y: graph.add("Mod", x, y, fmod=1),
    "reshape": _reshape,
    "rev": _reverse,
    "select_n": _select,
    "slice": _slice,
    "squeeze": _reshape,
    "tile": lambda graph, equation, x: graph.add("Tile", x, graph.sizes(equation.params["reps"])),
    "transpose": lambda graph, equation, x: graph.transpose(x, equation.params["permutation"]),
}
