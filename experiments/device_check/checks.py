"""The checks of results. Each function runs in a process of its own."""

import contextlib
import os
import signal
from typing import Any
from unittest import mock

from capsjax import training
from capsjax._runs import RunFolder
from capsjax.training._monitor import Monitor


def train(out: str, settings: dict[str, Any], stop_at: int | None = None) -> dict[str, Any]:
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
