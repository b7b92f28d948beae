"""Any NNX model as a structure, and its arrays by names such as `primary/conv/kernel`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
from flax import nnx
from jaxtyping import Array, PyTree

Arrays = dict[str, Any]


def _named(state: nnx.State) -> dict[str, Any]:
    named = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        keys = tuple(key for key in path if key != jax.tree_util.GetAttrKey("value"))
        named[jax.tree_util.keystr(keys, simple=True, separator="/")] = leaf
    return named


def _is_key(x: Array) -> bool:
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def arrays_of(model: nnx.Module, kind: nnx.filterlib.Filter = ...) -> Arrays:
    """A model's arrays, or those of one kind of variable. Random keys become their integers."""
    arrays = _named(nnx.state(model, kind))
    return {name: jax.random.key_data(x) if _is_key(x) else x for name, x in arrays.items()}


def modules_of(model: nnx.Module, kind: type | tuple[type, ...] = nnx.Module) -> dict[str, Any]:
    """A model's modules of some kind, by the prefix of their arrays' names, such as `primary/`."""
    modules = ((path, x) for path, x in nnx.iter_modules(model) if isinstance(x, kind))
    return {"".join(f"{key}/" for key in path): x for path, x in modules}


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A model without its arrays. It is hashable, so a compiled function can be built on it."""

    graph: nnx.GraphDef[nnx.Module]
    structure: PyTree
    names: tuple[str, ...]
    keys: tuple[tuple[str, Any], ...]  # The arrays that are random keys, and their generators.

    @classmethod
    def of(cls, model: nnx.Module) -> Self:
        """Take a model apart. It may be abstract."""
        graph, state = nnx.split(model)
        named = _named(state)
        keys = tuple((name, jax.random.key_impl(x)) for name, x in named.items() if _is_key(x))
        return cls(graph, jax.tree.structure(state), tuple(named), keys)

    def fill(self, arrays: Mapping[str, Any]) -> Any:
        """The model with these arrays."""
        keys = {name: jax.random.wrap_key_data(arrays[name], impl=x) for name, x in self.keys}
        leaves = [keys[name] if name in keys else arrays[name] for name in self.names]
        return nnx.merge(self.graph, self.structure.unflatten(leaves))
