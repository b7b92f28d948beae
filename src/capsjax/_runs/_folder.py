"""The files of a run folder, each written so that a kill leaves it readable."""

import contextlib
import dataclasses
import itertools
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from capsjax._errors import InputError
from capsjax._files import json_bytes, local_path, synced, write_atomically
from capsjax._runs._checkpoints import Checkpoints
from capsjax._runs._migrations import has_manifest, migrate_config
from capsjax._runs._pretrained import is_pretrained
from capsjax._spec import RunSpec, from_json
from capsjax._tasks import TASKS
from capsjax._text import warn
from capsjax.data._dataset import Entry
from capsjax.data._listing import SPLITS
from capsjax.data._manifest import Manifest

FORMAT_VERSION = 6

_RESULT_KEYS = {"preset", "data", "test_examples", "best_step", "steps", "parameters"}


class RunFolder:
    """A run folder. Nothing in it refers to its own location, so it can be moved."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_path(path)
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self._config = self.path / "config.json"
        self._manifest = self.path / "manifest.json"
        self._metrics = self.path / "metrics.jsonl"
        self._result = self.path / "result.json"

    def is_run(self) -> bool:
        """Whether a run was started here."""
        return self._config.is_file()

    def check_usable(self) -> None:
        """Refuse a place that holds anything but a run."""
        if self.path.exists() and not self.is_run():
            if not self.path.is_dir():
                raise InputError(f"{self.path} is a file, not a run folder. Choose another --out.")
            names = {entry.name for entry in self.path.iterdir() if not entry.name.startswith(".")}
            if (self.path / ".lock").exists():  # A start may have been cut short.
                names.discard(self._manifest.name)
            if names:
                raise InputError(f"{self.path} holds files but no run. Choose another --out.")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. The system releases the lock if this one dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another process is training in {self.path}. Wait for it, or choose another --out."
            ) from None
        with lock:
            yield

    def read_spec(self) -> RunSpec:
        """The run's description."""
        if not self.is_run():
            folds = " Name one of its folds." if self.folds() else ""
            raise InputError(f"{self.path} is not a run folder: it has no config.json.{folds}")
        config = _parsed(self._config.read_bytes())
        version = config.pop("format_version", None)
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {version}, but this capsjax reads up to "
                f"{FORMAT_VERSION}. Upgrade capsjax."
            )
        with _reading(self._config):
            if version in range(1, FORMAT_VERSION):
                config = migrate_config(config, version)
            spec = from_json(RunSpec, config)
        self.checkpoints.rank = spec.task().rank
        return spec

    def folds(self) -> list[Path]:
        """The runs of a cross-validation that this folder holds."""
        paths = (self.path / f"fold-{number}" for number in itertools.count(1))
        return [] if self.is_run() else list(itertools.takewhile(Path.is_dir, paths))

    def start(self, spec: RunSpec, manifest: Manifest) -> None:
        """Make this a run. It is none until its `config.json` is there."""
        self.write_manifest(manifest)
        config = {"format_version": FORMAT_VERSION, **dataclasses.asdict(spec)}
        write_atomically(self._config, json_bytes(config))

    def read_manifest(self, spec: RunSpec) -> Manifest | None:
        """The list of the run's examples, if it has one."""
        if not has_manifest(spec) or is_pretrained(self.path):
            return None
        with _reading(self._manifest):
            fields = json.loads(self._manifest.read_bytes())
            if fields.pop("checksum", None) not in (_checksum(fields), None):
                raise ValueError("its checksum differs")
            if any(fields[key].keys() != set(SPLITS) for key in ("splits", "origins", "checksums")):
                raise ValueError("it lacks a split")
            splits = {name: [*map(_entry, rows)] for name, rows in fields["splits"].items()}
            return dataclasses.replace(from_json(Manifest, fields | {"splits": {}}), splits=splits)

    def write_manifest(self, manifest: Manifest) -> None:
        """Store the list, and where this folder is."""
        fields = vars(manifest) | {"seen_from": str(self.path.absolute())}
        write_atomically(
            self._manifest, json.dumps(fields | {"checksum": _checksum(fields)}).encode()
        )

    def read_result(self) -> dict[str, Any] | None:
        """The figures of a finished run; None too if they are damaged, since they can be redone."""
        if not self._result.exists():
            return None
        result = _parsed(self._result.read_bytes())
        if result.keys() >= _RESULT_KEYS and _has_figures(result):
            return result
        warn(f"{self._result} is damaged. Repeating the train command writes it again.")
        return None

    def write_result(self, result: Mapping[str, Any]) -> None:
        """Finish the run."""
        write_atomically(self._result, json_bytes(result))

    def read_metrics(self) -> list[dict[str, Any]]:
        """The rows so far, without any that are damaged or cut short."""
        content = self._metrics.read_bytes() if self._metrics.exists() else b""
        lines = [line for line in content.split(b"\n")[:-1] if line.strip()]
        rows = [
            row
            for row in (_parsed(line.strip(b"\0")) for line in lines)
            if row.keys() >= {"step", "loss"} and all(type(x) in (int, float) for x in row.values())
        ]
        if len(rows) < len(lines):
            warn(
                f"{self._metrics} has {len(lines) - len(rows)} damaged line(s), which are skipped."
            )
        return rows

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        """Add a row; it is on the disk before any checkpoint that follows it."""
        with synced(self._metrics, "ab") as file:
            file.write(f"{json.dumps(row)}\n".encode())

    def rewind_metrics(self, step: int) -> None:
        """Drop the rows after `step`, which the resumed run will write again."""
        rows = (json.dumps(row) + "\n" for row in self.read_metrics() if row["step"] <= step)
        write_atomically(self._metrics, "".join(rows).encode())


def _checksum(fields: Mapping[str, Any]) -> int:
    """A manifest's checksum. It leaves out the locations, which a user may mend by hand."""
    kept = {name: x for name, x in fields.items() if name not in ("place", "seen_from")}
    return zlib.crc32(json.dumps(kept, sort_keys=True).encode())


def _entry(fields: list[Any]) -> Entry:
    entry = Entry(*fields)
    if (type(entry.part), type(entry.row), type(entry.identity)) != (str, int, str):
        raise ValueError(f"an example is {fields}")
    return entry._replace(target=tuple(entry.target), channels=tuple(entry.channels))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError, ValueError, FileNotFoundError) as error:
        raise InputError(
            f"{path} is damaged, or does not describe a capsjax run ({error!r})."
        ) from error


def _has_figures(result: Mapping[str, Any]) -> bool:
    split = "test" if result["test_examples"] else "validation"
    names = [f"{split}_{task.metric}" for task in TASKS.values()]
    return any(
        type(result.get(x)) in (int, float) or x in result.get("undefined", ()) for x in names
    )


def _parsed(content: bytes) -> dict[str, Any]:
    """A JSON object; empty if the content is anything else."""
    try:
        value = json.loads(content)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
