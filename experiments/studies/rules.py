"""The routing rules in one small network on MNIST."""

from capsjax.routing import RULES
from experiments.bench.tables import table
from experiments.studies import _measures as measures
from experiments.studies._lab import Lab, command
from experiments.studies._recipes import stack
from experiments.studies._tables import Results, by_model, entropies, spread


def main(lab: Lab) -> None:
    """Train each rule."""
    for name, rule, seed in lab.with_seeds(RULES):
        run, result = lab.train("mnist", **stack(lab.budget, rule), seed=seed)
        lab.save("rules", name, result | measures.entropy(run, lab.load("mnist")))


def render(results: Results) -> str:
    """One row per rule."""
    rows = (
        [
            f"`{rule}`",
            spread(runs, "test_accuracy", digits=2),
            entropies(runs),
            f"{runs[0]['parameters']:,}",
        ]
        for rule, runs in by_model(results, RULES).items()
    )
    header = ["Rule", "Test, %", "Coupling entropy", "Parameters"]
    return table(header, rows)


if __name__ == "__main__":
    command("rules", main, render, __doc__)
