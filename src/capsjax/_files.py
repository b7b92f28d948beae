"""Writes files so that a kill or a full disk leaves the old ones whole."""

import contextlib
import json
import os
import re
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from capsjax._errors import InputError


def local_path(path: str | os.PathLike[str]) -> Path:
    """A path to write to. An address such as `gs://bucket` would become a folder `gs:`."""
    text = os.fspath(path)
    if re.match(r"[a-zA-Z][a-zA-Z0-9+]+:/", text):
        raise InputError(
            f"{text} is an address, and capsjax reads and writes only local folders. Choose a "
            "local or mounted one for --out, and copy it afterwards."
        )
    return Path(text).expanduser()


def read_bytes(path: Path) -> bytes:
    """A file's content. With no buffer, a small file takes fewer calls to the system."""
    with path.open("rb", buffering=0) as file:
        return file.read()


def cache_folder() -> Path:
    """Where downloads, compiled programs and a card's kernel are kept."""
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    root = Path(os.environ.get("XDG_CACHE_HOME") or usual).expanduser()
    return Path(os.environ.get("CAPSJAX_CACHE") or root / "capsjax")


@contextlib.contextmanager
def synced(path: Path, mode: str) -> Iterator[BinaryIO]:
    """Open a file whose content is on the disk after the block. An error names the file."""
    try:
        with path.open(mode) as file:
            yield file  # type: ignore[misc]
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file in one step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with synced(temporary, "wb") as file:
            file.write(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def json_bytes(value: object) -> bytes:
    """Readable JSON in UTF-8; the bytes of an undecodable file name become JSON escapes."""
    text = json.dumps(value, indent=2, ensure_ascii=False) + "\n"
    return text.encode(errors="backslashreplace")
