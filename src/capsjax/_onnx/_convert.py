"""Walks a function's jaxpr, and puts the model together."""

import functools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime
from jax.extend.core import JaxprEqn
from jaxtyping import Array
from onnx import helper

from capsjax._errors import InputError
from capsjax._kernels import implementation
from capsjax._onnx._graph import Graph, stored_type
from capsjax._onnx._operations import OPERATIONS, UnsupportedError, operands_of, result_of
from capsjax._onnx._rewrites import REWRITES, filling_gather

_OPSET, _IR_VERSION = 18, 8
# The primitives that only call a function, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def to_onnx(
    function: Callable[[Array], Mapping[str, Array]],
    shape: Sequence[int],
    metadata: Mapping[str, str],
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

    def described(name: str, shape: Sequence[int]) -> onnx.ValueInfoProto:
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
    model = _folded(model)
    helper.set_model_props(model, dict(metadata))
    return model.SerializeToString()


def _folded(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with its constant parts computed, so that other tools find its weights."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 3
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "model.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        folded = onnx.load(options.optimized_model_filepath)
    del folded.opset_import[:]  # It lists every domain of its own, and uses none.
    folded.opset_import.extend(model.opset_import)
    return folded


def _needed(
    nodes: Sequence[onnx.NodeProto], used: set[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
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


def _equation(graph: Graph, equation: JaxprEqn, operands: Sequence[str]) -> list[str]:
    name = equation.primitive.name
    if name in _CALLS:
        return _walk(graph, equation.params[_CALLS[name]], operands)
    fills = name == "gather" and equation.params["mode"].name == "FILL_OR_DROP"
    if rewrite := filling_gather if fills else REWRITES.get(name):
        shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands_of(equation))
        # The accuracy that is asked of a function is a hint to XLA.
        params = {key: value for key, value in equation.params.items() if key != "accuracy"}
        rewritten = jax.make_jaxpr(functools.partial(rewrite, **params))(*shapes)
        return _walk(graph, rewritten, operands)
    try:
        if name not in OPERATIONS:
            raise UnsupportedError
        result = OPERATIONS[name](graph, equation, *operands)
        dtype = result_of(equation).dtype
        if dtype.kind in "iu" and dtype.itemsize < 4:  # It overflows sooner than what stores it.
            result = graph.cast(graph.cast(result, dtype), stored_type(dtype))
        return [result]
    except UnsupportedError:
        raise InputError(
            f"The model uses JAX's {name} in a way that capsjax cannot write as ONNX. Export it as "
            '.stablehlo, or try jax2onnx under capsjax.implementation("standard").'
        ) from None
