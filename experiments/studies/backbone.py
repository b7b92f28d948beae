"""A capsule head beside average pooling, on a frozen ResNet-18 and the brain MRI set."""

from experiments.bench.tables import table
from experiments.studies._lab import Lab, command
from experiments.studies._measures import thinned
from experiments.studies._recipes import QUICK
from experiments.studies._tables import Results, by_model, spread

_FEW = 25
# Each head's rate is the best of those tried on the validation split.
_HEADS = {"capsules": {}, "pooling": {"head": "average_pool", "learning_rate": 0.1}}
_MODELS = [f"{size}-{head}" for size in ("all", "few") for head in _HEADS]


def main(lab: Lab) -> None:
    """Train each head on all of the images and on a few. The seed also picks the few."""
    whole = lab.load_folder("brain", image_size=32 if lab.budget == "quick" else 192)
    for name, model, seed in lab.with_seeds(_MODELS):
        size, head = model.split("-")
        recipe = {"preset": "backbone", "freeze": True, "seed": seed} | _HEADS[head]
        recipe |= QUICK if lab.budget == "quick" else {}
        dataset = whole if size == "all" else thinned(whole, _FEW, seed)
        lab.save("backbone", name, lab.train(f"brain-{size}", dataset, **recipe)[1])


def render(results: Results) -> str:
    """One row per head and amount of data."""
    keys = ("validation_accuracy", "test_accuracy", "test_balanced_accuracy")
    rows = (
        [
            "All" if model.startswith("all") else f"{_FEW} a class",
            "Capsules" if model.endswith("capsules") else "Pooling and a linear layer",
            *(spread(runs, key) for key in keys),
            f"{max(x['cpu_seconds'] for x in runs) / 60:.1f}",
        ]
        for model, runs in by_model(results, _MODELS).items()
    )
    header = ["Training images", "Head", "Validation, %", "Test, %", "Balanced, %", "Core minutes"]
    return table(header, rows, 2)


if __name__ == "__main__":
    command("backbone", main, render, __doc__)
