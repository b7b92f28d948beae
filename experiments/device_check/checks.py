"""The checks of results. Each function runs in a process of its own."""

import contextlib
import os
import signal
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from flax import nnx

import capsjax
from capsjax import nn, training
from capsjax._runs import RunFolder
from capsjax.training._monitor import Monitor
from experiments.bench.processes import difference


def rule_error(rule: str) -> float:
    """How far two layers' values and gradients on this device are from the CPU's equations."""
    routing = getattr(nn, rule)()

    def make(rngs: nnx.Rngs) -> Any:
        first = nn.ConvCapsules(3, 5, (3, 3), 2, padding="SAME", routing=routing, rngs=rngs)
        return first, nn.ClassCapsules(5, 4, routing=routing, rngs=rngs)

    def loss(layers: Any, children: nn.Capsules) -> Any:
        parents = layers[1](layers[0](children, mask=mask))
        return (parents.poses**2).mean() + (parents.activations**2).sum(), parents

    random, shape = np.random.default_rng(0), (3, 5, 6, 3)
    poses, mask = random.standard_normal((*shape, 4, 4), np.float32), random.random(shape) < 0.9
    inputs = jax.jit(lambda: make(nnx.Rngs(0)))(), nn.Capsules(poses, np.float32(mask) / 2)
    results = []
    for device, implementation in ((jax.devices()[0], "auto"), (jax.devices("cpu")[0], "jax")):
        with (
            capsjax.implementation(implementation),
            jax.default_device(device),
            jax.default_matmul_precision("highest"),
        ):
            function = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
            found = jax.tree.leaves(function(*jax.device_put(inputs, device)))
        results.append({str(k): np.asarray(x) for k, x in enumerate(found)})
    return difference(*results)


def train(out: Path, settings: dict[str, Any], stop_at: int | None = None) -> dict[str, Any]:
    """Train or resume the demo, and send it a signal at the step `stop_at`."""
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_deterministic_ops=true"
    advance = Monitor.advance

    def advance_and_stop(monitor: Monitor, step: int) -> None:
        advance(monitor, step)
        if step == stop_at:
            signal.raise_signal(signal.SIGTERM)

    stopping = mock.patch.object(Monitor, "advance", advance_and_stop)
    with stopping, contextlib.suppress(KeyboardInterrupt):
        training.train("sample", out, progress=False, **settings)
    folder = RunFolder(out)
    return {"losses": [row["loss"] for row in folder.read_metrics()]} | (folder.read_result() or {})
