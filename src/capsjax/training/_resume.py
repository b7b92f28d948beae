"""A stored run's spec, data and network, if a request is for that run. It reads no preset."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

from capsjax import _devices as devices
from capsjax._errors import InputError
from capsjax._runs import RunFolder, RunNetwork, StoredData
from capsjax._spec import (
    DATA_SETTINGS,
    SPLIT_SETTINGS,
    Code,
    Request,
    RunSpec,
    describe_rule,
    differences,
)
from capsjax.data import Dataset
from capsjax.data._dataset import entries_of
from capsjax.data._listing import SPLITS
from capsjax.data._manifest import ChangedError, Manifest
from capsjax.training._plan import Plan
from capsjax.training._probe import probe


def read_stored(folder: RunFolder) -> StoredData | None:
    """What the first host finds in a run folder; None if no run has been started there."""

    def read() -> StoredData | None:
        folder.check_usable()
        if not folder.is_run():
            return None
        spec = folder.read_spec()
        return StoredData(folder.path, spec, folder.read_manifest(spec))

    return devices.share(devices.on_first_host(read))


def stored_plan(request: Request, stored: StoredData) -> Plan:
    """Refuse to continue a run with other settings, code or data."""
    spec, code = stored.spec, request.code
    _refuse(_changed_code(spec, code) + _changed_settings(spec, request), stored.path)
    try:
        dataset = _dataset(request, stored)
    except ChangedError as error:
        change = f"the data differs from the {spec.data.name or 'arrays'} it had: {error}"
        _refuse([change], stored.path)
    if "epochs" in request.given and request.given["epochs"] != spec.requested.get("epochs"):
        steps = math.ceil(request.given["epochs"] * len(dataset.train) / spec.settings.batch_size)
        _refuse(differences(spec.settings, {"steps": steps}), stored.path)
    network = RunNetwork(spec, code, stored.path)
    network.check_code()
    found = probe(spec, network, code, dataset)
    changed = [
        name for name, x in found.items() if not math.isclose(x, spec.own[name], rel_tol=0.01)
    ]
    _refuse([f"its {name}= acted otherwise than this one" for name in changed], stored.path)

    place = dataset.metadata.source.place
    manifest = stored.manifest or Manifest.of(dataset)
    if stored.manifest and spec.data.place.data and place.data and place != manifest.place:
        moved = dataclasses.replace(manifest, place=place)
        with contextlib.suppress(OSError):  # The folder may be read-only.
            devices.on_first_host(lambda: RunFolder(stored.path).write_manifest(moved))
    return Plan(spec, dataset, network, manifest)


def _refuse(changes: Sequence[str], path: Path) -> None:
    if not changes:
        return
    advice = "Repeat its command to continue it, or choose another --out."
    if any(change.startswith("steps ") for change in changes):
        advice += f" To train it for longer, add --init-from {path} too."
    raise InputError(f"{path} holds another run: {'; '.join(changes)}. {advice}")


def _changed_code(spec: RunSpec, code: Code) -> list[str]:
    """The parts that are a user's own in one run and not in the other."""
    has_own_rule = code.routing is not None and describe_rule(code.routing).name is None
    parts = {
        "model": (spec.model.network is None, code.model is not None),
        "routing": (spec.model.has_own_rule, has_own_rule),
        "optimizer": ("optimizer" in spec.own, code.optimizer is not None),
        "loss": ("loss" in spec.own, code.loss is not None),
    }
    return [
        f"it needs the {name}= that it was trained with, since a run stores no code"
        if was_own
        else f"it was trained without {name}="
        for name, (was_own, is_own) in parts.items()
        if was_own != is_own
    ]


def _changed_settings(spec: RunSpec, request: Request) -> list[str]:
    stored = vars(spec.settings) | {x: getattr(spec.data.options, x) for x in DATA_SETTINGS}
    stored |= {"image_size": spec.preprocessing.size, "scale_each": spec.preprocessing.scale_each}
    stored |= {"task": spec.targets.task, **spec.requested}
    given = dict(request.given)
    missing = set(spec.required).difference(given)
    if given.keys() & {"steps", "epochs"}:  # One may stand for the other.
        missing -= {"steps", "epochs"}
        given.pop("epochs", None)
    if isinstance(request.source.data, Dataset):  # It brings its own.
        missing -= set(DATA_SETTINGS)
    left_out = [f"{name} is {stored[name]} there and not given here" for name in sorted(missing)]
    return differences(stored, given) + left_out


def _dataset(request: Request, stored: StoredData) -> Dataset:
    source, spec = request.source, stored.spec
    if source.data is None and "init_from" not in request.given:
        source = dataclasses.replace(source, data="sample")
    if not isinstance(source.data, Dataset):
        return stored.open(stored.source(source))
    dataset = source.data
    metadata = source.data.metadata
    if metadata.fingerprint != spec.data.fingerprint and not spec.data.migrated_from:
        raise ChangedError("its images or targets are others")
    asked = {x: getattr(metadata.options, x) for x in DATA_SETTINGS}
    asked = {name: x for name, x in asked.items() if x is not None or name in SPLIT_SETTINGS}
    asked["holdout"] = asked["holdout"] or spec.data.options.holdout
    options = vars(spec.data.options) | {"image_size": spec.preprocessing.size}
    _refuse(differences(options, asked), stored.path)
    return dataset if _is_as_stored(dataset, stored) else stored.open(metadata.source)


def _is_as_stored(dataset: Dataset, stored: StoredData) -> bool:
    if stored.manifest is None or vars(dataset.preprocessing) != vars(stored.spec.preprocessing):
        return False
    return all(
        [x.identity for x in entries_of(getattr(dataset, name))]
        == [x.identity for x in stored.manifest.splits[name]]
        for name in SPLITS
    )
