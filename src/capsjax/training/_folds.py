"""Cross-validation: one ordinary run for each fold."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from capsjax import _devices as devices
from capsjax._errors import InputError
from capsjax._files import json_bytes
from capsjax._outputs import Outputs
from capsjax._runs import Run, RunFolder, StoredData
from capsjax._spec import Request
from capsjax.data._dataset import with_metadata
from capsjax.training._job import Job
from capsjax.training._plan import Plan, early_settings, load_data, new_plan, open_parent
from capsjax.training._resume import read_stored, stored_plan


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class CrossValidation:
    """What `train` returns with `folds`.

    Attributes:
        path: The folder, with the runs `fold-1`, `fold-2` and so on.
        runs: Each fold's run. Its test split is the fold.
        result: The content of its `result.json`: for each figure such as `test_accuracy`, the
            `mean`, the sample standard deviation `std`, and the `values` of the folds. `baselines`
            has their means.
    """

    path: Path
    runs: Sequence[Run] = dataclasses.field(repr=False)
    result: Mapping[str, Any] = dataclasses.field(repr=False)


def cross_validate(job: Job, path: Path) -> CrossValidation:
    """Train or resume each fold's run, and sum up their figures."""
    devices.on_first_host(lambda: _check_usable(path))
    folders = [RunFolder(path / f"fold-{k + 1}") for k in range(job.request.given["folds"])]
    stored = [read_stored(folder) for folder in folders]
    plans = {} if all(stored) else _start_folds(job, folders, stored)
    runs = []
    for k, (folder, data) in enumerate(zip(folders, stored, strict=True)):
        runs.append(job.run(stored_plan(job.request, data) if data else plans[k], folder))
    results = [run.result or {} for run in runs]
    result: dict[str, Any] = {"folds": len(runs)}
    for name in results[0]:
        values = [x[name] for x in results if x.get(name) is not None]
        is_figure = name.startswith(("test_", "validation_")) and name != "test_examples"
        if is_figure and len(values) == len(runs):
            result[name] = {
                "mean": statistics.fmean(values),
                "std": statistics.stdev(values),
                "values": values,
            }
    if all(None not in x.get("baselines", {"": None}).values() for x in results):
        result["baselines"] = {
            name: statistics.fmean(x["baselines"][name] for x in results)
            for name in results[0]["baselines"]
        }
    devices.on_first_host(lambda: _write_if_changed(path / "result.json", json_bytes(result)))
    return CrossValidation(path=path, runs=runs, result=result)


def _write_if_changed(file: Path, content: bytes) -> None:
    """Write only a change, since finished folds may be in a read-only folder."""
    if not file.exists() or file.read_bytes() != content:
        Outputs(file.parent, is_older=True).write(file, content)


def _check_usable(path: Path) -> None:
    """Refuse a place that holds files but no folds."""
    holds_files = path.is_file() or (
        path.is_dir() and any(not x.name.startswith(".") for x in path.iterdir())
    )
    if holds_files and not RunFolder(path).folds():
        raise InputError(f"{path} holds something other than folds. Choose another --out.")


def _start_folds(
    job: Job, folders: Sequence[RunFolder], stored: Sequence[StoredData | None]
) -> dict[int, Plan]:
    """Give every fold its manifest before any is trained, so that they stay one partition."""
    parent = open_parent(job.request)
    job.examples_at_once(early_settings(job.request, parent))
    first = stored[0]
    folds = [(k, len(folders)) for k, data in enumerate(stored) if data is None]
    if first is not None and first.manifest is None:
        plans = [_plan_like(first, job.request, fold) for fold in folds]
    else:
        plans = _new_plans(job, parent, first, folds)
    by_number = {k: plan for (k, _), plan in zip(folds, plans, strict=True)}
    for k, plan in by_number.items():
        job.start(plan, folders[k], parent)
    return by_number


def _plan_like(first: StoredData, request: Request, fold: tuple[int, int]) -> Plan:
    """Another fold of a run that lists no examples. It is read and split as that run is."""
    data = first.spec.data
    data = dataclasses.replace(data, options=dataclasses.replace(data.options, fold=fold))
    spec = dataclasses.replace(first.spec, data=data)
    return stored_plan(request, dataclasses.replace(first, spec=spec))


def _new_plans(
    job: Job, parent: Run | None, first: StoredData | None, folds: Sequence[tuple[int, int]]
) -> list[Plan]:
    request = job.request
    dataset, learnt = load_data(request, parent, job.shows)
    metadata = dataset.metadata
    if metadata.divide is None:
        raise InputError("A generated data set has no folds.")
    if metadata.options.test_share is not None:
        raise InputError("With folds, each fold is the test split in turn. Leave out test_share.")
    options = metadata.options
    if first is not None:
        options = stored_plan(request, first).spec.data.options
        if metadata.fingerprint != first.spec.data.fingerprint:
            raise InputError(
                f"The data has changed since {first.path} was started. Choose another --out."
            )
    plans = []
    for fold in folds:
        part = metadata.divide(dataclasses.replace(options, fold=fold))
        part = dataclasses.replace(part, preprocessing=dataset.preprocessing)
        plans.append(new_plan(request, parent, with_metadata(part, source=metadata.source), learnt))
    return plans
