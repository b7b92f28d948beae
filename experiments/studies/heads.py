"""The matrix network's two class heads, and coordinate addition on and off."""

from experiments.bench.tables import table
from experiments.studies._lab import Lab, command
from experiments.studies._recipes import QUICK_MATRIX, stack
from experiments.studies._tables import Results, percent

_HEADS = {
    "shared": ("Shared weights, with coordinate addition", {}),
    "no-coordinates": ("Shared weights, without", {"coordinate_addition": False}),
    "max-pool": ("Max pooling", {"head": "max_pool"}),
}


def main(lab: Lab) -> None:
    """Train the small network with each head."""
    network = QUICK_MATRIX if lab.budget == "quick" else stack(lab.budget)
    for name in lab.chosen(_HEADS):
        lab.save("heads", name, lab.train("mnist", **network, **_HEADS[name][1])[1])


def render(results: Results) -> str:
    """One row per head."""
    rows = (
        [title, *(percent(results[name][f"{x}_accuracy"]) for x in ("validation", "test"))]
        for name, (title, _) in _HEADS.items()
        if name in results
    )
    return table(["Head", "Validation, %", "Test, %"], rows)


if __name__ == "__main__":
    command("heads", main, render, __doc__)
