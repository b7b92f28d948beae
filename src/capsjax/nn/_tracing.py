"""Finds the layers of any NNX model, and what each receives and returns in one call."""

import contextvars
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from flax import nnx
from jaxtyping import Array, PyTree

from capsjax._layers import Capsules
from capsjax.nn._oriented import OrientedPrimaryCapsules
from capsjax.nn._primary import PrimaryCapsules
from capsjax.nn._routed import RoutedLayer


class Call(NamedTuple):
    """One call of a layer. Only a routed one has children and couplings."""

    output: PyTree
    children: Capsules | None = None
    couplings: Array | None = None


_recorded: contextvars.ContextVar[tuple[dict[int, str], list[dict[str, Call]]]]
_recorded = contextvars.ContextVar("capsjax_calls")


def layers_of(model: nnx.Module, prefix: str = "") -> Iterator[tuple[str, nnx.Module]]:
    """A model's own modules by name. Lists, and modules that hold capsule layers, are opened."""
    for key, child in nnx.iter_children(model):
        if not isinstance(child, nnx.Module):
            continue
        inner = (module for path, module in nnx.iter_modules(child) if path)
        if not callable(child) or any(
            isinstance(x, RoutedLayer | PrimaryCapsules | OrientedPrimaryCapsules) for x in inner
        ):
            yield from layers_of(child, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", child


def trace(model: nnx.Module, inputs: PyTree, **options: Any) -> tuple[Any, list[dict[str, Call]]]:
    """Call a model, and return its output and each `{name: call}` of its layers, in order."""
    twin: Any = nnx.clone(model, variables=False)
    names = {id(layer): name for name, layer in layers_of(twin)}
    calls: list[dict[str, Call]] = []
    for layer in {id(layer): layer for _, layer in layers_of(twin)}.values():
        object.__setattr__(layer, "__class__", _recording(type(layer)))
    token = _recorded.set((names, calls))
    try:
        return twin(inputs, **options), calls
    finally:
        _recorded.reset(token)


@functools.cache
def _recording(kind: type) -> type:
    def call(self: nnx.Module, *args: Any, **options: Any) -> Any:
        names, calls = _recorded.get()
        if id(self) not in names:  # A transformation has copied it, and its arrays cannot leave.
            return kind.__call__(self, *args, **options)
        if not isinstance(self, RoutedLayer):
            output = kind.__call__(self, *args, **options)
            calls.append({names[id(self)]: Call(output)})
            return output
        children = args[0] if args else options["capsules"]
        if options.get("return_all"):
            output, found = kind.__call__(self, *args, **options)
            calls.append({names[id(self)]: Call(output, children, found["couplings"])})
            return output, found
        output, couplings = kind.__call__(self, *args, **options | {"return_couplings": True})
        calls.append({names[id(self)]: Call(output, children, couplings)})
        return (output, couplings) if options.get("return_couplings") else output

    return type(kind)(kind.__name__, (kind,), {"__call__": call})
