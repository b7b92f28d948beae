"""A table's cells and numbers, as people and spreadsheets save them."""

import collections
import csv
import dataclasses
import functools
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from capsjax._errors import InputError
from capsjax._text import read_text

SAMPLE = 50  # The rows that tell how a table is written.
TIME_HEADING = re.compile(r"(t|(\w+[ _])?time\w*|date|step|sample|frame|sec\w*)( ?[(\[].*)?", re.I)
INDEX_HEADING = re.compile(r"(\w+[ _-])?(id|index|idx)|unnamed.*", re.I)

_GAPS = frozenset(["", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "?", "-", "\\n"])
_PLAIN_SIGNS = str.maketrans("\u2212\u2013", "--", "'\u2019\u00a0\u202f\u2009$€£¥%")
_NUMBER = re.compile(r"[+-]?(\d{1,3}([., ]\d{3})+([.,]\d*)?|\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.I)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # Or three decimals.
_FILE_ENDING = re.compile(r".\.[a-z][a-z0-9]{1,4}$", re.I)
# While the delimiter is being found, a whole row of pixels can be one field.
_LONGEST_FIELD = 2**31 - 1


class ColumnError(InputError):
    """An option names a column that the data lacks."""


def _plain(cell: str) -> str:
    """A number without its currency, and with accountants' negatives as everybody's."""
    cell = unicodedata.normalize("NFKC", cell.translate(_PLAIN_SIGNS)).strip()
    return re.sub(r"^\((.*)\)$|^(.*\d)-$", r"-\1\2", cell) if cell.endswith((")", "-")) else cell


def is_number(cell: str) -> bool:
    """Whether a cell is a number in any usual spelling."""
    return bool(_NUMBER.fullmatch(_plain(cell)))


def is_gap(cell: str) -> bool:
    """Whether a cell among numbers stands for a missing one."""
    return cell.lower() in _GAPS


@dataclasses.dataclass(frozen=True)
class Table:
    """A text file's rows, with the line that each is on."""

    path: Path
    rows: list[list[str]]
    lines: list[int]
    delimiter: str
    encoding: str
    headings: Sequence[str] = ()
    titles: int = 0  # The lines that are neither rows nor the header.

    def headed(self, is_row: Callable[[list[str]], bool]) -> Self:
        """The table from its first row on, with equally long rows. The header lies above that."""
        kept = [k for k, cells in enumerate(self.rows) if not _is_comment(cells)]
        first = next((k for k in kept if is_row(self.rows[k])), None)
        if first is None:
            raise InputError(f"{self.path} has no rows of examples.")
        least = min(2, _filled(self.rows[first]))
        above = [x for x in self.rows[:first][::-1] if _filled(x) >= least]
        header = max(above, key=lambda x: len({*x} - {""}), default=[])  # Not a row of units.
        kept = [k for k in kept if k >= first and self.rows[k] != header]
        rows = [self.rows[k] for k in kept]
        if all(len(x) == len(header) + 1 and x[-1] for x in rows) and header:
            header = ["", *header]  # R gives its row names no heading.
        width = max(len(header), *map(len, rows))
        for cells in rows:
            cells += [""] * (width - len(cells))
        headings = [x.lstrip("# ").strip("'") for x in header] + [""] * (width - len(header))
        titles = self.titles + len(self.rows) - len(rows) - bool(header)
        lines = [self.lines[k] for k in kept]
        return dataclasses.replace(self, rows=rows, lines=lines, headings=headings, titles=titles)

    @property
    def has_names(self) -> bool:
        """Whether any heading is more than a number."""
        return not all(map(is_number, filter(None, self.headings)))

    def where(self, row: int) -> str:
        """A row, for a message."""
        return f"{self.path}, line {self.lines[row]}"

    def name(self, column: int) -> str:
        """A column's heading, or else its number."""
        heading = self.headings[column]
        return heading if heading and self.headings.index(heading) == column else str(column + 1)

    def find(self, name: str) -> int:
        """The column that an option names."""
        for form in (str, str.casefold):
            headings = [*map(form, self.headings)]
            if form(name.strip()) in headings:
                return headings.index(form(name.strip()))
        if name.isdecimal() and 1 <= int(name) <= len(self.headings):
            return int(name) - 1
        known = ", ".join(filter(None, self.headings[:40])) or f"1 to {len(self.headings)}"
        raise ColumnError(f"{self.path} has no column {name!r}. Its columns are: {known}.")

    def column(self, column: int) -> list[str]:
        """A column's cells."""
        return [cells[column] for cells in self.rows]

    def filled_columns(self) -> list[int]:
        """The columns that hold anything."""
        return [k for k in range(len(self.headings)) if any(cells[k] for cells in self.rows)]

    def is_numeric(self, column: int) -> bool:
        """Whether a column holds numbers, though some may be missing or mistyped."""
        cells = [x[column] for x in self.rows[:5] if not is_gap(x[column])]
        return 2 * sum(map(is_number, cells)) >= len(cells)

    def counts_rows(self, column: int) -> bool:
        """Whether a column is the first of several, and only numbers the rows."""
        if column or len(self.headings) < 2 or len(self.rows) < 3:
            return False
        cells = self.column(column)
        if not all(map(is_number, cells)):
            return False
        values = np.sort(self.numbers([column])[:, 0])
        return bool(values[0] % 1 == 0 and (np.diff(values) == 1).all())

    def numbers(self, columns: Sequence[int], dtype: DTypeLike = float) -> np.ndarray:
        """Some columns as `[rows, columns]`, with NaN for what is missing."""
        decimal_mark = functools.cache(lambda: self._decimal_mark(columns))
        values = np.empty((len(self.rows), len(columns)), dtype)
        for row, cells in enumerate(self.rows):
            texts = [cells[k] for k in columns]
            try:
                values[row] = texts
                if self.delimiter != ";" or decimal_mark() == ".":
                    continue
            except ValueError:
                pass
            values[row] = [self._number(text, decimal_mark(), row) for text in texts]
        return values

    def _number(self, cell: str, decimal_mark: str, row: int) -> float:
        if is_gap(cell):
            return np.nan
        whole, _, fraction = _plain(cell).partition(decimal_mark)
        digits = re.sub(r"[., ](?=\d{3}([., ]|$))", "", whole)
        try:
            return float(f"{digits}.{fraction}" if fraction else digits)
        except ValueError:
            raise InputError(f"{self.where(row)}: {cell!r} is not a number.") from None

    def _decimal_mark(self, columns: Sequence[int]) -> str:
        """A point or a comma. Any number that cannot be read both ways settles it for all."""
        doubtful = {}
        has_whole = False
        for row, cells in enumerate(self.rows):
            for cell in (_plain(cells[k]) for k in columns if is_number(cells[k])):
                marks = re.findall("[.,]", cell)
                if _THOUSANDS.fullmatch(cell):
                    doubtful[marks[0]] = f"{self.where(row)}: {cell}"
                elif marks:
                    return marks[-1] if marks.count(marks[-1]) == 1 else ".,".strip(marks[-1])
                has_whole |= not marks
        # Commas part the cells where the point is the decimal mark, and semicolons elsewhere.
        if self.delimiter == "," and (has_whole or "," not in doubtful):
            return "."
        doubt = doubtful.get(",") or (self.delimiter == ";" and has_whole and doubtful.get("."))
        if doubt:
            raise InputError(
                f"{doubt} may have a decimal mark or a mark of thousands. Save the numbers with a "
                "decimal point, and with nothing between their thousands."
            )
        return "."


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _is_comment(cells: list[str]) -> bool:
    """Whether a row is a comment. A class or a file may start with # too."""
    return cells[0].startswith(("#", "```")) and (_filled(cells) < 2 or cells[0][1:2] in ("", " "))


def read_cells(path: Path) -> Table:
    """The rows of a text file that hold anything."""
    text, encoding = read_text(path)
    text = text.replace("\0", "").rstrip("\x1a")
    csv.field_size_limit(_LONGEST_FIELD)

    def parse(delimiter: str, text: str) -> Iterator[tuple[int, list[str]]]:
        lines = io.StringIO(text, newline="")
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                if any(cells := [cell.strip() for cell in cells]):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}.") from None

    # CleverCSV was tried for this. It fails on rows such as `1.png,a;b` and `1.png;3,5`.
    sample = "".join(itertools.islice(io.StringIO(text, newline=""), SAMPLE))

    @functools.cache
    def score(delimiter: str) -> tuple[int, int, int, int]:
        """The rows in which it sets a file apart, those that it cuts, and its numbers."""
        rows = [cells for _, cells in parse(delimiter, sample) if len(cells) > 1]
        files = sum(any(map(_FILE_ENDING.search, cells[:SAMPLE])) for cells in rows)
        alike = max(collections.Counter(map(len, rows)).values(), default=0)
        numbers = sum(map(is_number, rows[-1])) / len(rows[-1]) if rows else 0
        return files, len(rows), round(10 * numbers), alike

    delimiter = max("\t;,|", key=score)
    files, cut, *_ = score(delimiter)
    if not cut or 2 * cut < sample.count("\n") or (not files and score(" ")[0]):
        delimiter = max(delimiter, " ", key=score)  # Spaces part cells only if nothing else does.
    numbered = list(parse(delimiter, text))
    rows = [cells for _, cells in numbered]
    if delimiter == " ":
        for cells in rows:  # A path may hold spaces itself.
            end = next((k for k, cell in enumerate(cells[:-1]) if _FILE_ENDING.search(cell)), 0)
            cells[: end + 1] = [" ".join(cells[: end + 1])]
            cells[:] = cells if cells[-1] else cells[:-1]
    return Table(path, rows, [line for line, _ in numbered], delimiter, encoding)
