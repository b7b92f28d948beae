"""Cross-validation: one ordinary run for each fold."""

import dataclasses
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from capsjax import _devices as devices
from capsjax._checks import InputError
from capsjax._runs import Run, json_bytes, write_atomically
from capsjax.data import Dataset


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class CrossValidation:
    """What `train` returns with `folds`.

    Attributes:
        path: The folder, with the runs `fold-1`, `fold-2` and so on.
        runs: Each fold's run. Its test split is the fold.
        result: The content of its `result.json`: for each figure such as `test_accuracy`, the
            `mean`, the sample standard deviation `std`, and the `values` of the folds.
    """

    path: Path
    runs: Sequence[Run] = dataclasses.field(repr=False)
    result: Mapping[str, Any] = dataclasses.field(repr=False)


def check_usable(path: Path) -> None:
    """Refuse a place that holds anything but folds."""
    names = [x.name for x in path.iterdir() if not x.name.startswith(".")] if path.is_dir() else []
    is_ours = all(re.fullmatch(r"fold-\d+|result\.json", x) for x in names) and names != [
        "result.json"
    ]
    if path.is_file() or not is_ours:
        raise InputError(f"{path} holds something other than folds. Choose another --out.")


def cross_validate(
    dataset: Dataset, folds: int, path: Path, train: Callable[[Path, Dataset], Run]
) -> CrossValidation:
    """Train or resume each fold's run, and sum up their figures."""
    if dataset._resplit is None:
        raise InputError("A generated data set has no folds.")
    if dataset._options.test_share is not None:
        raise InputError("With folds, each fold is the test split in turn. Leave out test_share.")
    runs = []
    for k in range(folds):
        fold = dataset._resplit(dataclasses.replace(dataset._options, fold=(k, folds)))
        fold = dataclasses.replace(fold, preprocessing=dataset.preprocessing, _name=dataset._name)
        runs.append(train(path / f"fold-{k + 1}", fold))
    results: list[Any] = [run.result for run in runs]
    result: dict[str, Any] = {"folds": folds}
    for name in results[0]:
        if name.startswith(("test_", "validation_")) and name != "test_examples":
            values = [x[name] for x in results]
            result[name] = {
                "mean": statistics.fmean(values),
                "std": statistics.stdev(values),
                "values": values,
            }
    devices.on_first_host(lambda: write_atomically(path / "result.json", json_bytes(result)))
    return CrossValidation(path=path, runs=runs, result=result)
