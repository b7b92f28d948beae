"""The presets' accuracy on the whole test sets of MNIST and Fashion-MNIST."""

from typing import NamedTuple

from capsjax import training
from experiments.bench.tables import table
from experiments.studies._lab import Lab, command
from experiments.studies._recipes import PAPER, QUICK, QUICK_CAPSNET, QUICK_MATRIX, Recipe
from experiments.studies._tables import Result, Results, minutes, percent


class _Row(NamedTuple):
    preset: str
    data: str
    published: str = "-"
    published_budget: str = "-"


_ROWS = {
    f"{row.preset}-{row.data}": row
    for row in (
        _Row("matrix-small", "mnist"),
        _Row("capsnet", "mnist", "99.75", "300,000 x 128"),
        _Row("efficient", "mnist", "99.74", "150 epochs"),
        _Row("cnn", "mnist"),
        _Row("matrix-small", "fashion_mnist"),
        _Row("efficient", "fashion_mnist"),
        _Row("cnn", "fashion_mnist"),
    )
}
_QUICK = {"matrix-small": QUICK_MATRIX, "capsnet": QUICK_CAPSNET}
_PAPER = PAPER | {"matrix-small": PAPER["matrix"], "cnn": PAPER["efficient"]}


def train(lab: Lab, name: str) -> tuple[training.Run, Result]:
    """The run `PRESET-DATA`."""
    row = _ROWS[name]
    recipe: Recipe = {"preset": row.preset}
    if lab.budget != "cpu":
        recipe |= _PAPER[row.preset] if lab.budget == "paper" else _QUICK.get(row.preset, QUICK)
    return lab.train(row.data, **recipe)


def main(lab: Lab) -> None:
    """Train each preset on each data set."""
    for name in lab.chosen(_ROWS):
        lab.save("accuracy", name, train(lab, name)[1])


def render(results: Results) -> str:
    """Each figure and its budget, beside the published ones."""
    rows = (
        [
            f"`{row.data}`",
            f"`{row.preset}`",
            f"**{percent(x['test_accuracy'])}**",
            f"{x['steps']:,} x {x['settings']['batch_size']}",
            minutes(x),
            row.published,
            row.published_budget,
        ]
        for name, row in _ROWS.items()
        if (x := results.get(name))
    )
    header = ["Data", "Preset", "Test, %", "Steps x batch", "Core minutes"]
    return table([*header, "Published, %", "Published budget"], rows, 2)


if __name__ == "__main__":
    command("accuracy", main, render, __doc__)
