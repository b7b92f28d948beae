"""Heartbeats, spoken digits, brain volumes and a camera's elevation, beside plain networks."""

import csv
from pathlib import Path
from typing import Any, NamedTuple

from capsjax import data
from experiments.bench.tables import table
from experiments.studies._lab import Lab, command
from experiments.studies._recipes import QUICK, Recipe
from experiments.studies._tables import Results, by_model, spread

_TEST_RECORDINGS = 5


class _Set(NamedTuple):
    title: str
    figure: str
    presets: tuple[str, str]
    recipe: Recipe
    seeds: int = 1


_CLASSIFIERS = ("matrix-small", "cnn")
_SETS = {
    "ecg": _Set("ECG200: accuracy", "accuracy", _CLASSIFIERS, {}, 3),
    "spoken": _Set("Spoken digits: accuracy", "accuracy", _CLASSIFIERS, {"epochs": 12}),
    "hippocampus": _Set(
        "Hippocampus: mean Dice",
        "dice",
        ("segcaps", "unet"),
        {"steps": 1500, "checkpoint_every": 500},
    ),
    "eth80": _Set("ETH-80: mean error, degrees", "mae", _CLASSIFIERS, {"epochs": 12, "shift": 2}),
}
_MODELS = [f"{name}-{preset}" for name, x in _SETS.items() for preset in x.presets]


def _labels(path: Path, rows: list[tuple[Any, ...]]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def _load(lab: Lab, name: str) -> data.Dataset:
    folder = lab.data_folder(name).absolute()
    path = lab.runs / f"{name}.csv"
    if name == "hippocampus":
        return data.load(
            folder / "images", masks=folder / "labels", unmasked="skip", test_share=0.2
        )
    if name == "spoken":
        rows: list[tuple[Any, ...]] = [("file", "digit", "split")]
        for file in sorted(folder.glob("*.wav")):
            digit, _, number = file.stem.split("_")
            rows.append((file, digit, "test" if int(number) < _TEST_RECORDINGS else "train"))
        return data.load(_labels(path, rows))
    if name == "eth80":
        rows = [("file", "elevation", "object")]
        for file in sorted(folder.glob("*/*/*.png")):
            thing, from_above, _ = file.stem.split("-")
            rows.append((file, 90 - int(from_above), thing))
        return data.load(
            _labels(path, rows), task="regression", group_column="object", test_share=0.2
        )
    return data.load(folder)


def main(lab: Lab) -> None:
    """Train each set's capsule preset and its control, for as long."""
    for name, model, seed in lab.with_seeds(_MODELS):
        kind, _, preset = model.partition("-")
        if seed < _SETS[kind].seeds:
            recipe = QUICK if lab.budget == "quick" else _SETS[kind].recipe
            result = lab.train(kind, _load(lab, kind), preset=preset, seed=seed, **recipe)[1]
            lab.save("beyond", name, result)


def render(results: Results) -> str:
    """One row per set and preset."""
    rows = []
    for model, runs in by_model(results, _MODELS).items():
        kind, _, preset = model.partition("-")
        figure, steps = _SETS[kind].figure, runs[0]["steps"]
        digits = 1 if figure == "mae" else 3
        figures = (spread(runs, f"{split}_{figure}", 1, digits) for split in ("validation", "test"))
        length = f"{steps:,} x {runs[0]['settings']['batch_size']}"
        minutes = f"{max(x['cpu_seconds'] for x in runs) / 60:.1f}"
        rows.append([_SETS[kind].title, f"`{preset}`", length, *figures, minutes])
    return table(["Data", "Preset", "Steps x batch", "Validation", "Test", "Core minutes"], rows, 2)


if __name__ == "__main__":
    command("beyond", main, render, __doc__)
