"""Measure speed and memory on whichever device JAX finds; write JSON and a table."""

import dataclasses
import datetime
import functools
import importlib.metadata
import importlib.util
import json
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from capsjax import routing
from experiments.bench import shapes
from experiments.bench.processes import in_new_process, take_turns
from experiments.bench.tables import render
from experiments.bench.workloads import COMPARED, FROM_TORCH, SEGMENTING, TORCH, Work, operations

Part = Literal[
    "shapes",
    "beyond",
    "random",
    "unseen",
    "compare",
    "segmentation",
    "rules",
    "scaling",
    "presets",
    "loop",
    "demo",
]

RULES = tuple(rule.__name__ for rule in routing.RULES.values())
# The paths are tuned on the first sweep, and never on the second.
SWEEP_SEED, UNSEEN_SEED, SWEEP_SHAPES = 1, 2, 30
# `demo` has the network of `matrix-small`.
PRESETS = ("matrix-small", "matrix", "capsnet", "efficient", "cnn")


def _probe(name: str, *args: Any) -> Any:
    from experiments.bench import probes  # Not in the parent, which must leave the device alone.

    return getattr(probes, name)(*args)


def _torch_runs_on(platform: str) -> bool:
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return platform == "cpu" or (platform == "gpu" and torch.cuda.is_available())


def describe_machine() -> dict[str, Any]:
    """Set the environment for measuring, and describe the hardware and the versions."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The contenders share the device.
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    machine = in_new_process(_probe, "machine")
    if importlib.util.find_spec("torch"):
        machine["versions"]["torch"] = importlib.metadata.version("torch")
    return machine


def compare(
    works: Mapping[Work, Sequence[str]], platform: str, rounds: int, together: bool = False
) -> dict[str, Any]:
    """Time each work's contenders, leaving PyTorch out where it cannot run."""
    has_torch = in_new_process(_torch_runs_on, platform)
    rows = {}
    for work, contenders in works.items():
        print(work.name, file=sys.stderr)
        names = [name for name in contenders if has_torch or name not in (*TORCH, FROM_TORCH)]
        entries = {name: (name, work) for name in names}
        results = take_turns(entries, platform, rounds, same=True, together=together)
        print({k: round(x["median_seconds"], 3) for k, x in results.items()}, file=sys.stderr)
        rows[work.name] = {"operations": operations(work), "contenders": results}
    return rows


def _rules(platform: str, rounds: int) -> dict[str, Any]:
    works = {rule: ("capsjax", Work("layer", 32, rule=rule)) for rule in (*RULES, "SoftKMeans")}
    return take_turns(works, platform, rounds, same=False)


def _scaling(platform: str, rounds: int) -> dict[str, Any]:
    base = Work("layer", 8, padding="SAME")  # So that the parents grow with the area too.
    works = {
        "batch 8, 7x7": base,
        "batch 80, 7x7": dataclasses.replace(base, batch=80),
        "batch 8, 14x35": dataclasses.replace(base, grid=(14, 35)),
        "batch 1, 20x20": dataclasses.replace(base, batch=1, grid=(20, 20)),
        "the same on one thread": dataclasses.replace(base, batch=1, grid=(20, 20), threads=1),
    }
    return take_turns({k: ("capsjax", x) for k, x in works.items()}, platform, rounds, same=False)


def _presets(platform: str, rounds: int) -> dict[str, Any]:
    rows = {}
    for preset in PRESETS:
        batch = 64 if preset == "matrix" else None
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (
                in_new_process(_probe, "short_run", preset, batch, cache, "auto") for _ in range(2)
            )
        rows[preset] = cold | {"cached_compile_seconds": warm["compile_seconds"]}
        if preset == "matrix-small":
            slow = in_new_process(_probe, "short_run", preset, batch, None, "jax")
            rows[preset]["jax_compile_seconds"] = slow["compile_seconds"]
    return rows


def _loop(images: Path | None, platform: str, rounds: int) -> dict[str, Any]:
    return in_new_process(_probe, "whole_loop", images)


def _demo(platform: str, rounds: int) -> dict[str, Any]:
    return in_new_process(_probe, "demo")


def _shapes(chosen: Sequence[shapes.Shape], platform: str, rounds: int) -> dict[str, Any]:
    return in_new_process(_probe, "measure_shapes", chosen, rounds)


def main(
    parts: tuple[Part, ...] = get_args(Part),
    rounds: int = 9,
    images: Path | None = None,
    out: Path = Path(__file__).parents[1] / "results",
) -> None:
    """Run the benchmark. Leave the machine otherwise idle.

    Args:
        parts: The tables to measure. The others keep an earlier run's figures from this hardware.
        rounds: The turns that each contender gets.
        images: A folder of images to time the whole loop on; by default the digits, enlarged.
        out: The folder for bench-PLATFORM.json and bench-PLATFORM.md.
    """
    machine = describe_machine()
    path = out / f"bench-{machine['platform']}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    if any(results.get(key) != machine[key] for key in ("hardware", "versions")):
        results = {}
    results = (results | machine if "compare" in parts else machine | results) | {
        "date": datetime.date.today().isoformat()
    }
    measure = {
        "compare": functools.partial(compare, COMPARED),
        "segmentation": functools.partial(compare, SEGMENTING),
        "rules": _rules,
        "scaling": _scaling,
        "presets": _presets,
        "loop": functools.partial(_loop, images),
        "demo": _demo,
        "shapes": functools.partial(_shapes, shapes.TABLE),
        "beyond": functools.partial(_shapes, shapes.BEYOND_IMAGES),
        "random": functools.partial(_shapes, list(shapes.sweep(SWEEP_SEED, SWEEP_SHAPES))),
        "unseen": functools.partial(_shapes, list(shapes.sweep(UNSEEN_SEED, SWEEP_SHAPES))),
    }
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # Compile times are from cold.
        for part in parts:
            print(f"Measuring: {part}", file=sys.stderr)
            results[part] = measure[part](machine["platform"], rounds)
            path.write_text(json.dumps(results, indent=1) + "\n")
            path.with_suffix(".md").write_text(render(results))
    print(render(results))
