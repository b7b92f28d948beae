"""The class names in a table's cells."""

import re
from collections.abc import Sequence

from capsjax._errors import InputError
from capsjax._text import listed, normal_text
from capsjax.data._cells import Table
from capsjax.data._listing import Label

_FLAG = re.compile(r"((?P<yes>1|true|yes|y|x)|0|false|no?)([.,]0+)?(e\+?0+)?", re.IGNORECASE)
_OTHER_NO = re.compile(r"(-1([.,]0+)?)?")  # Beside a 0, either means that it is not known.
MOSTLY = 0.8
_WHOLE = re.compile(r"[+-]?\d+\.0+|-?\d\.\d{6,}e\+0\d")  # The second is as NumPy saves one.
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])|NaN|nan|N/A|n/a|NULL")
_MISSING = ("NA", "<NA>", "null", "\\N")
_LIST = re.compile(r"""[\[({]\s*((['"].*['"]|[\d\s,.]*)\s*,?)\s*[\])}]""")
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([\d.]+)""")
# What other scripts turn into when they are read as Western European text.
_GARBLED = re.compile(
    "[\u0192\u201a\u2020\u2021\u02c6\u2030\u2039\u02dc\u203a\xa2\xa4\xa6\xa8\xac\xaf\xb6\xb8\ufffd]"
    "|[^\0-\x7f]{4}"
)


def flag(cell: str) -> bool | None:
    """Whether a cell says yes; None if it says neither yes nor no."""
    match = _FLAG.fullmatch(cell)
    return match and bool(match["yes"])


def are_flags(cells: Sequence[str], share: float = 1) -> bool:
    """Whether so many of some cells say yes or no."""
    return sum(flag(cell) is not None for cell in cells) >= share * len(cells)


def tidy(name: str) -> str:
    """A name with single spaces, or a whole number with no decimals."""
    if _WHOLE.fullmatch(name) and float(name).is_integer():
        return name.partition(".")[0] if "e" not in name else str(int(float(name)))
    return normal_text(" ".join(name.split()))


def labels_in(table: Table, columns: Sequence[int], known: Sequence[str]) -> list[Label | None]:
    """Each row's classes, from columns of names or from a column of 0 and 1 for each class."""
    are_classes = len(columns) > 1 and _are_classes(table, columns, known)
    labels = _flagged(table, columns) if are_classes else _named(table, columns, known)
    used = {name for label in labels for name in label or ()}
    for name in used if "1252" in table.encoding else ():
        if _GARBLED.search(name):
            raise InputError(
                f"{table.path}: the label {name!r} is garbled, because the file's encoding is not "
                'Unicode or Western European. Save it as UTF-8 ("CSV UTF-8" in Excel).'
            )
    # Among codes such as EU and AS, NA is a code too.
    are_codes = all(re.fullmatch("[A-Z]{2}", name) for name in used)
    if missing := used.intersection(() if are_codes else _MISSING).difference(known):
        lines = [n for n, x in zip(table.lines, labels, strict=True) if missing & set(x or ())]
        raise InputError(
            f"{table.path}, line {listed(lines)}: {min(missing)} stands for a missing label. Empty "
            "those cells to leave the rows out; if it is a class, give it another name."
        )
    return labels


def _are_classes(table: Table, columns: Sequence[int], known: Sequence[str]) -> bool:
    """Whether each of several columns is a class, and its cells say yes or no."""
    heading = table.name(columns[0])
    if tidy(heading) not in known and set(table.column(columns[0])) <= set(known):
        return False  # The cells themselves are the run's classes.
    if heading.lower().startswith(("label", "tag")):
        return all(are_flags(table.column(k)) for k in columns)
    each = ([x for x in table.column(k) if not _OTHER_NO.fullmatch(x)] for k in columns)
    return all(are_flags(cells, MOSTLY) for cells in each)


def _flagged(table: Table, columns: Sequence[int]) -> list[Label | None]:
    noes = {cell for k in columns for cell in table.column(k) if not flag(cell)}
    if len(noes) != 1 or not _OTHER_NO.fullmatch(noes.pop()):
        _check_flags(table, columns)
    return [tuple(tidy(table.name(k)) for k in columns if flag(cells[k])) for cells in table.rows]


def _check_flags(table: Table, columns: Sequence[int]) -> None:
    for row, cells in enumerate(table.rows):
        for k in (k for k in columns if flag(cells[k]) is None):
            raise InputError(
                f"{table.where(row)}: the class {table.name(k)} has {cells[k]!r}, not 0 or 1."
            )


def _named(table: Table, columns: Sequence[int], known: Sequence[str]) -> list[Label | None]:
    comma = _meaning_of_commas({cell for k in columns for cell in table.column(k)}, table, known)
    labels: list[Label | None] = []
    for row, cells in enumerate(table.rows):
        names = []
        for cell in (cells[k] for k in columns if cells[k]):
            if "\n" in cell or _SPREADSHEET_ERROR.fullmatch(cell) or not cell.strip(";|, "):
                raise InputError(f"{table.where(row)}: {cell!r} is not a label.")
            if _LIST.fullmatch(cell):
                names += ["".join(groups) for groups in _ITEM.findall(cell)]
            elif re.fullmatch(r"[\d ]+", cell):
                names += cell.split()
            else:
                names += re.split("[;|]", cell.replace(",", comma))
        label = tuple(dict.fromkeys(tidy(name.strip()) for name in names if name.strip()))
        labels.append(label if any(cells[k] for k in columns) else None)
    return labels


def _meaning_of_commas(cells: set[str], table: Table, known: Sequence[str]) -> str:
    """A comma is a decimal point, parts labels as a semicolon does, or is part of a name."""
    lists = [[part.strip() for part in cell.split(",")] for cell in cells if "," in cell]
    if lists and all(re.fullmatch(r"-?\d+", part) for parts in lists for part in parts):
        wholes, fractions = ({parts[k] for parts in lists} for k in (0, 1))
        are_decimals = (
            table.delimiter != ","
            or not any(map(int, fractions))
            or len(fractions) > 3 * len(wholes)
        )
        return "." if are_decimals and max(map(len, lists)) == 2 else ";"
    classes = set(known) or cells
    return ";" if any(classes.issuperset(parts) for parts in lists) else ","
