"""Runs a part of the check in a process of its own, so that a crash or a hang harms nothing."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_CALL = """
import importlib, json, pathlib, sys
module, name, arguments, out = sys.argv[1:]
try:
    found = getattr(importlib.import_module(module), name)(*json.loads(arguments))
except Exception as error:
    pathlib.Path(out).write_text(f"{type(error).__name__}: {error}")
    raise
pathlib.Path(out).write_text(json.dumps(found))
"""


class PartError(Exception):
    """A part gave no result. The message says why, and holds no path."""


def for_table(text: str) -> str:
    """A message's first line, with only the last name of any path, so that it can be shared."""
    return re.sub(r"\S*/|\|", "", text.partition("\n")[0])[:200]


def run_within(command: list[str], seconds: float, environment: Mapping[str, str]) -> None:
    """Run a command, whose output goes to standard error. Whatever it starts ends with it."""
    process = subprocess.Popen(
        command, env={**os.environ, **environment}, stdout=2, start_new_session=True
    )
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        raise PartError(f"it took more than {seconds:.0f} s") from None
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if status:
        raise PartError(f"it crashed with signal {-status}" if status < 0 else "it raised an error")


def in_own_process(function: str, *args: Any, seconds: float, **environment: str) -> Any:
    """Call `module:name`, whose arguments and result are JSON."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "result.json")
        command = [sys.executable, "-c", _CALL, *function.split(":"), json.dumps(args), str(out)]
        try:
            run_within(command, seconds, environment)
        except PartError as error:
            raise PartError(for_table(out.read_text()) if out.exists() else error) from None
        return json.loads(out.read_text())
