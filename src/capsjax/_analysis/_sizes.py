"""The sizes of any network's layers, worked out from shapes before anything is allocated."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PyTree

from capsjax import nn
from capsjax._kernels import memory_budget
from capsjax.data import Preprocessing
from capsjax.data._augment import model_arguments
from capsjax.nn._tracing import Call, layers_of, trace

# A step holds the parameters, Adam's two moments, the gradients and about two working copies.
_COPIES_OF_PARAMETERS = 6
# It holds each layer's output, a rearranged copy and the gradients of both.
_COPIES_OF_OUTPUTS = 4
_COPIES_OF_VOTES = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer:
    """One layer's sizes. Bytes are per example, in float32."""

    name: str
    shape: tuple[int, ...] = ()
    parameters: int
    output_bytes: int = 0
    vote_bytes: int = 0
    entropy: float | None = None


def calls_of(
    model: nnx.Module, images: Array, preprocessing: Preprocessing
) -> tuple[PyTree, list[dict[str, Call]]]:
    """A model's output for some cropped examples, and its layers' calls."""
    inputs, options = model_arguments(model, images, preprocessing)
    return trace(model, inputs, **options)


def layer_sizes(model: nnx.Module, preprocessing: Preprocessing) -> list[Layer]:
    """The layers of a network, which may be abstract: those that it calls, and then the rest."""
    example = jax.ShapeDtypeStruct((1, *preprocessing.input_shape), jnp.float32)
    traced = jax.eval_shape(lambda m, x: calls_of(m, x, preprocessing)[1], model, example)
    calls = {name: call for each in traced for name, call in each.items()}
    modules = dict(layers_of(model))
    layers = []
    for name in [*calls, *(name for name in modules if name not in calls)]:
        output, _, couplings = calls.get(name, (None,) * 3)
        module = modules[name]
        if isinstance(module, nn.Decoder) and output is None:
            output = jax.ShapeDtypeStruct((1, *module.output_shape), float)
        arrays = jax.tree.leaves(output)
        shape = arrays[0].shape[1:] if arrays else ()
        layers.append(
            Layer(
                name=name,
                shape=shape,
                parameters=sum(x.size for x in jax.tree.leaves(nnx.state(module, nnx.Param))),
                output_bytes=4 * sum(x.size for x in arrays),
                vote_bytes=0 if couplings is None else 4 * couplings.size * math.prod(shape[-2:]),
            )
        )
    for (*owners, name), x in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        path = "/".join(map(str, (*owners, name)))
        if not any(path.startswith(f"{layer}/") for layer in modules):  # It belongs to no layer.
            layers.append(Layer(name=path, parameters=math.prod(x.shape)))
    return layers


def training_bytes(layers: Sequence[Layer], examples: int) -> int:
    """Roughly the memory of a training step with `examples` on one device at a time."""
    votes = max((layer.vote_bytes for layer in layers), default=0)
    return (
        _COPIES_OF_PARAMETERS * 4 * sum(layer.parameters for layer in layers)
        + _COPIES_OF_OUTPUTS * examples * sum(layer.output_bytes for layer in layers)
        + _COPIES_OF_VOTES * max(votes, min(memory_budget(), votes * examples))
    )
