"""JAX's primitives as ONNX nodes. Each rule takes the graph, the equation and its operands."""

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from capsjax._onnx._graph import Graph, stored_type

_ALIKE = {
    "abs": "Abs", "add": "Add", "add_any": "Add", "and": "Min", "ceil": "Ceil", "copy": "Identity",
    "cos": "Cos", "div": "Div", "erf": "Erf", "exp": "Exp", "floor": "Floor", "log": "Log",
    "logistic": "Sigmoid", "max": "Max", "min": "Min", "mul": "Mul", "name": "Identity",
    "neg": "Neg", "or": "Max", "pow": "Pow", "sign": "Sign", "sin": "Sin", "sqrt": "Sqrt",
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


class UnsupportedError(Exception):
    """A primitive is used in a way that has no rule."""


def _shape(equation: Any) -> tuple[Any, ...]:
    return equation.outvars[0].aval.shape


def _alike(name: str, graph: Graph, _: Any, *operands: str) -> str:
    return graph.add(name, *operands)


def _compare(name: str, graph: Graph, _: Any, x: str, y: str) -> str:
    return graph.cast(graph.add(name, x, y), np.int32)


def _reduce(name: str, graph: Graph, equation: Any, x: str) -> str:
    axes = graph.sizes(equation.params["axes"])
    return graph.add(f"Reduce{name}", x, axes, keepdims=0, noop_with_empty_axes=1)


def _extreme_place(name: str, graph: Graph, equation: Any, x: str) -> str:
    return graph.cast(graph.add(name, x, axis=equation.params["axes"][0], keepdims=0), np.int32)


def _convert(graph: Graph, equation: Any, x: str) -> str:
    dtype = equation.params["new_dtype"]
    return graph.cast(graph.cast(x, bool) if dtype == np.bool_ else x, stored_type(dtype))


def _select(graph: Graph, equation: Any, which: str, *cases: str) -> str:
    if len(cases) != 2:
        raise UnsupportedError
    return graph.add("Where", graph.cast(which, bool), cases[1], cases[0])


def _reshape(graph: Graph, equation: Any, x: str, *_: str) -> str:
    order = equation.params.get("dimensions") if equation.primitive.name == "reshape" else None
    return graph.reshape(graph.transpose(x, order or ()), _shape(equation))


def _broadcast(graph: Graph, equation: Any, x: str) -> str:
    own = dict(
        zip(equation.params["broadcast_dimensions"], equation.invars[0].aval.shape, strict=True)
    )
    shape = _shape(equation)
    return graph.add(
        "Expand", graph.reshape(x, [own.get(k, 1) for k in range(len(shape))]), graph.sizes(shape)
    )


def _iota(graph: Graph, equation: Any) -> str:
    shape = _shape(equation)
    axis = equation.params["dimension"]
    zero, one = (graph.constant(x, np.int64) for x in (0, 1))
    steps = graph.add("Range", zero, graph.reshape(graph.sizes([shape[axis]]), ()), one)
    steps = graph.reshape(steps, [side if k == axis else 1 for k, side in enumerate(shape)])
    return graph.cast(
        graph.add("Expand", steps, graph.sizes(shape)), stored_type(equation.params["dtype"])
    )


def _size(graph: Graph, equation: Any) -> str:
    return graph.cast(graph.reshape(graph.sizes([equation.params["dim"]]), ()), np.int32)


def _slice(graph: Graph, equation: Any, x: str) -> str:
    starts, ends = equation.params["start_indices"], equation.params["limit_indices"]
    axes = range(len(starts))
    steps = equation.params["strides"] or [1] * len(starts)
    return graph.add("Slice", x, *map(graph.sizes, (starts, ends, axes, steps)))


def _dynamic_slice(graph: Graph, equation: Any, x: str, *starts: str) -> str:
    return _window(graph, x, starts, _shape(equation), equation.invars[0].aval.shape)


def _window(graph: Graph, x: str, starts: Sequence[str], sizes: Any, whole: Any) -> str:
    first = graph.add("Concat", *(graph.reshape(y, [1]) for y in starts), axis=0)
    room = graph.sizes([side - size for side, size in zip(whole, sizes, strict=True)])
    first = graph.add("Min", graph.add("Max", graph.cast(first, np.int64), graph.sizes([0])), room)
    return graph.add("Slice", x, first, graph.add("Add", first, graph.sizes(sizes)))


def _reverse(graph: Graph, equation: Any, x: str) -> str:
    axes = equation.params["dimensions"]
    back = [-1] * len(axes)
    ends = [np.iinfo(np.int64).min] * len(axes)
    return graph.add("Slice", x, *map(graph.sizes, (back, ends, axes, back)))


def _pad(graph: Graph, equation: Any, x: str, value: str) -> str:
    shape = list(equation.invars[0].aval.shape)
    margins = equation.params["padding_config"]
    for axis, (_, _, gap) in enumerate(margins):
        if gap:  # Each cell is followed by a gap, of which the last is cut off below.
            x = graph.add("Unsqueeze", x, graph.sizes([axis + 1]))
            x = graph.add("Pad", x, graph.sizes([0, gap]), value, graph.sizes([axis + 1]))
            shape[axis] *= gap + 1
            x = graph.reshape(x, shape)
    ends = [before for before, _, _ in margins] + [after - gap for _, after, gap in margins]
    return graph.add("Pad", x, graph.sizes(ends), value) if any(ends) else x


def _product(graph: Graph, equation: Any, x: str, y: str) -> str:
    (x_summed, y_summed), (x_batch, y_batch) = equation.params["dimension_numbers"]
    letters = iter(string.ascii_lowercase)
    left, right = ([next(letters) for _ in v.aval.shape] for v in equation.invars)
    for ours, theirs in zip((*x_summed, *x_batch), (*y_summed, *y_batch), strict=True):
        right[theirs] = left[ours]
    free = [letter for letter in left + right if (letter in left) != (letter in right)]
    result = "".join([left[k] for k in x_batch] + free)
    return graph.add("Einsum", x, y, equation=f"{''.join(left)},{''.join(right)}->{result}")


def _convolve(graph: Graph, equation: Any, x: str, kernel: str) -> str:
    options, layout = equation.params, equation.params["dimension_numbers"]
    if max(*options["lhs_dilation"], options["batch_group_count"]) > 1:
        raise UnsupportedError
    y = graph.add(
        "Conv",
        graph.transpose(x, layout.lhs_spec),
        graph.transpose(kernel, layout.rhs_spec),
        strides=options["window_strides"],
        pads=np.transpose(options["padding"]).ravel().tolist(),
        dilations=options["rhs_dilation"],
        group=options["feature_group_count"],
    )
    return graph.transpose(y, np.argsort(layout.out_spec).tolist())


def _gather(graph: Graph, equation: Any, x: str, indices: str) -> str:
    """Indexing: one cell along some axes, and all of the others."""
    numbers, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    shape, index_rank = equation.invars[0].aval.shape, equation.invars[1].aval.ndim - 1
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
    indices = graph.add("Min", indices, graph.sizes([shape[k] - 1 for k in picked]))
    y = graph.add(
        "GatherND", graph.transpose(x, [*batch, *picked, *rest]), indices, batch_dims=len(batch)
    )

    kept = [k for k in range(len(shape)) if k not in (*batch, *numbers.collapsed_slice_dims)]
    offsets = dict(zip(kept, numbers.offset_dims, strict=True))
    others = [k for k in range(len(_shape(equation))) if k not in numbers.offset_dims]
    places = [others[k] for k in leading] + [offsets[k] for k in rest]
    return graph.reshape(graph.transpose(y, np.argsort(places).tolist()), _shape(equation))


def _cumulative_sum(graph: Graph, equation: Any, x: str) -> str:
    axis = graph.constant(equation.params["axis"], np.int64)
    return graph.add("CumSum", x, axis, reverse=int(equation.params["reverse"]))


OPERATIONS: dict[str, Callable[..., str]] = {
    **{k: functools.partial(_alike, name) for k, name in _ALIKE.items()},
    **{k: functools.partial(_compare, name) for k, name in _COMPARISONS.items()},
    **{f"reduce_{k}": functools.partial(_reduce, name) for k, name in _REDUCTIONS.items()},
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
