"""Zip files, which are unpacked into the cache."""

import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from capsjax._errors import InputError
from capsjax._files import cache_folder


def is_archive(spec: object) -> bool:
    """Whether some data is a zip file."""
    path = Path(spec).expanduser() if isinstance(spec, str | os.PathLike) else Path()
    return path.suffix.lower() == ".zip" and path.is_file()


def root_of(spec: str | os.PathLike[str]) -> Path:
    """The folder that the files of a folder, archive, table or pattern count from."""
    path = Path(spec).expanduser()
    if is_archive(path):
        return _unpacked(path)
    return next((x for x in (path, *path.parents) if x.is_dir()), Path())


@contextlib.contextmanager
def removed_if_refused(spec: object) -> Iterator[None]:
    """Leave nothing in the cache of an archive that is unpacked in the block, and then refused."""
    folder = _place(Path(str(spec)).expanduser()) if is_archive(spec) else None
    is_new = folder is not None and not folder.is_dir()
    try:
        yield
    except InputError:
        if folder is not None and is_new:
            shutil.rmtree(folder, ignore_errors=True)
        raise


def _place(archive: Path) -> Path:
    status = archive.stat()
    return (
        cache_folder() / "unpacked" / _digest(archive.resolve(), status.st_ctime_ns, status.st_size)
    )


@functools.cache
def _digest(archive: Path, *version: int) -> str:
    with archive.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _unpacked(archive: Path) -> Path:
    folder = _place(archive)
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        with (
            zipfile.ZipFile(archive) as packed,
            tempfile.TemporaryDirectory(dir=folder.parent) as scratch,
        ):
            size = sum(x.file_size for x in packed.infolist())
            free = shutil.disk_usage(scratch).free
            if size > free:
                raise InputError(
                    f"{archive} unpacks to {size / 1e9:.1f} GB, but {folder.parent} has "
                    f"{free / 1e9:.1f} GB free. Set CAPSJAX_CACHE to another folder."
                )
            whole = Path(scratch, "whole")
            packed.extractall(whole)
            if not folder.is_dir():  # Another process may have been quicker.
                whole.rename(folder)
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        raise InputError(f"Cannot unpack {archive}: {error}.") from None
    return folder
