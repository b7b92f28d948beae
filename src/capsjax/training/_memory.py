"""The sizes of a network's layers, worked out from shapes before anything is allocated."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from flax import nnx

from capsjax._kernels import memory_budget
from capsjax.models._classifier import Classifier
from capsjax.nn import Capsules
from capsjax.training._network import arrays_of

# A step holds the parameters, Adam's two moments, the gradients and about two working copies.
_COPIES_OF_PARAMETERS = 6
# It holds each layer's output, a rearranged copy and the gradients of both.
_COPIES_OF_OUTPUTS = 4
_COPIES_OF_VOTES = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer:
    """One layer's sizes. Bytes are per example, in float32."""

    name: str
    shape: tuple[int, ...]
    parameters: int
    output_bytes: int
    vote_bytes: int
    entropy: float | None = None


def layers_of(model: Classifier) -> list[Layer]:
    """The layers of a network, which may be abstract, with its decoder last."""

    def run(model: Classifier) -> list[dict[str, Any]]:
        stages = model._stages(jnp.zeros((1, *model.input_shape)), True)
        return [{stage.name: stage[1:]} for stage in stages]

    stages = [item for stage in jax.eval_shape(run, model) for item in stage.items()]
    if model.decoder is not None:
        stages.append(("decoder", (jax.ShapeDtypeStruct((1, *model.input_shape), float), None)))
    layers = []
    for name, (output, couplings) in stages:
        shape = (output.poses if isinstance(output, Capsules) else output).shape[1:]
        layers.append(
            Layer(
                name=name,
                shape=shape,
                parameters=sum(x.size for x in arrays_of(getattr(model, name), nnx.Param).values()),
                output_bytes=4 * sum(x.size for x in jax.tree.leaves(output)),
                vote_bytes=0 if couplings is None else 4 * couplings.size * math.prod(shape[-2:]),
            )
        )
    return layers


def training_bytes(layers: list[Layer], examples: int) -> int:
    """Roughly the memory of a training step with `examples` on one device at a time."""
    votes = max(layer.vote_bytes for layer in layers)
    return (
        _COPIES_OF_PARAMETERS * 4 * sum(layer.parameters for layer in layers)
        + _COPIES_OF_OUTPUTS * examples * sum(layer.output_bytes for layer in layers)
        + _COPIES_OF_VOTES * max(votes, min(memory_budget(), votes * examples))
    )


def available_bytes() -> int:
    """The memory that one device can use."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    available = psutil.virtual_memory().available
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (text := container.read_text().strip()).isdecimal():
        available = min(available, int(text))
    return available // jax.local_device_count()


def check_fits(model: Classifier, examples: int) -> None:
    """Refuse to train an abstract network that would exhaust the memory."""
    layers = layers_of(model)
    if (needed := training_bytes(layers, examples)) > (available := available_bytes()):
        height, width, _ = model.input_shape
        raise MemoryError(
            f"This network has {sum(layer.parameters for layer in layers):,} parameters on "
            f"{height}x{width} images and needs about {needed / 1e9:.1f} GB to train, but "
            f"{available / 1e9:.1f} GB are free. Use a smaller --image-size or preset, or a "
            "smaller --batch-size or larger --accumulate."
        )
