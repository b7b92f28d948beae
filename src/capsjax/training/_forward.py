"""Runs a network over any number of images, in batches of one size."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array

from capsjax.data import Preprocessing
from capsjax.data._augment import crops, network_input
from capsjax.models._classifier import Classifier
from capsjax.training._devices import BATCH, make_mesh, own_share, replicate, shard


@functools.partial(jax.jit, static_argnames=("preprocessing", "mesh", "multi_crop"))
def _activations(
    model: Classifier, images: Array, preprocessing: Preprocessing, mesh: Mesh, multi_crop: bool
) -> Array:
    def on_device(model: Classifier, images: Array) -> Array:
        views = network_input(
            jnp.stack(crops(images, preprocessing, several=multi_crop)), preprocessing
        )
        mean = lax.map(lambda view: model(view).activations, views).mean(0)
        return lax.all_gather(mean, BATCH, tiled=True)

    specs = (jax.P(), jax.P(BATCH))
    return jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=jax.P(), check_vma=False)(
        model, images
    )


def class_activations(
    model: Classifier,
    read: Callable[[np.ndarray], np.ndarray],
    count: int,
    preprocessing: Preprocessing,
    batch_size: Any,
    *,
    mesh: Mesh | None = None,
    multi_crop: bool = False,
) -> np.ndarray:
    """The `[count, classes]` activations of images that `read` returns by index.

    With a mesh, the network must already be on it; otherwise this host's devices share the work.
    """
    if mesh is None:
        mesh = make_mesh(jax.local_devices())
        model = replicate(mesh, model)
    size = -(-batch_size // mesh.size) * mesh.size
    results: list[Any] = []
    for start in range(0, count, size):
        # The last batch repeats the last image, so that there is only one shape to compile.
        indices = np.minimum(np.arange(start, start + size), count - 1)
        images = shard(mesh, read(own_share(mesh, indices)))
        results.append(_activations(model, images, preprocessing, mesh, multi_crop))
        if len(results) > 1:  # Read ahead by one batch, no more.
            results[-2] = np.asarray(results[-2])
    return np.concatenate(results)[:count]
