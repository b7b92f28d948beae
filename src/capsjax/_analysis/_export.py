"""A trained network as StableHLO, which runs without capsjax."""

import dataclasses
import os
from pathlib import Path

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax import data, nn
from capsjax._checks import InputError
from capsjax._runs import (
    RunLike,
    Skeleton,
    arrays_of,
    as_run,
    json_bytes,
    local_path,
    write_atomically,
)

FORMAT_VERSION = 1

_PLATFORMS = ("cpu", "cuda", "tpu")


def export(run: RunLike, out: str | os.PathLike[str] | None = None) -> Path:
    """Write a network, weights included, for `jax.export.deserialize` on CPU, CUDA or TPU.

    The function takes float32 `[batch, height, width, channels]` between 0 and 1, for any batch
    size, and returns a dictionary of `activations`, and `poses` or `logits`. It crops and
    standardises as in training. Decoding, resizing and mapping the run's pixel range to 0 and 1
    are the caller's. A JSON file beside it, with `.json` added to the name, holds the input's
    shape, that range and the class names.

    Args:
        run: A run, or its folder.
        out: The file; by default `model.stablehlo` in the run folder. Only an earlier export is
            overwritten.

    Returns:
        The file's path.
    """
    run = as_run(run)
    path = run._outputs / "model.stablehlo" if out is None else local_path(out)
    sidecar = path.with_name(f"{path.name}.json")
    is_export = sidecar.is_file() and b'"capsjax_export"' in sidecar.read_bytes()
    if path.is_dir() or ((path.exists() or sidecar.exists()) and not is_export):
        raise InputError(f"{path} or its .json exists and is no export. Choose another file name.")

    def classify(images: Array) -> dict[str, Array]:
        images = data._network_input(data._crops(images, run.preprocessing)[0], run.preprocessing)
        output = Skeleton.of(run.model).fill(arrays_of(run.model))(images)
        if isinstance(output, nn.Capsules):
            return output._asdict()
        return {"activations": run._task.activations(output), "logits": output}

    shape = (*run.preprocessing.size, run.preprocessing.channels)
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *shape), jnp.float32)
    exported = jax.export.export(jax.jit(classify), platforms=_PLATFORMS)(images)
    description = {
        "format": "capsjax_export",
        "format_version": FORMAT_VERSION,
        "input_shape": [None, *shape],
        "class_names": run.class_names,
        "preprocessing": dataclasses.asdict(run.preprocessing),
        "mask_values": run._data["mask_values"],
        "step": run.step,
    }
    write_atomically(sidecar, json_bytes(description))
    write_atomically(path, bytes(exported.serialize()))
    return path
