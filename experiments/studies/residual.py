"""The preset `residual` from scratch, beside its pooling control: CIFAR-10 and Fashion-MNIST."""

from experiments.bench.tables import table
from experiments.studies._lab import Lab, command
from experiments.studies._recipes import QUICK, Recipe
from experiments.studies._tables import Results, minutes, percent

_SETS = {"cifar": "CIFAR-10", "fashion_mnist": "Fashion-MNIST"}
_HEADS: dict[str, Recipe] = {"capsules": {}, "pooling": {"head": "average_pool"}}
_RUNS = {f"{source}-{head}": (source, head) for source in _SETS for head in _HEADS}


def main(lab: Lab) -> None:
    """Train each head on each set. CIFAR-10 is read from its folders of images."""
    for name in lab.chosen(_RUNS):
        source, head = _RUNS[name]
        changes = QUICK | {"channels": 2} if lab.budget == "quick" else {}
        dataset = lab.load_folder(source) if source == "cifar" else None
        recipe = {"preset": "residual", "flip": True} | changes | _HEADS[head]
        lab.save("residual", name, lab.train(source, dataset, **recipe)[1])


def render(results: Results) -> str:
    """One row per run."""
    rows = (
        [
            _SETS[source],
            head.capitalize(),
            f"{x['parameters']:,}",
            f"{x['steps']:,} x {x['settings']['batch_size']}",
            percent(x["validation_accuracy"]),
            f"**{percent(x['test_accuracy'])}**",
            minutes(x),
        ]
        for name, (source, head) in _RUNS.items()
        if (x := results.get(name))
    )
    header = ["Data", "Head", "Parameters", "Steps x batch", "Validation, %", "Test, %"]
    return table([*header, "Core minutes"], rows, 2)


if __name__ == "__main__":
    command("residual", main, render, __doc__)
