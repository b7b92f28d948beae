"""An ONNX graph under construction. Its values are names."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from onnx import helper, numpy_helper

from capsjax._errors import InputError


def stored_type(dtype: Any) -> np.dtype:
    """Runtimes have few operations on flags and half precision, so those are kept wider."""
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)


class Graph:
    """It has one input, whose first axis is the symbolic size `batch`."""

    def __init__(self, input_name: str, batch: Any) -> None:
        self.nodes: list[Any] = []
        self.constants: dict[tuple[Any, ...], Any] = {}
        self._batch, self._batch_size = batch, self.add("Shape", input_name, end=1)

    def add(self, operation: str, *inputs: str, **attributes: Any) -> str:
        """Add a node, and return its result."""
        name = f"{operation}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operation, inputs, [name], **attributes))
        return name

    def constant(self, value: Any, dtype: Any) -> str:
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

    def cast(self, x: str, dtype: Any) -> str:
        """Convert to a NumPy type."""
        return self.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, x: str, shape: Sequence[Any]) -> str:
        """Give a shape."""
        return self.add("Reshape", x, self.sizes(shape), allowzero=1)

    def transpose(self, x: str, order: Sequence[int]) -> str:
        """Put the axes in an order."""
        order = [*map(int, order)]
        return x if order == sorted(order) else self.add("Transpose", x, perm=order)
