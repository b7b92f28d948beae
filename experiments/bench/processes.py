"""Gives each contender a process of its own, so that its peak memory is its own, and a turn."""

import contextlib
import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from experiments.bench.agreement import difference
from experiments.bench.workloads import Work

# A contender sits out further rounds once it has been timed for this long, and twice.
_SECONDS_EACH = 8
_TOLERANCE = 2e-3

_contender: Any = None


def new_process() -> ProcessPoolExecutor:
    """One fresh process, which lives until the executor is shut down."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function in a fresh process."""
    with new_process() as process:
        return process.submit(function, *args).result()


def peak_bytes() -> int:
    """This process's peak resident memory."""
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, ru_maxrss starts from the parent's.
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def make_inputs(work: Work) -> Any:
    """The numbers that all contenders start from."""
    from experiments.bench import jax_contenders

    return jax_contenders.make_inputs(work)


def _start(name: str, work: Work, inputs: Any, platform: str) -> tuple[float, Any]:
    global _contender
    if work.threads:
        os.environ["PJRT_NPROC"] = str(work.threads)
    if "orch" in name:
        from experiments.bench.torch_contenders import TorchContender

        start = time.perf_counter()
        _contender = TorchContender(name, work, *inputs, "cuda" if platform == "gpu" else "cpu")
    else:
        from experiments.bench.jax_contenders import JaxContender

        start = time.perf_counter()
        _contender = JaxContender(name, work, *inputs)
    _contender.step()
    return time.perf_counter() - start, _contender.values()


def _time() -> float:
    start = time.perf_counter()
    _contender.step()
    return time.perf_counter() - start


def _turn() -> float:
    """One timing. A quick step is repeated, since the rival has emptied the caches."""
    if (seconds := _time()) >= 1:
        return seconds
    return statistics.median(_time() for _ in range(20 if seconds < 0.02 else 1))


def _memory() -> dict[str, int | None]:
    return {"process_peak_bytes": peak_bytes(), **_contender.memory()}


def take_turns(
    entries: Mapping[str, tuple[str, Work]],
    platform: str,
    rounds: int,
    *,
    same: bool,
    together: bool = False,
) -> dict[str, dict[str, Any]]:
    """Time `{label: (contender, work)}` in turn; with `same`, first check that they agree.

    With `together` they all compile at once, which is quicker but inflates the times to compile.
    """
    results: dict[str, dict[str, Any]] = {}
    with contextlib.ExitStack() as stack:
        processes = {label: stack.enter_context(new_process()) for label in entries}
        inputs, reference, starts = None, None, {}
        for label, (name, work) in entries.items():
            inputs = inputs if same and inputs else in_new_process(make_inputs, work)
            starts[label] = processes[label].submit(_start, name, work, inputs, platform)
            if not together:
                starts[label].result()
        for label, start in starts.items():
            if results and (failure := start.exception()):  # The others are still worth timing.
                print(f"{label} is left out, because it failed: {failure}", file=sys.stderr)
                continue
            first, values = start.result()
            results[label] = {"first_call_seconds": first, "seconds": []}
            if same:
                reference = reference or values
                error = results[label]["relative_error"] = difference(values, reference)
                # An accelerator's default products have 8 to 10 bits of mantissa.
                if not error < _TOLERANCE * (1 if platform == "cpu" else 25):
                    raise SystemExit(f"{work.name}: {label} differs from capsjax by {error:.1e}.")
        for _ in range(rounds):
            for label, result in results.items():
                if len(result["seconds"]) < 2 or sum(result["seconds"]) < _SECONDS_EACH:
                    time.sleep(0.05)  # Let the last contender's threads stop spinning.
                    result["seconds"].append(processes[label].submit(_turn).result())
        for label, result in results.items():
            median = statistics.median(result["seconds"])
            low, high = np.quantile(result["seconds"], [0.25, 0.75])
            result |= processes[label].submit(_memory).result() | {
                "median_seconds": median,
                "spread": float(high - low) / median,
                "compile_seconds": max(0.0, result.pop("first_call_seconds") - median),
            }
    return results
