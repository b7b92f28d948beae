"""An ONNX graph under construction. Its values are names."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx
from jax.typing import DTypeLike
from onnx import helper, numpy_helper

from capsjax._errors import InputError


def stored_type(dtype: DTypeLike) -> np.dtype:
    """Runtimes have few operations on flags and half precision, so those are kept wider."""
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)


class Graph:
    """A graph with one input, whose first axis is the symbolic size `batch`."""

    def __init__(self, input_name: str, batch: Any) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[Hashable, onnx.TensorProto] = {}
        self._batch, self._batch_size = batch, self.add("Shape", input_name, end=1)

    def add(self, operation: str, *inputs: str, **attributes: Any) -> str:
        """Add a node, and return its result."""
        name = f"{operation}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operation, inputs, [name], name, **attributes))
        return name

    def constant(self, value: Any, dtype: DTypeLike) -> str:
        """Add an array, unless the graph has it."""
        array = np.asarray(value, dtype)
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self.constants:
            self.constants[key] = numpy_helper.from_array(array, f"constant_{len(self.constants)}")
        return self.constants[key].name

    def sizes(self, sizes: Sequence[Any]) -> str:
        """A vector of whole numbers, of which any may be a multiple of the batch size."""
        if all(isinstance(x, int | np.integer) for x in sizes):
            return self.constant(sizes, np.int64)
        factors = [x // self._batch if not isinstance(x, int | np.integer) else 0 for x in sizes]
        rests = [x - factor * self._batch for x, factor in zip(sizes, factors, strict=True)]
        if not all(isinstance(x, int) for x in (*factors, *rests)):
            raise InputError(f"ONNX export cannot express the sizes {tuple(sizes)}.")
        multiples = self.add("Mul", self.sizes(factors), self._batch_size)
        return self.add("Add", multiples, self.sizes(rests))

    def cast(self, x: str, dtype: DTypeLike) -> str:
        """Convert to a NumPy type."""
        return self.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, x: str, shape: Sequence[Any]) -> str:
        """Give a shape."""
        is_fixed = [isinstance(side, int | np.integer) for side in shape]
        if is_fixed.count(False) == 1 and 0 not in shape:  # Some runtimes need a constant shape.
            shape = [side if fixed else -1 for side, fixed in zip(shape, is_fixed, strict=True)]
        return self.add("Reshape", x, self.sizes(shape), allowzero=int(0 in shape))

    def transpose(self, x: str, order: Sequence[int]) -> str:
        """Put the axes in an order."""
        order = [*map(int, order)]
        return x if order == sorted(order) else self.add("Transpose", x, perm=order)
