"""A first check that needs no download: `capsnet` and every rule, on the bundled digits."""

from experiments.bench.tables import table
from experiments.studies._lab import Lab, command
from experiments.studies._recipes import QUICK_CAPSNET
from experiments.studies._tables import Results, percent
from experiments.studies.rules import RULES

_SMALL = {"preset": "demo", "channels": 32, "types": (8, 8, 8), "steps": 500}
_RUNS = {"capsnet": {"preset": "capsnet"}} | {
    f"rule-{rule}": _SMALL | {"routing": rule} for rule in RULES
}


def main(lab: Lab) -> None:
    """Train each run. No paper used these digits, so the budget `paper` is the same as `cpu`."""
    for name in lab.chosen(_RUNS):
        recipe = _RUNS[name] | (QUICK_CAPSNET if lab.budget == "quick" else {})
        lab.save("digits", name, lab.train("sample", **recipe)[1])


def render(results: Results) -> str:
    """One row per run."""
    rows = (
        [f"`{name}`", f"{results[name]['steps']:,}", percent(results[name]["test_accuracy"])]
        for name in _RUNS
        if name in results
    )
    return table(["Run", "Steps", "Test, %"], rows)


if __name__ == "__main__":
    command("digits", main, render, __doc__)
