"""A trained network as ONNX or StableHLO, which run without capsjax."""

import dataclasses
import importlib.util
import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._errors import InputError
from capsjax._files import json_bytes, local_path
from capsjax._runs import RunLike, Skeleton, arrays_of, as_run, home_of, outputs_of, spec_of
from capsjax.data._internal import apply_model, crops

FORMAT_VERSION = 1

_PLATFORMS = ("cpu", "cuda", "tpu")
# Any other name gets StableHLO, but these would promise something else.
_OTHER_FORMATS = [
    ".ckpt",
    ".engine",
    ".gguf",
    ".h5",
    ".hdf5",
    ".joblib",
    ".keras",
    ".mlmodel",
    ".mlpackage",
    ".msgpack",
    ".npy",
    ".npz",
    ".ort",
    ".pb",
    ".pickle",
    ".pkl",
    ".plan",
    ".pt",
    ".pt2",
    ".pte",
    ".pth",
    ".safetensors",
    ".savedmodel",
    ".tf",
    ".tflite",
    ".trt",
    ".xml",
    ".zip",
]


def export(run: RunLike, out: str | os.PathLike[str] | None = None) -> Path:
    """Write a network with its weights: as ONNX, or as StableHLO for CPU, CUDA and TPU.

    The function takes float32 `images`, `[batch, height, width, channels]` between 0 and 1, for
    any batch size. It returns `activations`, and `poses` or `logits`; for regression, `values`. It
    crops and standardises as in training. Decoding, resizing and mapping the run's pixel range to
    0 and 1 are the caller's. Signals and volumes keep their own values, with NaN as padding.

    The input's shape, that range and the class names are in an ONNX file's metadata, as JSON.
    Beside a StableHLO file they are in another, with `.json` added to the name.

    Args:
        run: A run, or its folder.
        out: The file, whose name ends in `.onnx` or `.stablehlo`; by default `model.stablehlo` in
            the run folder. Only an earlier export is overwritten.

    Returns:
        The file's path.
    """
    path = None if out is None else local_path(out)
    if path is not None and path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(
            f"capsjax cannot write {path.suffix} files. End the name in .onnx or .stablehlo."
        )
    run = as_run(run)
    path = path or home_of([run]) / "model.stablehlo"
    outputs = outputs_of([run], "export")
    task = spec_of(run).task()
    outputs.claim(path)

    def answer(images: Array) -> dict[str, Array]:
        model = Skeleton.of(run.model).fill(arrays_of(run.model))
        central = crops(images, run.preprocessing)[0]
        return task.exported(apply_model(model, central, run.preprocessing))

    shape = (*run.preprocessing.size, run.preprocessing.channels)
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
    if path.suffix.lower() == ".onnx":
        if importlib.util.find_spec("onnx") is None:
            raise InputError("To write ONNX, run: pip install 'capsjax[onnx]'")
        from capsjax._onnx import to_onnx

        metadata = {name: json.dumps(x) for name, x in description.items()}
        return outputs.write(path, to_onnx(answer, shape, metadata))

    sidecar = path.with_name(f"{path.name}.json")
    outputs.claim(sidecar)
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *shape), jnp.float32)
    exported = jax.export.export(jax.jit(answer), platforms=_PLATFORMS)(images)
    outputs.write(sidecar, json_bytes(description))
    return outputs.write(path, bytes(exported.serialize()))
