"""Single measurements, each meant for a fresh process."""

import importlib.metadata
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import capsjax
from capsjax import data, models, training
from capsjax._kernels import load_library
from capsjax.training._loop import Trainer
from capsjax.training._monitor import Monitor
from experiments.bench import by_shape
from experiments.bench.processes import peak_bytes
from experiments.bench.shapes import Shape


def hardware() -> str:
    """The name of the device that JAX uses."""
    device = jax.devices()[0]
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    info = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    cpu = info.get("model name", platform.processor())
    cpu += f" (family {info['cpu family']})" if "cpu family" in info else ""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cpu += ", 1 core" if cores == 1 else f", {cores} cores"
    return cpu if device.platform == "cpu" else device.device_kind


def machine() -> dict[str, Any]:
    """The hardware, the versions and the float32 matrix-product rate."""
    device = jax.devices()[0]
    jax.config.update("jax_default_matmul_precision", "highest")  # Not a GPU's TF32.
    side = 2048 if device.platform == "cpu" else 8192
    x, product, seconds = jnp.ones((side, side)), jax.jit(lambda x: x @ x), []
    for _ in range(21):
        start = time.perf_counter()
        product(x).block_until_ready()
        seconds.append(time.perf_counter() - start)
    versions = {"capsjax": capsjax.__version__}
    versions |= {name: importlib.metadata.version(name) for name in ("jax", "flax")}
    return {
        "platform": device.platform,
        "hardware": hardware(),
        "kernel": getattr(load_library(device.platform), "name", None),
        "versions": {"python": platform.python_version(), **versions},
        "flops": 2 * side**3 / statistics.median(seconds),
    }


def short_run(
    preset: str, batch_size: int | None, cache: str | None, implementation: Any
) -> dict[str, float]:
    """Train for three steps; report the step's compile time and the process's peak memory."""
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    durations = []

    def listen(event: str, seconds: float, fun_name: str = "", **_: Any) -> None:
        # Tracing, lowering and compiling the function that the loop jits.
        if event.startswith("/jax/core/compile/") and "training_step" in fun_name:
            durations.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    images = np.random.default_rng(0).random((200, 28, 28)), np.arange(200) % 10
    with tempfile.TemporaryDirectory() as out, capsjax.implementation(implementation):
        training.train(images, out, preset=preset, batch_size=batch_size, steps=3, progress=False)
    if not durations:
        raise RuntimeError("JAX reported no compilation of the training step.")
    return {"compile_seconds": sum(durations), "process_peak_bytes": peak_bytes()}


def whole_loop(images: Path | None, steps: int = 200) -> dict[str, Any]:
    """Images a second in `matrix-small`'s loop at 48x48, and in its bare gradient.

    The loop is timed from the end of its first step to the end of its last checkpoint, and the
    gradient before and after that.
    """
    dataset = data.load(images or "sample", image_size=48)
    shape = dataset.preprocessing.input_shape
    classes = len(dataset.class_names)
    model = models.MatrixCapsNet(shape, classes, channels=64, types=(8, 16, 16), rngs=nnx.Rngs(0))
    inputs = jax.device_put((model, dataset.train.images(range(32)), dataset.train.labels[:32]))
    gradient = jax.jit(jax.grad(lambda m, x, y: capsjax.spread_loss(m(x).activations, y, 1).mean()))

    def bare_seconds(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            jax.block_until_ready(gradient(*inputs))
        return (time.perf_counter() - start) / count

    times = []

    def noting(owner: type, name: str) -> Any:
        method = getattr(owner, name)
        noted = lambda *args: (times.append(time.perf_counter()), method(*args))[1]  # noqa: E731
        return mock.patch.object(owner, name, noted)

    bare_seconds(1)
    before = bare_seconds(steps // 10)
    with (
        tempfile.TemporaryDirectory() as out,
        noting(Monitor, "finished"),
        noting(Trainer, "finish"),
    ):
        training.train(dataset, out, preset="matrix-small", steps=steps, progress=False)
    return {
        "images": "digits" if images is None else "files",
        "loop_rate": 32 * (steps - 1) / (times[-1] - times[0]),
        "gradient_rate": 32 / statistics.mean([before, bare_seconds(steps // 10)]),
    }


def demo() -> dict[str, float]:
    """Run the demo's command with no cache, from its start to its result."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["capsjax", "train", "--out", f"{folder}/run"]
        start = time.perf_counter()
        environment = os.environ | {"CAPSJAX_CACHE": folder}
        subprocess.run([sys.executable, "-m", *command], env=environment, check=True)
        result = json.loads(Path(folder, "run", "result.json").read_text())
        return {"seconds": time.perf_counter() - start, "test_accuracy": result["test_accuracy"]}


def measure_shapes(shapes: Sequence[Shape], rounds: int) -> dict[str, Any]:
    """The figures of each shape, by its name."""
    rows = {}
    for shape in shapes:
        print(shape.name, file=sys.stderr)
        rows[shape.name] = by_shape.measure(shape, rounds)
        jax.clear_caches()
    return rows
