"""The one way in which a command writes its outputs, so that it never replaces another's file.

A list of checksums says which files are ours and untouched. There is one in the cache, and one in
each run folder, which moves with it.
"""

import collections
import contextlib
import csv
import hashlib
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from PIL import Image

from capsjax._errors import InputError
from capsjax._files import cache_folder, write_atomically
from capsjax._text import csv_cell, warn

_LIST = ".outputs"


class Outputs:
    """The files of one command.

    Args:
        run: The folder of the run that it works on, if there is one.
        is_older: Whether that may hold outputs from before the list, which are then set aside.
    """

    def __init__(self, run: Path | None = None, *, is_older: bool = False) -> None:
        self._lists = [folder / _LIST for folder in (run, cache_folder()) if folder]
        self._older = run.absolute() if run and is_older else None
        self._ours = set[str]()

    def claim(self, *paths: Path) -> None:
        """Refuse any file that is not as capsjax wrote it. Call it before the work begins."""
        for path in paths:
            if not (path.exists() or path.is_symlink()) or self._is_own(path):
                continue
            aside = path.with_name(f"earlier-{path.name}")
            if self._older not in path.absolute().parents or aside.exists():
                raise InputError(
                    f"{path} exists, and capsjax did not write it or it has been edited. Move it "
                    "away, or choose another --out."
                )
            path.rename(aside)
            warn(f"{path} may have been edited, so it is kept as {aside.name}.")

    def write(self, path: Path, content: bytes) -> Path:
        """Write a file. It is listed first, so that a kill or another process finds it listed."""
        self.claim(path)
        line = _line(path, hashlib.sha256(content))
        for checksums in self._lists if line not in self._ours else ():
            with contextlib.suppress(OSError):  # Either folder may be read-only.
                checksums.parent.mkdir(parents=True, exist_ok=True)
                with checksums.open("a") as file:
                    file.write(f"{line}\n")
        self._ours.add(line)
        write_atomically(path, content)
        return path

    def picture(self, path: Path, image: Image.Image) -> Path:
        """Write a PNG file."""
        content = io.BytesIO()
        image.save(content, "PNG")
        return self.write(path, content.getvalue())

    def table(self, path: Path, rows: Iterable[Sequence[object]]) -> Path:
        """Write a CSV file."""
        text = io.StringIO()
        cells = ([csv_cell(str(cell)) for cell in row] for row in rows)
        csv.writer(text, lineterminator="\n").writerows(cells)
        return self.write(path, text.getvalue().encode())

    def _is_own(self, path: Path) -> bool:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            line = _line(path, hashlib.file_digest(file, "sha256"))
        for checksums in self._lists if line not in self._ours else ():
            with contextlib.suppress(OSError):
                self._ours.update(checksums.read_text(errors="replace").split())
        return line in self._ours


def _line(path: Path, digest: "hashlib._Hash") -> str:
    """A checksum of a file's content and name. A copy that somebody has renamed is theirs."""
    digest.update(os.fsencode(path.name))
    return digest.hexdigest()[:32]


def distinct_names(names: Sequence[str]) -> Iterator[str]:
    """Number the names that a file system could take for the same, until all differ."""
    counts = collections.Counter(name.casefold() for name in names)
    taken = set(counts)
    for number, name in enumerate(names, 1):
        if counts[name.casefold()] > 1:
            while name.casefold() in taken:
                name = f"{name}-{number}"
            taken.add(name.casefold())
        yield name
