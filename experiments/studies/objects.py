"""ETH-80's objects from azimuths and elevations that training never showed."""

import functools
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from capsjax import data, training
from experiments.bench.tables import table
from experiments.studies._lab import Lab, command
from experiments.studies._recipes import QUICK, Recipe
from experiments.studies._tables import Result, Results, by_model, spread

_SIDE = 32
_STEM: Recipe = {"preset": "residual", "channels": 16}
_MODELS = {
    "em": _STEM | {"routing": "em", "depth": 0},
    "dynamic": _STEM | {"routing": "dynamic", "depth": 0},
    "self": _STEM | {"routing": "self", "depth": 0},
    "pooling": _STEM | {"head": "average_pool"},
    "cnn": {"preset": "cnn", "muon": True},
}
# A mirror image would show other azimuths.
_COMMON: Recipe = {
    "steps": 400,
    "checkpoint_every": 40,
    "batch_size": 32,
    "flip": False,
    "shift": 2,
}
_NAMES = [f"{views}-{model}" for views in ("azimuth", "elevation") for model in _MODELS]

Examples = tuple[np.ndarray, list[str]]


@functools.cache
def _examples(folder: Path, views: str) -> dict[str, Examples]:
    """Of each class, six objects train, two validate and two test."""
    found: dict[str, list[Any]] = {}
    for path in sorted(folder.glob("*/*/*.png")):
        _, from_above, azimuth = path.stem.split("-")
        is_familiar = not 68 < int(azimuth) < 292 if views == "azimuth" else int(from_above) > 45
        number = int(path.parent.name)
        split = "train" if number <= 6 else "validation" if number <= 8 else "test"
        if is_familiar or split == "test":
            image = np.asarray(Image.open(path).convert("RGB").resize((_SIDE, _SIDE)))
            found.setdefault(split if is_familiar else "new", []).append((image, path.parts[-3]))
    return {
        name: (np.stack([x for x, _ in pairs]), [y for _, y in pairs])
        for name, pairs in found.items()
    }


def _train(lab: Lab, name: str, seed: int) -> Result:
    """Measure both kinds of view at every validation, so that networks can be matched later."""
    views, model = name.split("-")
    examples = _examples(lab.data_folder("eth80"), views)
    curve = []
    dataset = data.load(
        {split: x for split, x in examples.items() if split != "new"}, holdout="random"
    )
    recipe = _MODELS[model] | _COMMON | {"seed": seed} | (QUICK if lab.budget == "quick" else {})
    folder = lab.run_folder(f"eth80-{views}", recipe)

    def measure(row: dict[str, Any]) -> None:
        if "validation_accuracy" in row:
            while not (folder / "checkpoints" / str(row["step"])).exists():
                time.sleep(0.01)  # Another thread writes it.
            run = training.load_run(folder, checkpoint="latest")
            familiar, new = (training.evaluate(run, examples[x]).accuracy for x in ("test", "new"))
            curve.append(
                {"validation": row["validation_accuracy"], "familiar": familiar, "new": new}
            )

    if folder.exists():
        raise ValueError(f"This study cannot resume a run. Remove {folder}, or give other --runs.")
    return lab.train(f"eth80-{views}", dataset, callbacks=[measure], **recipe)[1] | {"curve": curve}


def main(lab: Lab) -> None:
    """Train each network on the familiar views of some objects."""
    for name, model, seed in lab.with_seeds(_NAMES):
        if not (lab.folder("objects") / f"{name}.json").exists():
            lab.save("objects", name, _train(lab, model, seed))


def render(results: Results) -> str:
    """Each run at its checkpoint nearest to a validation accuracy that every network reaches."""
    rows = []
    for views in ("azimuth", "elevation"):
        groups = by_model(results, [name for name in _NAMES if name.startswith(views)])
        bests = (
            statistics.mean(max(y["validation"] for y in x["curve"]) for x in runs)
            for runs in groups.values()
        )
        level = min(bests, default=0)
        for name, runs in groups.items():
            matched = [
                min(x["curve"][::-1], key=lambda y: abs(y["validation"] - level)) for x in runs
            ]
            figures = (spread(matched, key) for key in ("validation", "familiar", "new"))
            rows.append([f"{views.title()}s", f"`{name.partition('-')[2]}`", *figures])
    return table(["Unseen", "Head", "Validation, %", "Familiar views, %", "New views, %"], rows, 2)


if __name__ == "__main__":
    command("objects", main, render, __doc__)
