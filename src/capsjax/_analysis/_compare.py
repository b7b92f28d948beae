"""Several runs side by side."""

import dataclasses
import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

from capsjax import _pictures as pictures
from capsjax._errors import InputError
from capsjax._files import local_path
from capsjax._outputs import Outputs
from capsjax._runs import Run, RunFolder, RunLike, open_folder
from capsjax._spec import RunSpec, flattened
from capsjax.data._manifest import Manifest


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """What `compare` found. Each list has one entry per run, and None where a run has none.

    Attributes:
        runs: The run folders.
        settings: The settings that differ, by name.
        metrics: The figures of `result.json`, by name.
        notes: Why the figures may not be comparable.
        picture: The file with the curves, if it was written.
    """

    runs: Sequence[Path]
    settings: dict[str, list[Any]]
    metrics: dict[str, list[Any]]
    notes: Sequence[str]
    picture: Path | None


def compare(runs: Sequence[RunLike], *, out: str | os.PathLike[str] | None = None) -> Comparison:
    """List the settings in which runs differ, and their figures. It needs no model's code.

    Args:
        runs: Runs or their folders, finished or not.
        out: A PNG file for their curves, laid over each other. By default nothing is written.
    """
    if isinstance(runs, Run | str | os.PathLike) or not runs:
        raise InputError("Give a list of the runs to compare.")
    folders: list[RunFolder] = [open_folder(x.path if isinstance(x, Run) else x) for x in runs]
    specs = [folder.read_spec() for folder in folders]
    results = [folder.read_result() or {} for folder in folders]
    settings = _columns([*map(_described, specs)])
    metrics = _columns([{k: v for k, v in x.items() if type(v) in (int, float)} for x in results])
    notes = [f"{x.path} has not finished." for x, y in zip(folders, results, strict=True) if not y]
    for folder, result in zip(folders, results, strict=True):
        notes += [f"{folder.path}: {warning}" for warning in result.get("leaks", ())]
    manifests = filter(None, map(RunFolder.read_manifest, folders, specs))
    if len({*map(_held_out_from, specs)}) > 1 or len({*map(_held_out, manifests)}) > 1:
        notes.append("The runs' data or splits differ: they were measured on different examples.")
    picture = None
    if out is not None:
        curves = pictures.plot_curves(
            {str(x.path): x.read_metrics() for x in folders}, specs[0].task().metric
        )
        picture = Outputs().picture(local_path(out), curves)
    return Comparison(
        runs=[folder.path for folder in folders],
        settings={k: row for k, row in settings.items() if any(x != row[0] for x in row)},
        metrics=metrics,
        notes=notes,
        picture=picture,
    )


def _held_out_from(spec: RunSpec) -> Hashable:
    options = spec.data.options
    return spec.data.fingerprint, options.fold, options.validation_share, options.test_share


def _held_out(manifest: Manifest) -> Hashable:
    splits = (manifest.splits[name] for name in ("validation", "test"))
    return tuple(frozenset(entry.identity for entry in entries) for entries in splits)


def _described(spec: RunSpec) -> dict[str, Any]:
    rule = spec.model.routing
    return flattened(
        {"data": spec.data.name or "arrays", "model": spec.model.class_name}
        | vars(spec.settings)
        | {"image_size": spec.preprocessing.size}
        | {f"routing.{name}": x for name, x in (rule.options if rule else {}).items()}
        | {f"own {name}": x for name, x in spec.own.items()}
    )


def _columns(records: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name) for record in records] for name in names}
