"""A CSV or TSV file of image paths and labels, as people and spreadsheets save it."""

import codecs
import collections
import csv
import io
import re
import unicodedata
from pathlib import Path
from typing import Literal

from capsjax.data._dataset import Examples, Found, split_name
from capsjax.data._images import ImageFiles, is_image_name, normal_text

_LABEL_HEADING = re.compile(r"(label|class|categor|target|tag)(s|es|y|ies)?[ _-]?(name|id|\d+)?")
_SPLIT_HEADINGS = ("split", "set", "subset", "partition", "usage")
_SPREADSHEET_INTEGER = re.compile(r"([+-]?\d+)[.,]0+")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])|NaN|nan|N/A|NULL")

_FORMS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")

_Row = tuple[int, list[str]]  # The line number and the cells.


def read_table(table: Path) -> Found:
    """List the images of each split, in path order whatever the order of the rows."""
    rows = _read_rows(table)
    votes = collections.Counter(
        k for _, cells in rows for k, cell in enumerate(cells) if is_image_name(cell)
    )
    if not votes:
        raise ValueError(f"{table} has no column of image paths, such as cats/1.png.")
    path_column = votes.most_common(1)[0][0]
    first = next(n for n, (_, cells) in enumerate(rows) if is_image_name(cells[path_column]))
    headers = [
        cells for _, cells in rows[:first] if cells[path_column] and sum(map(bool, cells)) > 1
    ]
    header = headers[-1] if headers else []
    body = [row for row in rows[first:] if row[1] != header]
    label_columns, split_column = _columns(table, header, body, path_column)

    entries: dict[Path, tuple[str, dict[str, None]]] = {}
    for line, cells in body:
        where = f"{table}, line {line}"
        if not is_image_name(cells[path_column]):
            if cells[0].startswith("#"):
                continue
            raise ValueError(f"{where}: {cells[path_column]!r} is not the path of an image.")
        word = "train" if split_column is None else cells[split_column]
        if (split := split_name(word)) is None:
            raise ValueError(f"{where}: the split is {word!r}, not train, val or test.")
        path = _locate(table.parent, cells[path_column], where)
        earlier_split, names = entries.setdefault(path, (split, {}))
        if earlier_split != split:
            raise ValueError(f"{where}: {path} is already in the {earlier_split} split.")
        names.update(dict.fromkeys(_names([cells[k] for k in label_columns], where)))

    splits = collections.defaultdict(list)
    for path in sorted(entries, key=lambda path: [normal_text(part) for part in path.parts]):
        splits[entries[path][0]].append(path)
    return Found(
        {
            split: Examples(ImageFiles(paths), [tuple(entries[path][1]) for path in paths])
            for split, paths in splits.items()
        }
    )


def _decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors="replace")
    if b"\0" in raw[:2]:
        return raw.decode("utf-16-be" if raw[0] == 0 else "utf-16-le", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def _read_rows(table: Path) -> list[_Row]:
    """The non-empty rows, equally long, under the delimiter that best sets the paths apart."""
    text = _decode(table.read_bytes()).replace("\0", "").rstrip("\x1a")

    def parse(delimiter: str) -> list[_Row]:
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        try:
            rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise ValueError(f"{table}, line {reader.line_num}: {error}.") from None
        return [row for row in rows if any(row[1])]

    def score(rows: list[_Row]) -> int:
        return sum(len(cells) > 1 and any(map(is_image_name, cells)) for _, cells in rows)

    rows = max(map(parse, "\t,;|"), key=score)
    if not score(rows):
        raise ValueError(
            f"{table} needs rows with an image's path and a label, such as: cats/1.png,cat"
        )
    width = max(len(cells) for _, cells in rows)
    return [(line, cells + [""] * (width - len(cells))) for line, cells in rows]


def _columns(
    table: Path, header: list[str], body: list[_Row], path_column: int
) -> tuple[list[int], int | None]:
    """The columns of the labels, and the column of the split if there is one."""
    width = len(body[0][1])
    headings = [heading.lower() for heading in header] or [""] * width
    others = [k for k in range(width) if k != path_column and any(row[k] for _, row in body)]
    split = next((k for k in others if headings[k] in _SPLIT_HEADINGS), None)
    others = [k for k in others if k != split]
    if labels := [k for k in others if _LABEL_HEADING.fullmatch(headings[k])]:
        exact = [k for k in labels if headings[k] in ("label", "labels")]
        stems = {headings[k].rstrip("0123456789 _-") for k in labels}
        labels = labels if len(stems) == 1 else exact
    elif len(others) == 1:
        labels = others
    if not others:
        raise ValueError(f"{table} has paths but no labels.")
    if not labels:
        raise ValueError(f'{table}: cannot tell which column holds the labels. Head it "label".')
    for line, cells in body:
        if any(cells[k] and not headings[k] for k in range(labels[-1] + 1, width)) and header:
            raise ValueError(f"{table}, line {line} has more cells than the header.")
    return labels, split


def _names(cells: list[str], where: str) -> list[str]:
    names = []
    for cell in cells:
        if "\n" in cell or _SPREADSHEET_ERROR.fullmatch(cell):
            raise ValueError(f"{where}: {cell!r} is not a label.")
        whole = _SPREADSHEET_INTEGER.fullmatch(cell)
        parts = [whole[1]] if whole else re.split("[;|,]", cell)
        names += [normal_text(" ".join(part.split())) for part in parts if part.strip()]
    if not names:
        raise ValueError(f"{where} has no label.")
    return names


def _locate(folder: Path, cell: str, where: str) -> Path:
    """Find a file relative to the table, whichever slashes and accents its path is spelt with."""
    for spelling in (cell, cell.replace("\\", "/")):
        for text in (spelling, *(unicodedata.normalize(form, spelling) for form in _FORMS)):
            if (path := folder / text).is_file():
                return path
    raise ValueError(f"{where}: there is no file {folder / cell}.")
