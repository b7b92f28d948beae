"""Accuracy on the bundled digits: `python -m experiments.digits presets`, or `rules`."""

import json
import subprocess
import time
import typing
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import tyro

from capsjax import training
from experiments.bench.probes import hardware
from experiments.bench.tables import table

HERE = Path(__file__).parent
RULES = typing.get_args(typing.get_args(typing.get_type_hints(training.Settings)["routing"])[0])
SMALL_STACK = {"preset": "demo", "channels": 32, "types": (8, 8, 8), "steps": 500}
STUDIES: dict[str, dict[str, dict[str, Any]]] = {
    "presets": {name: {"preset": name} for name in ("demo", "capsnet", "efficient", "cnn")},
    "rules": {name: SMALL_STACK | {"routing": name} for name in RULES},
}


def _commit() -> str:
    git = subprocess.run(["git", "rev-parse", "HEAD"], cwd=HERE, capture_output=True, text=True)
    return git.stdout.strip() or "unknown"


def measure(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Train one run, or resume it, and describe its result."""
    is_new, commit, start = not folder.exists(), _commit(), time.perf_counter()
    run = training.train("sample", folder, **settings)
    seconds = round(time.perf_counter() - start) if is_new else None
    layers = training.inspect(run).layers
    return dict(run.result or {}) | {
        "coupling_entropy": [x.entropy for x in layers if x.entropy is not None],
        "settings": asdict(run.settings),
        "seed": run.settings.seed,
        "commit": commit,
        "hardware": hardware(),
        "seconds": seconds,
    }


def render(results: dict[str, dict[str, Any]]) -> str:
    """The results as a Markdown table."""
    rows = (
        [
            f"`{name}`",
            f"{x['test_accuracy']:.2%}",
            f"{x['parameters']:,}",
            f"{x['steps']:,}",
            " / ".join(f"{entropy:.2f}" for entropy in x["coupling_entropy"]) or "-",
        ]
        for name, x in results.items()
    )
    return table(["", "Test accuracy", "Parameters", "Steps", "Coupling entropy"], rows)


def main(
    study: Literal["presets", "rules"],
    /,
    only: tuple[str, ...] = (),
    steps: int | None = None,
    runs: Path = Path("runs/digits"),
    out: Path = HERE / "results",
) -> None:
    """Train each run of a study, and print the table of all its results.

    Args:
        study: The presets as they are, or every rule in one small stack.
        only: The rows to train; by default all.
        steps: Cut every run to this length, for a quick try.
        runs: The folder for the run folders.
        out: The folder for digits-STUDY.json.
    """
    if unknown := set(only) - STUDIES[study].keys():
        raise SystemExit(f"{study} has no {sorted(unknown)}, only {list(STUDIES[study])}.")
    path = out / f"digits-{study}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    out.mkdir(parents=True, exist_ok=True)
    for name in only or STUDIES[study]:
        settings = STUDIES[study][name] | ({"steps": steps} if steps else {})
        results[name] = measure(settings, runs / study / name)
        path.write_text(json.dumps(results, indent=1) + "\n")
    print(render(results))


if __name__ == "__main__":
    tyro.cli(main)
