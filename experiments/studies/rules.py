"""The routing rules in one small network on MNIST: accuracy, speed and memory."""

import statistics
import time
from collections.abc import Mapping
from typing import Any

import jax

import capsjax
from capsjax import data, training
from capsjax.routing import RULES
from experiments.bench.tables import table
from experiments.studies import _measures as measures
from experiments.studies._lab import Lab, command, origin
from experiments.studies._recipes import stack
from experiments.studies._tables import Result, Results, by_model, entropies, spread

_ROUNDS = 30


def main(lab: Lab) -> None:
    """Train each rule, then time them; the timing is the run named `cost`."""
    for name, rule, seed in lab.with_seeds(RULES, also=["cost"]):
        run, result = lab.train("mnist", **stack(lab.budget, rule), seed=seed)
        lab.save("rules", name, result | measures.entropy(run, lab.load("mnist")))
    if lab.wants("cost"):
        rules = [rule for rule in RULES if (lab.folder("rules") / f"{rule}-seed0.json").exists()]
        runs = {rule: lab.train("mnist", **stack(lab.budget, rule))[0] for rule in rules}
        lab.save("rules", "cost", origin() | {"rules": _costs(runs, lab.load("mnist").train)})


def _costs(runs: Mapping[str, training.Run], split: data.Split) -> dict[str, Result]:
    """The time and temporary memory of one batch's gradient. The rules take turns."""

    def loss(model: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
        return capsjax.spread_loss(model(images).activations, labels, 0.9).mean()

    programs = {}
    for rule, run in runs.items():
        size = run.settings.batch_size
        inputs = jax.device_put((run.model, split.images(range(size)), split.labels[:size]))
        programs[rule] = jax.jit(jax.grad(loss)).lower(*inputs).compile(), inputs
    seconds: dict[str, list[float]] = {rule: [] for rule in runs}
    for _ in range(_ROUNDS):
        for rule, (program, inputs) in programs.items():
            start = time.perf_counter()
            jax.block_until_ready(program(*inputs))
            seconds[rule].append(time.perf_counter() - start)
    return {
        rule: {
            "median_seconds": statistics.median(seconds[rule]),
            "temporary_bytes": program.memory_analysis().temp_size_in_bytes,
        }
        for rule, (program, _) in programs.items()
    }


def render(results: Results) -> str:
    """One row per rule."""
    costs = results.get("cost", {}).get("rules", {})
    rows = (
        [
            f"`{rule}`",
            spread(runs, "test_accuracy", digits=2),
            entropies(runs),
            f"{runs[0]['parameters']:,}",
            f"{costs[rule]['median_seconds'] * 1e3:.0f}" if rule in costs else "-",
            f"{costs[rule]['temporary_bytes'] / 1e6:.0f}" if rule in costs else "-",
        ]
        for rule, runs in by_model(results, RULES).items()
    )
    header = ["Rule", "Test, %", "Coupling entropy", "Parameters", "Gradient, ms", "Temporary, MB"]
    return table(header, rows)


if __name__ == "__main__":
    command("rules", main, render, __doc__)
