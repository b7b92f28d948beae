"""The files of a run folder, each written so that a kill leaves it readable."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import filelock

from capsjax._checks import InputError
from capsjax._runs._checkpoints import Checkpoints
from capsjax._runs._files import json_bytes, local_path, synced, write_atomically
from capsjax._runs._migrations import migrate_config
from capsjax._text import warn

FORMAT_VERSION = 3

_CONFIG_KEYS = {"settings", "requested", "model", "data", "class_names", "preprocessing"}
_RESULT_KEYS = {"preset", "data", "test_examples", "best_step", "steps", "parameters"}


class RunFolder:
    """A run folder. Nothing in it refers to its own location, so it can be moved."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_path(path)
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self._config = self.path / "config.json"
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
            if any(not entry.name.startswith(".") for entry in self.path.iterdir()):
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

    def read_config(self) -> dict[str, Any]:
        """The run's description, in the current format."""
        if not self.is_run():
            folds = " Name one of its folds." if (self.path / "fold-1").is_dir() else ""
            raise InputError(f"{self.path} is not a run folder: it has no config.json.{folds}")
        config = _parsed(self._config.read_bytes())
        version = config.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {version}, but this capsjax reads up to "
                f"{FORMAT_VERSION}. Upgrade capsjax."
            )
        damaged = f"{self._config} is damaged, or does not describe a capsjax run."
        if version not in range(1, FORMAT_VERSION + 1) or not config.keys() >= _CONFIG_KEYS:
            raise InputError(damaged)
        try:
            config = migrate_config(config)
            self.checkpoints.select_by = config["settings"]["select_by"]
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(damaged) from error
        return config

    def write_config(self, config: Mapping[str, Any]) -> None:
        """Start the run."""
        write_atomically(self._config, json_bytes({"format_version": FORMAT_VERSION, **config}))

    def read_result(self) -> dict[str, Any] | None:
        """The figures of a finished run; None too if they are damaged, since they can be redone."""
        if not self._result.exists():
            return None
        result = _parsed(self._result.read_bytes())
        if result.keys() >= _RESULT_KEYS and result.keys() & {"test_accuracy", "test_dice"}:
            return result
        warn(f"{self._result} is damaged. Repeating the train command writes it again.")
        return None

    def write_result(self, result: Mapping[str, Any] | None) -> None:
        """Finish the run, or with None reopen it."""
        if result is None:
            self._result.unlink(missing_ok=True)
        else:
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


def _parsed(content: bytes) -> dict[str, Any]:
    """A JSON object; empty if the content is anything else."""
    try:
        value = json.loads(content)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
