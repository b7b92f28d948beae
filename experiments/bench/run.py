"""Measure speed and memory on whichever device JAX finds; write JSON and a table."""

import dataclasses
import datetime
import importlib.metadata
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, Literal

from experiments.bench.processes import in_new_process, take_turns
from experiments.bench.tables import render
from experiments.bench.workloads import COMPARED, Work, operations

Part = Literal["compare", "rules", "scaling", "presets"]

CONTENDERS = ("capsjax", "plain JAX", "PyTorch eager", "torch.compile")
RULES = (
    "Uniform",
    "Dynamic",
    "EM",
    "VariationalBayes",
    "SelfAttention",
    "InvertedAttention",
    "Self",
)
# `demo` has the network of `matrix-small`.
PRESETS = ("matrix-small", "matrix", "capsnet", "efficient", "cnn")


def _probe(name: str, *args: Any) -> Any:
    from experiments.bench import probes  # Not in the parent, which must leave the device alone.

    return getattr(probes, name)(*args)


def _torch_runs_on(platform: str) -> bool:
    import torch

    return platform == "cpu" or (platform == "gpu" and torch.cuda.is_available())


def _compare(platform: str, rounds: int) -> dict[str, Any]:
    names = CONTENDERS if in_new_process(_torch_runs_on, platform) else CONTENDERS[:2]
    rows = {}
    for work in COMPARED:
        print(work.name, file=sys.stderr)
        results = take_turns({name: (name, work) for name in names}, platform, rounds, same=True)
        print({k: round(x["median_seconds"], 3) for k, x in results.items()}, file=sys.stderr)
        rows[work.name] = {"operations": operations(work), "contenders": results}
    return rows


def _rules(platform: str, rounds: int) -> dict[str, Any]:
    works = {f"{x}Routing": ("capsjax", Work("layer", 32, rule=f"{x}Routing")) for x in RULES}
    return take_turns(works, platform, rounds, same=False)


def _scaling(platform: str, rounds: int) -> dict[str, Any]:
    base = Work("layer", 8, padding="SAME")  # So that the parents grow with the area too.
    works = {
        "batch 8, 7x7": base,
        "batch 80, 7x7": dataclasses.replace(base, batch=80),
        "batch 8, 14x35": dataclasses.replace(base, grid=(14, 35)),
    }
    return take_turns({k: ("capsjax", x) for k, x in works.items()}, platform, rounds, same=False)


def _presets(platform: str, rounds: int) -> dict[str, Any]:
    rows = {}
    for preset in PRESETS:
        batch = 64 if preset == "matrix" else None
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (
                in_new_process(_probe, "short_run", preset, batch, cache) for _ in range(2)
            )
        rows[preset] = cold | {"cached_compile_seconds": warm["compile_seconds"]}
    return rows


def main(
    parts: tuple[Part, ...] = ("compare", "rules", "scaling", "presets"),
    rounds: int = 9,
    out: Path = Path(__file__).parents[1] / "results",
) -> None:
    """Run the benchmark. Leave the machine otherwise idle.

    Args:
        parts: The tables to measure. The others keep an earlier run's figures from this hardware.
        rounds: The turns that each contender gets.
        out: The folder for bench-PLATFORM.json and bench-PLATFORM.md.
    """
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The contenders share the device.
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    machine = in_new_process(_probe, "machine")
    machine["versions"]["torch"] = importlib.metadata.version("torch")
    path = out / f"bench-{machine['platform']}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    if any(results.get(key) != machine[key] for key in ("hardware", "versions")):
        results = {}
    results = (results | machine if "compare" in parts else machine | results) | {
        "date": datetime.date.today().isoformat()
    }
    measure = {"compare": _compare, "rules": _rules, "scaling": _scaling, "presets": _presets}
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # Compile times are from cold.
        for part in parts:
            print(f"Measuring: {part}", file=sys.stderr)
            results[part] = measure[part](machine["platform"], rounds)
            path.write_text(json.dumps(results, indent=1) + "\n")
            path.with_suffix(".md").write_text(render(results))
    print(render(results))
