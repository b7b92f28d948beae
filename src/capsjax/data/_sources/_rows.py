"""The rows of a table, as people and spreadsheets save it, and the files that its cells name."""

import collections
import csv
import filecmp
import functools
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Literal

from capsjax._errors import InputError
from capsjax._text import listed, read_text
from capsjax.data._found import split_within
from capsjax.data._images import find_images, is_example_name, normal_text, stem_of

Row = tuple[int, list[str]]  # The line number and the cells.

_FORMS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")
SAMPLE = 200
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
# While the delimiter is being found, a whole row of pixels can be one field.
_LONGEST_FIELD = 2**31 - 1


class NoLabelsError(InputError):
    """A table lists images and nothing else, as a competition's test set does."""


def read_rows(table: Path) -> tuple[list[Row], str]:
    """The non-empty rows, equally long, and the name of the encoding."""
    text, encoding = read_text(table)
    csv.field_size_limit(_LONGEST_FIELD)
    text = text.replace("\0", "").rstrip("\x1a")

    def parse(delimiter: str) -> Iterator[Row]:
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        try:
            for cells in reader:
                if any(cells := [cell.strip() for cell in cells]):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise InputError(f"{table}, line {reader.line_num}: {error}.") from None

    def score(delimiter: str) -> tuple[int, int, int]:
        """The rows in which it sets a path apart, those that it cuts alike, and its numbers."""
        rows = [cells for _, cells in itertools.islice(parse(delimiter), SAMPLE) if len(cells) > 1]
        widths = collections.Counter(map(len, rows)).values()
        paths = sum(any(map(is_example_name, cells)) for cells in rows)
        numbers = sum(bool(_NUMBER.fullmatch(cell)) for cells in rows[-1:] for cell in cells)
        return paths, max(widths, default=0), numbers

    # Spaces part the cells only if nothing else does.
    delimiter = max("\t,;|", key=score)
    if score(" ")[0] > 2 * score(delimiter)[0] or not score(delimiter)[1]:
        delimiter = " "
    rows = list(parse(delimiter))
    if delimiter == " ":  # A path may hold spaces itself.
        for _, cells in rows:
            end = next((k + 1 for k, cell in enumerate(cells) if is_example_name(cell)), 1)
            cells[:end] = [" ".join(cells[:end])] if end < len(cells) else cells[:end]
    if (width := max((len(cells) for _, cells in rows), default=0)) < 2:
        raise NoLabelsError(
            f"{table} needs rows with an image's path and a label, such as: cats/1.png,cat"
        )
    for _, cells in rows:
        cells += [""] * (width - len(cells))
    return rows, encoding


class Locator:
    """Finds the image that a cell names, by its path from the table or anywhere below it."""

    def __init__(self, table: Path) -> None:
        self._folder = table.parent
        self._split = split_within(table.stem)

    @functools.cached_property
    def images(self) -> list[Path]:
        """Every image beside and below the table."""
        return find_images(self._folder)

    @functools.cached_property
    def _by_name(self) -> dict[tuple[str, ...], list[Path]]:
        """Each image by every ending of its path, with and without its extension."""
        index = collections.defaultdict(list)
        for path in self.images:
            *folders, name = map(normal_text, path.relative_to(self._folder).parts)
            for start, last in itertools.product(
                range(len(folders) + 1), (name, normal_text(stem_of(path)))
            ):
                index[*folders[start:], last].append(path)
        return index

    @functools.cached_property
    def _by_number(self) -> dict[str, list[Path]]:
        index = collections.defaultdict(list)
        for path in self.images:
            if path.stem.isdecimal():
                index[path.stem.lstrip("0")].append(path)
        return index

    def candidates(self, cell: str) -> list[Path]:
        """The files that a cell may mean. A spreadsheet drops the leading zeros of an id."""
        found = self.exact_candidates(cell)
        return found if found or not cell.isdecimal() else self._by_number.get(cell.lstrip("0"), [])

    def exact_candidates(self, cell: str) -> list[Path]:
        """The files whose paths end as a cell is spelt."""
        if is_example_name(cell):
            for spelling in (cell, cell.replace("\\", "/")):
                for text in (spelling, *(unicodedata.normalize(form, spelling) for form in _FORMS)):
                    if (path := self._folder / text).is_file():
                        return [path]
        return self._by_name.get(PurePosixPath(normal_text(cell).replace("\\", "/")).parts, [])

    def locate(self, cell: str, split: str | None, where: str) -> Path:
        """The one file that a cell means. Of several, it is the one in its split's folder."""
        if not (paths := self.candidates(cell)):
            raise InputError(f"{where}: there is no file {self._folder / cell}.")
        if len(paths) > 1:
            split = split or self._split
            paths = [
                x
                for x in paths
                if split and split in map(split_within, x.relative_to(self._folder).parts[:-1])
            ] or paths
        if not all(filecmp.cmp(paths[0], other, shallow=False) for other in paths[1:]):
            raise InputError(
                f"{where}: {cell!r} could be any of {listed(paths)}. Write more of its path, or "
                "move the table into the folder that it describes."
            )
        return paths[0]
