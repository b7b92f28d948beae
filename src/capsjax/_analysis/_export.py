"""A trained network as StableHLO, which runs without capsjax."""

import dataclasses
import os
from pathlib import Path

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._files import json_bytes, local_path
from capsjax._runs import RunLike, Skeleton, arrays_of, as_run, home_of, outputs_of, spec_of
from capsjax.data._internal import apply_model, crops

FORMAT_VERSION = 1

_PLATFORMS = ("cpu", "cuda", "tpu")


def export(run: RunLike, out: str | os.PathLike[str] | None = None) -> Path:
    """Write a network, weights included, for `jax.export.deserialize` on CPU, CUDA or TPU.

    The function takes float32 `[batch, height, width, channels]` between 0 and 1, for any batch
    size, and returns a dictionary of `activations`, and `poses` or `logits`. It crops and
    standardises as in training. Decoding, resizing and mapping the run's pixel range to 0 and 1
    are the caller's. A JSON file beside it, with `.json` added to the name, holds the input's
    shape, that range and the class names.

    Signals and volumes keep their own values, with NaN as padding. Regression returns `values`.

    Args:
        run: A run, or its folder.
        out: The file; by default `model.stablehlo` in the run folder. Only an earlier export is
            overwritten.

    Returns:
        The file's path.
    """
    run = as_run(run)
    path = home_of([run]) / "model.stablehlo" if out is None else local_path(out)
    sidecar = path.with_name(f"{path.name}.json")
    outputs, task = outputs_of([run], "export"), spec_of(run).task()
    outputs.claim(path, sidecar)

    def classify(images: Array) -> dict[str, Array]:
        model = Skeleton.of(run.model).fill(arrays_of(run.model))
        return task.exported(
            apply_model(model, crops(images, run.preprocessing)[0], run.preprocessing)
        )

    shape = (*run.preprocessing.size, run.preprocessing.channels)
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *shape), jnp.float32)
    exported = jax.export.export(jax.jit(classify), platforms=_PLATFORMS)(images)
    description = {
        "format": "capsjax_export",
        "format_version": FORMAT_VERSION,
        "input_shape": [None, *shape],
        "class_names": run.class_names,
        "preprocessing": dataclasses.asdict(run.preprocessing),
        "mask_values": None,
        **task.description(),
        "step": run.step,
    }
    outputs.write(sidecar, json_bytes(description))
    outputs.write(path, bytes(exported.serialize()))
    return path
