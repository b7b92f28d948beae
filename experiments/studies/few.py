"""Matrix capsules and the CNN on 10, 100 and 1,000 MNIST digits a class."""

from experiments.bench.tables import table
from experiments.studies._lab import Lab, command
from experiments.studies._measures import thinned
from experiments.studies._recipes import QUICK_MATRIX, cnn_like, short
from experiments.studies._tables import Results, by_model, spread

# The digits a class, and the steps that they are trained for.
_STEPS = {10: 400, 100: 800, 1000: 1600}
_PRESETS = ("matrix-small", "cnn")
_MODELS = {f"{count}-{preset}": (count, preset) for count in _STEPS for preset in _PRESETS}


def main(lab: Lab) -> None:
    """Each seed draws its own digits. The last weights are tested, so no other labels are used."""
    for name, model, seed in lab.with_seeds(_MODELS):
        count, preset = _MODELS[model]
        digits = thinned(lab.load("mnist"), count, seed)
        source = f"mnist, {count} a class"
        recipe = {"preset": "matrix-small"} | short(_STEPS[count])
        recipe = QUICK_MATRIX if lab.budget == "quick" else recipe
        run, result = lab.train(source, digits, **recipe, seed=seed)
        if preset == "cnn":
            _, result = lab.train(source, digits, **cnn_like(run.settings))
        lab.save("few", name, result)


def render(results: Results) -> str:
    """One row per size, with the two networks side by side."""
    groups = by_model(results, list(_MODELS))
    rows = (
        [
            f"{count:,}",
            f"{next(filter(None, runs))[0]['steps']:,}",
            *(spread(x, "test_accuracy", digits=2) if x else "-" for x in runs),
        ]
        for count in _STEPS
        if any(runs := [groups.get(f"{count}-{preset}") for preset in _PRESETS])
    )
    return table(["Digits a class", "Steps", *(f"`{preset}`, %" for preset in _PRESETS)], rows, 0)


if __name__ == "__main__":
    command("few", main, render, __doc__)
