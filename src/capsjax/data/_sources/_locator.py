"""The files that a table's cells name."""

import collections
import filecmp
import functools
import itertools
import os
import unicodedata
from pathlib import Path, PurePosixPath
from typing import Literal

from capsjax._errors import InputError
from capsjax._text import listed, normal_text
from capsjax.data._listing import fold_within, split_within
from capsjax.data._readers import stem_of
from capsjax.data._sources._files import find_examples, is_example_name

# A table in such a folder describes the folders beside that.
TABLE_FOLDERS = ("meta", "metadata", "annotations", "labels", "csv", "lists", "splits")
_FORMS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")


class Locator:
    """Finds a file by its path from the table, or by any ending of its path."""

    def __init__(self, table: Path) -> None:
        self._table = table
        self._folder = table.parent
        is_aside = table.absolute().parent.name.lower() in TABLE_FOLDERS
        self._root = Path(os.path.normpath(table.parent / "..")) if is_aside else table.parent

    @functools.cached_property
    def _by_name(self) -> dict[tuple[str, ...], list[Path]]:
        """Each file by every ending of its path, with and without its extension and its zeros."""
        index = collections.defaultdict(list)
        for path in find_examples(self._root)[0]:
            *folders, name = map(normal_text, path.relative_to(self._root).parts)
            stem = normal_text(stem_of(path))
            for start, last in itertools.product(range(len(folders) + 1), (name, stem)):
                index[*folders[start:], last].append(path)
            if stem.isdecimal():  # A spreadsheet drops the leading zeros of an id.
                index["", stem.lstrip("0")].append(path)
        return index

    @functools.cached_property
    def _by_lower_name(self) -> dict[tuple[str, ...], list[Path]]:
        """The same in lower case, since a table from Windows need not keep the case."""
        index = collections.defaultdict[tuple[str, ...], list[Path]](list)
        for parts, paths in self._by_name.items():
            index[tuple(map(str.lower, parts))] += paths
        return index

    def candidates(self, cell: str, *, exactly: bool = False) -> list[Path]:
        """The files that a cell may mean."""
        if is_example_name(cell):
            for spelling in dict.fromkeys((cell, cell.replace("\\", "/"))):
                for form in (None, *_FORMS):
                    text = unicodedata.normalize(form, spelling) if form else spelling
                    if (path := self._folder / text).is_file():
                        return [path]
        parts = PurePosixPath(normal_text(cell).replace("\\", "/")).parts
        found = self._by_name.get(parts, [])
        if not found and is_example_name(cell):
            found = self._by_lower_name.get(tuple(map(str.lower, parts))) or self._moved(parts)
        if found or exactly or not cell.isdecimal():
            return found
        return self._by_name.get(("", cell.lstrip("0")), [])

    def locate(self, cell: str, part: str | None, where: str) -> Path:
        """The one file that a cell means. Of several, it is the one in its split or its fold."""
        paths = self.candidates(cell)
        if not paths and not is_example_name(cell):
            raise InputError(f"{where}: {cell!r} is not the path or the name of a file.")
        if not paths:
            raise InputError(f"{where}: there is no file {self._folder / cell}.")
        if len(paths) > 1 and (part := part or split_within(self._table.stem)):
            paths = [x for x in paths if part in self._parts_of(x)] or paths
        if not all(filecmp.cmp(paths[0], other, shallow=False) for other in paths[1:]):
            raise InputError(
                f"{where}: {cell!r} could be any of {listed(paths)}. Write more of its path, or "
                "move the table into the folder that it describes."
            )
        return paths[0]

    def _moved(self, parts: tuple[str, ...]) -> list[Path]:
        """The file of a path that starts above the data's folder, perhaps on another machine."""
        from_parent = Path(os.path.normpath(self._root.joinpath("..", *parts)))
        tails = [self._root.joinpath(*parts[start:]) for start in range(1, len(parts))]
        return [path for path in (from_parent, *tails) if path.is_file()][:1]

    def _parts_of(self, path: Path) -> list[str | None]:
        folders = path.relative_to(self._root).parts[:-1]
        return [split_within(x) or fold_within(x) for x in folders]
