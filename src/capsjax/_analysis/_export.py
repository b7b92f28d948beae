"""A trained network as ONNX or StableHLO, which run without capsjax."""

import contextlib
import dataclasses
import functools
import importlib.util
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from capsjax._analysis._forward import background_of
from capsjax._errors import InputError
from capsjax._files import json_bytes, local_path
from capsjax._kernels import implementation
from capsjax._runs import (
    Run,
    RunLike,
    Skeleton,
    arrays_of,
    as_run,
    data_of,
    home_of,
    outputs_of,
    spec_of,
)
from capsjax.data._augment import apply_model, crops

FORMAT_VERSION = 1

_Function = Callable[[Any], Mapping[str, Any]]

_PLATFORMS = ("cpu", "cuda", "tpu")
# Any other name gets StableHLO, but these would promise something else.
_OTHER_FORMATS = re.compile(
    r"\.(ckpt|engine|gguf|h5|hdf5|joblib|keras|mlmodel|mlpackage|msgpack|npy|npz|ort|pb|pickle|pkl"
    r"|plan|pt|pt2|pte|pth|safetensors|savedmodel|tf|tflite|trt|xml|zip)"
)
# Of an output's largest value. ONNX computes in float32 what a run may compute in bfloat16.
_TOLERANCES = {"float32": 2e-3, "bfloat16": 0.1}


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
            the run folder. It is run and compared with the network before it is kept.

    Returns:
        The file's path.
    """
    path = None if out is None else local_path(out)
    if path is not None and _OTHER_FORMATS.fullmatch(path.suffix.lower()):
        raise InputError(
            f"capsjax cannot write {path.suffix} files. End the name in .onnx or .stablehlo."
        )
    run = as_run(run)
    path = path or home_of([run]) / "model.stablehlo"
    outputs = outputs_of([run])
    task = spec_of(run).task()
    outputs.claim(path)

    def answer(images: Array) -> dict[str, Array]:
        model = Skeleton.of(run.model).fill(arrays_of(run.model))
        central = crops(images, run.preprocessing)[0]
        return task.exported(apply_model(model, central, run.preprocessing))

    shape = (*run.preprocessing.size, run.preprocessing.channels)
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *shape), jnp.float32)
    _check_takes_any_batch(answer, images)
    description = {
        "format": "capsjax_export",
        "format_version": FORMAT_VERSION,
        "input_shape": [None, *shape],
        "class_names": run.class_names,
        "preprocessing": dataclasses.asdict(run.preprocessing),
        "mask_values": None,
        "background": background_of(run),
        **task.description(),
        "step": run.step,
    }
    if path.suffix.lower() == ".onnx":
        if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
            raise InputError("To write ONNX, run: pip install 'capsjax[onnx]'")
        from capsjax._onnx import to_onnx

        content = to_onnx(answer, shape, {name: json.dumps(x) for name, x in description.items()})
        _compare(functools.partial(_run_onnx, content), answer, run)
        return outputs.write(path, content)

    sidecar = path.with_name(f"{path.name}.json")
    outputs.claim(sidecar)
    with _without_source_paths():
        exported = jax.export.export(jax.jit(answer), platforms=_PLATFORMS)(images)
        content = bytes(exported.serialize())
    _compare(jax.export.deserialize(bytearray(content)).call, answer, run)
    outputs.write(sidecar, json_bytes(description))
    return outputs.write(path, content)


def _check_takes_any_batch(answer: _Function, images: jax.ShapeDtypeStruct) -> None:
    try:
        with implementation("standard"):
            jax.eval_shape(answer, images)
    except (TypeError, jax.errors.InconclusiveDimensionOperation) as error:
        raise InputError(
            "An export takes any batch size, but the model needs it as a Python number. Write "
            f"x.shape[0] in place of len(x), and do not loop over the batch. JAX says: {error}"
        ) from error


@contextlib.contextmanager
def _without_source_paths() -> Iterator[None]:
    """Keep JAX from noting the source file that each operation came from."""
    name = "jax_hlo_source_file_canonicalization_regex"
    before = getattr(jax.config, name)
    jax.config.update(name, ".*")
    try:
        yield
    finally:
        jax.config.update(name, before)


def _run_onnx(content: bytes, images: np.ndarray) -> dict[str, np.ndarray]:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, {"images": images}), strict=True))


def _examples(run: Run) -> np.ndarray:
    """Two made-up inputs of the run's range, and a few held-out examples if they are at hand."""
    recipe = run.preprocessing
    low, high, *_ = recipe.levels or (0, 1)
    made_up = np.random.RandomState(0).uniform(low, high, (2, *recipe.size, recipe.channels))
    if recipe.is_array and not recipe.tiles:
        made_up[0, math.ceil(0.75 * recipe.size[0]) :] = np.nan
    split = data_of(run).split_at_hand("validation")
    real = split.images(np.linspace(0, len(split) - 1, 4, dtype=int)) if split else made_up[:0]
    return np.concatenate([made_up, real], dtype=np.float32)


def _compare(exported: _Function, answer: _Function, run: Run) -> None:
    """Refuse an export that answers otherwise than the run."""
    images = _examples(run)
    with jax.default_matmul_precision("highest"):
        expected = jax.device_get(jax.jit(answer)(images))
    found = exported(images)
    tolerance = _TOLERANCES[run.settings.dtype or "float32"]
    if jax.default_backend() != "cpu":  # Its products may have as few digits as bfloat16.
        tolerance = _TOLERANCES["bfloat16"]
    for name, values in expected.items():
        scale = np.abs(values[np.isfinite(values)]).max(initial=1)
        if not np.allclose(found[name], values, 0, tolerance * scale, equal_nan=True):
            raise InputError(
                f"The export gives other {name} than the run does, so it is not written. If the "
                "model is your own, one of its operations means something else in that format."
            )
