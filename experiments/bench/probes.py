"""Single measurements, each meant for a fresh process."""

import importlib.metadata
import os
import platform
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from capsjax import training
from experiments.bench.processes import peak_bytes


def hardware() -> str:
    """The name of the device that JAX uses."""
    device, cpuinfo = jax.devices()[0], Path("/proc/cpuinfo")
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
    side = 2048 if device.platform == "cpu" else 8192
    x, product, seconds = jnp.ones((side, side)), jax.jit(lambda x: x @ x), []
    for _ in range(21):
        start = time.perf_counter()
        product(x).block_until_ready()
        seconds.append(time.perf_counter() - start)
    versions = {name: importlib.metadata.version(name) for name in ("capsjax", "jax", "flax")}
    return {
        "platform": device.platform,
        "hardware": hardware(),
        "versions": {"python": platform.python_version(), **versions},
        "flops": 2 * side**3 / statistics.median(seconds),
    }


def short_run(preset: str, batch_size: int | None, cache: str | None) -> dict[str, float]:
    """Train for three steps; report the step's compile time and the process's peak memory."""
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    durations = []

    def listen(event: str, seconds: float, fun_name: str = "", **_: Any) -> None:
        # Tracing, lowering and compiling the function that the loop jits.
        if event.startswith("/jax/core/compile/") and "training_step" in fun_name:
            durations.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    data = np.random.default_rng(0).random((200, 28, 28)), np.arange(200) % 10
    with tempfile.TemporaryDirectory() as out:
        training.train(data, out, preset=preset, batch_size=batch_size, steps=3, progress=False)
    if not durations:
        raise RuntimeError("JAX reported no compilation of the training step.")
    return {"compile_seconds": sum(durations), "process_peak_bytes": peak_bytes()}
