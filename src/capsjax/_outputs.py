"""The one way in which a command writes its outputs, so that it never replaces another's file.

Each kind of file shows who wrote it: a picture by a text chunk, a table by its header, an archive
by its arrays and an export by its first bytes.
"""

import collections
import csv
import dataclasses
import gzip
import io
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from capsjax._errors import InputError
from capsjax._files import write_atomically
from capsjax._text import csv_cell

_NIFTI_HEADER = 352  # Bytes.
# What a file that is no picture holds near its start.
_SIGNS = {
    "evaluate": (b"file,label,predicted,score ", b"file,dice ", b"file,true "),
    "predict": (b"capsjax predict", b"step,predicted class\n"),
    "export": (b'"format": "capsjax_export"', b"ML\xefR", b"\x08\x08\x12\x07capsjax"),
}


@dataclasses.dataclass(frozen=True)
class Outputs:
    """The files of one command.

    Attributes:
        command: Its name.
        unmarked: A run folder whose pictures were written before pictures had a mark.
    """

    command: str
    unmarked: Path | None = None

    def claim(self, *paths: Path) -> None:
        """Refuse any file that this command did not write. Call it before the work begins."""
        for path in paths:
            if (path.exists() or path.is_symlink()) and not self._is_own(path):
                raise InputError(
                    f"{path} exists, and is no {self.command} output. Move it away, or choose "
                    "another --out."
                )

    def write(self, path: Path, content: bytes) -> Path:
        """Write a file that is no picture."""
        self.claim(path)
        write_atomically(path, content)
        return path

    def picture(self, path: Path, image: Image.Image) -> Path:
        """Write a PNG file."""
        chunks = PngImagePlugin.PngInfo()
        content = io.BytesIO()
        chunks.add_text("capsjax", self._mark(image))
        image.save(content, "PNG", pnginfo=chunks)
        return self.write(path, content.getvalue())

    def table(self, path: Path, rows: Iterable[Sequence[Any]]) -> Path:
        """Write a CSV file."""
        text = io.StringIO()
        cells = ([csv_cell(str(cell)) for cell in row] for row in rows)
        csv.writer(text, lineterminator="\n").writerows(cells)
        return self.write(path, text.getvalue().encode())

    def _mark(self, image: Image.Image) -> str:
        # With the pixels' checksum, a mask that somebody has corrected becomes theirs.
        return f"{self.command} {zlib.crc32(image.tobytes()):08x}"

    def _is_own(self, path: Path) -> bool:
        if not path.is_file():
            return False
        if self.command == "embed":
            return zipfile.is_zipfile(path) and (zipfile.Path(path) / "poses.npy").exists()
        if path.name.endswith(".nii.gz"):
            return self._is_own_scan(path)
        try:
            with Image.open(path, formats=["PNG"]) as image:
                is_in_run = self.unmarked in path.absolute().parents
                return is_in_run or image.info.get("capsjax") == self._mark(image)
        except OSError:
            with path.open("rb") as file:
                start = file.read(1 << 20)
            return any(sign in start for sign in _SIGNS.get(self.command, ()))

    def _is_own_scan(self, path: Path) -> bool:
        try:
            content = gzip.decompress(path.read_bytes())
        except (OSError, EOFError, zlib.error):
            return False
        header, values = content[:_NIFTI_HEADER], content[_NIFTI_HEADER:]
        return f"capsjax {self.command} {zlib.crc32(values):08x}".encode() in header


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
