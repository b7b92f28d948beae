"""EM and dynamic routing with 1, 2, 3 and 5 iterations, in one small network on MNIST."""

from matplotlib.axes import Axes

from experiments.bench.tables import table
from experiments.studies import _measures as measures
from experiments.studies._lab import Lab, command
from experiments.studies._recipes import short, stack
from experiments.studies._tables import Results, by_model, entropies, spread

MODELS = {f"{rule}-{count}": (rule, count) for rule in ("em", "dynamic") for count in (1, 2, 3, 5)}
# The closest pair again, three times as long: a deeper chain of iterations may only learn later.
_LONGER = {f"longer-em-{count}": ("em", count) for count in (2, 3)}
_ALL = MODELS | _LONGER


def main(lab: Lab) -> None:
    """Train each rule at each count of iterations."""
    for name, model, seed in lab.with_seeds(MODELS if lab.budget == "paper" else _ALL):
        recipe = stack(lab.budget, *_ALL[model])
        if model in _LONGER:
            recipe |= short(3 * recipe["steps"])
        run, result = lab.train("mnist", **recipe, seed=seed)
        lab.save("iterations", name, result | measures.entropy(run, lab.load("mnist")))


def render(results: Results) -> str:
    """Accuracy and coupling entropy by iterations."""
    rows = (
        [
            f"`{_ALL[model][0]}`",
            _ALL[model][1],
            f"{runs[0]['steps']:,}",
            spread(runs, "validation_accuracy", digits=2),
            spread(runs, "test_accuracy", digits=2),
            entropies(runs),
        ]
        for model, runs in by_model(results, list(_ALL)).items()
    )
    header = ["Rule", "Iterations", "Steps", "Validation, %", "Test, %", "Coupling entropy"]
    return table(header, rows)


def plot(results: Results, axes: Axes) -> None:
    """Every seed's test accuracy, and a line through the means."""
    groups = by_model(results, list(MODELS))
    for rule, label in (("em", "EM routing"), ("dynamic", "dynamic routing")):
        points = {
            MODELS[model][1]: [100 * x["test_accuracy"] for x in runs]
            for model, runs in groups.items()
            if MODELS[model][0] == rule
        }
        (line,) = axes.plot(list(points), [sum(y) / len(y) for y in points.values()], label=label)
        for count, values in points.items():
            axes.plot([count] * len(values), values, "o", color=line.get_color(), ms=4)
    axes.set(xlabel="routing iterations", ylabel="MNIST test accuracy, %", xticks=[1, 2, 3, 5])
    axes.legend()


if __name__ == "__main__":
    command("iterations", main, render, __doc__)
