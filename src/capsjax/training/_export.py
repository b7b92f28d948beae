"""A trained network as StableHLO, which runs without capsjax."""

import dataclasses
import os
from pathlib import Path

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax.data._augment import crops, network_input
from capsjax.training._folder import json_bytes, write_atomically
from capsjax.training._run import RunLike, as_run

FORMAT_VERSION = 1

_PLATFORMS = ("cpu", "cuda", "tpu")


def export(run: RunLike, out: str | os.PathLike[str] | None = None) -> Path:
    """Write a network, weights included, for `jax.export.deserialize` on CPU, CUDA or TPU.

    The function takes float32 `[batch, height, width, channels]` between 0 and 1, for any batch
    size, and returns a dictionary of `activations` and `poses`. It crops and standardises as in
    training; decoding and resizing are the caller's. A JSON file beside it, with `.json` added
    to the name, holds the input's shape and the class names.

    Args:
        run: A run, or its folder.
        out: The file; by default `model.stablehlo` in the run folder. Only an earlier export is
            overwritten.

    Returns:
        The file's path.
    """
    run = as_run(run)
    path = run._outputs / "model.stablehlo" if out is None else Path(out).expanduser()
    sidecar = path.with_name(f"{path.name}.json")
    is_export = sidecar.is_file() and b'"capsjax_export"' in sidecar.read_bytes()
    if path.is_dir() or ((path.exists() or sidecar.exists()) and not is_export):
        raise ValueError(f"{path} or its .json exists and is no export. Choose another file name.")

    def classify(images: Array) -> dict[str, Array]:
        images = network_input(crops(images, run.preprocessing)[0], run.preprocessing)
        return run.model(images)._asdict()

    shape = (*run.preprocessing.size, run.preprocessing.channels)
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *shape), jnp.float32)
    exported = jax.export.export(jax.jit(classify), platforms=_PLATFORMS)(images)
    description = {
        "format": "capsjax_export",
        "format_version": FORMAT_VERSION,
        "input_shape": [None, *shape],
        "class_names": run.class_names,
        "preprocessing": dataclasses.asdict(run.preprocessing),
        "step": run.step,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(sidecar, json_bytes(description))
    write_atomically(path, bytes(exported.serialize()))
    return path
