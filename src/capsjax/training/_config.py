"""What `config.json` says of a run, and whether a command continues the run that it describes."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import capsjax
from capsjax.data import Dataset
from capsjax.data._load import is_name
from capsjax.training._network import describe
from capsjax.training._presets import resolve
from capsjax.training._settings import Settings


def describe_run(
    requested: Settings, dataset: Dataset, data: Any, data_dir: str | os.PathLike[str] | None
) -> dict[str, Any]:
    """The content of `config.json`, as it will read back."""
    name = os.fspath(data) if isinstance(data, str | os.PathLike) else None
    settings = resolve(
        requested,
        len(dataset.train),
        is_cropped=dataset.preprocessing.crop is not None,
        is_smallnorb=(name or "").startswith("tfds:smallnorb"),
    )
    multi_label = dataset.train.labels.ndim == 2
    config = {
        "capsjax_version": capsjax.__version__,
        "requested": {k: v for k, v in dataclasses.asdict(requested).items() if v is not None},
        "settings": dataclasses.asdict(settings),
        "model": describe(settings, multi_label=multi_label),
        "data": {
            "name": name,
            "source": name if is_name(data) else _absolute(name),
            "data_dir": _absolute(data_dir),
            "fingerprint": dataset._fingerprint,
            "multi_label": multi_label,
            "labels_per_image": _labels_per_image(dataset),
        },
        "class_names": dataset.class_names,
        "preprocessing": dataclasses.asdict(dataset.preprocessing),
    }
    return json.loads(json.dumps(config))


def check_same_run(stored: Mapping[str, Any], new: Mapping[str, Any], path: Path) -> None:
    """Refuse to continue a run with other settings or data."""
    changes = []
    # The very same command continues with what was stored, even if a preset has changed since.
    if stored["requested"] != new["requested"]:
        changes = [
            f"{name} is {stored['settings'].get(name)} there and {value} here"
            for name, value in new["settings"].items()
            if stored["settings"].get(name, value) != value
        ]
    if stored["data"]["fingerprint"] != new["data"]["fingerprint"]:
        changes.insert(0, f"the data differs from the {stored['data']['name'] or 'arrays'} it had")
    elif not changes and stored["preprocessing"] != new["preprocessing"]:
        changes.append("the preprocessing differs")
    if changes:
        raise ValueError(
            f"{path} holds another run: {'; '.join(changes)}. "
            "Repeat its command to continue it, or choose another --out."
        )


def _absolute(path: str | os.PathLike[str] | None) -> str | None:
    return None if path is None else str(Path(path).expanduser().absolute())


def _labels_per_image(dataset: Dataset) -> int | None:
    labels = dataset.train.labels
    counts = {1} if labels.ndim == 1 else set(labels.sum(-1).tolist())
    return counts.pop() if len(counts) == 1 else None
