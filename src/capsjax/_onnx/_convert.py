"""Walks a function's jaxpr, and puts the model together."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper

from capsjax._errors import InputError
from capsjax._kernels import implementation
from capsjax._onnx._graph import Graph, stored_type
from capsjax._onnx._operations import OPERATIONS, UnsupportedError
from capsjax._onnx._rewrites import REWRITES

_OPSET, _IR_VERSION = 18, 8
# The primitives that only call a function, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def to_onnx(
    function: Callable[[Any], Mapping[str, Any]], shape: Sequence[int], metadata: Mapping[str, str]
) -> bytes:
    """A model from float32 `images`, of the shape `[batch, *shape]`, to the named outputs."""
    (batch,) = jax.export.symbolic_shape("batch")
    with implementation("standard"):
        traced, outputs = jax.make_jaxpr(function, return_shape=True)(
            jax.ShapeDtypeStruct((batch, *shape), np.float32)
        )
    graph = Graph("images", batch)
    for name, value in zip(sorted(outputs), _walk(graph, traced, ["images"]), strict=True):
        graph.nodes.append(helper.make_node("Identity", [value], [name]))

    def described(name: str, shape: Sequence[int]) -> Any:
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])

    results = [described(name, x.shape[1:]) for name, x in outputs.items()]
    nodes, used = _needed(graph.nodes, set(outputs))
    constants = [x for x in graph.constants.values() if x.name in used]
    model = helper.make_model(
        helper.make_graph(nodes, "capsjax", [described("images", shape)], results, constants),
        producer_name="capsjax",
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
    )
    helper.set_model_props(model, dict(metadata))
    return model.SerializeToString()


def _needed(nodes: Sequence[Any], used: set[str]) -> tuple[list[Any], set[str]]:
    kept = []
    for node in reversed(nodes):
        if node.output[0] in used:
            kept.append(node)
            used.update(node.input)
    return kept[::-1], used


def _walk(graph: Graph, program: Any, inputs: Sequence[str]) -> list[str]:
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    values = dict(zip(jaxpr.invars, inputs, strict=False))
    for variable, x in zip(jaxpr.constvars, constants, strict=True):
        values[variable] = graph.constant(x, stored_type(variable.aval.dtype))

    def read(atom: Any) -> str:
        if hasattr(atom, "val"):
            return graph.constant(atom.val, stored_type(atom.aval.dtype))
        return values[atom]

    for equation in jaxpr.eqns:
        results = _equation(graph, equation, [*map(read, equation.invars)])
        values.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _equation(graph: Graph, equation: Any, operands: Sequence[str]) -> list[str]:
    name = equation.primitive.name
    if name in _CALLS:
        return _walk(graph, equation.params[_CALLS[name]], operands)
    if name in REWRITES:
        shapes = (jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars)
        # The accuracy that is asked of a function is a hint to XLA.
        params = {key: value for key, value in equation.params.items() if key != "accuracy"}
        rewritten = jax.make_jaxpr(functools.partial(REWRITES[name], **params))(*shapes)
        return _walk(graph, rewritten, operands)
    try:
        if name not in OPERATIONS:
            raise UnsupportedError
        return [OPERATIONS[name](graph, equation, *operands)]
    except UnsupportedError:
        raise InputError(
            f"The model uses JAX's {name} in a way that capsjax cannot write as ONNX. Export it as "
            '.stablehlo, or try jax2onnx under capsjax.implementation("standard").'
        ) from None
