"""The files of a run folder, each written so that a kill leaves it readable."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from capsjax.training._checkpoints import Checkpoints

FORMAT_VERSION = 2

_CONFIG_KEYS = ("settings", "requested", "model", "data", "class_names", "preprocessing")


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file in one step."""
    temporary = path.with_name(f".{path.name}.tmp")
    with temporary.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


def json_bytes(value: Any) -> bytes:
    """Readable JSON in UTF-8; the bytes of an undecodable file name become JSON escapes."""
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode(
        errors="backslashreplace"
    )


class RunFolder:
    """A run folder. Nothing in it refers to its own location, so it can be moved."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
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
                raise ValueError(f"{self.path} is a file, not a run folder. Choose another --out.")
            if any(not entry.name.startswith(".") for entry in self.path.iterdir()):
                raise ValueError(f"{self.path} holds files but no run. Choose another --out.")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. The system releases the lock if this one dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise ValueError(
                f"Another process is training in {self.path}. Wait for it, or choose another --out."
            ) from None
        with lock:
            yield

    def read_config(self) -> dict[str, Any]:
        """The run's description, in the current format."""
        if not self.is_run():
            raise ValueError(f"{self.path} is not a run folder: it has no config.json.")
        config = _read_json(self._config)
        version = config.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ValueError(
                f"{self.path} has format version {version}, but this capsjax reads up to "
                f"{FORMAT_VERSION}. Upgrade capsjax."
            )
        damaged = f"{self._config} is damaged, or does not describe a capsjax run."
        if version not in (1, FORMAT_VERSION) or not all(key in config for key in _CONFIG_KEYS):
            raise ValueError(damaged)
        try:
            return _from_format_1(config) if version == 1 else config
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(damaged) from error

    def write_config(self, config: Mapping[str, Any]) -> None:
        """Start the run."""
        write_atomically(self._config, json_bytes({"format_version": FORMAT_VERSION, **config}))

    def read_result(self) -> dict[str, Any] | None:
        """The figures of a finished run."""
        return _read_json(self._result) if self._result.exists() else None

    def write_result(self, result: Mapping[str, Any]) -> None:
        """Finish the run."""
        write_atomically(self._result, json_bytes(result))

    def read_metrics(self) -> list[dict[str, Any]]:
        """The rows so far, without a last one that was cut short."""
        lines = self._metrics.read_bytes().split(b"\n")[:-1] if self._metrics.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise ValueError(f"{self._metrics} is damaged: {error}") from None

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        """Add a row; it is on the disk before any checkpoint that follows it."""
        with self._metrics.open("a") as file:
            file.write(json.dumps(row) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def rewind_metrics(self, step: int) -> None:
        """Drop the rows after `step`, which the resumed run will write again."""
        rows = (json.dumps(row) + "\n" for row in self.read_metrics() if row["step"] <= step)
        write_atomically(self._metrics, "".join(rows).encode())


def _from_format_1(config: dict[str, Any]) -> dict[str, Any]:
    """Spell out the options that format 1 lacks, with the values that its runs had."""
    if rule := config["model"].get("routing"):
        config["settings"]["capsule_rate_factor"] = 1.0
        if rule["name"] == "em":
            rule["options"]["damped"] = False
    return config | {"format_version": 2}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} is damaged: it must hold a JSON object.")
    return value
