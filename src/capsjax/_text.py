"""Keeps users' text, such as class names and paths, from being read as anything else."""

import logging
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?(e[+-]?[0-9]+)?")
_DIRECTION_CONTROLS = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
_SHOWN = 5
# Offered more, the detector takes short Western tables for other scripts.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]


class PrintedTable(NamedTuple):
    """Rows to be printed. The columns after the first few hold figures."""

    header: Sequence[str]
    rows: Iterable[Sequence[object]]
    text_columns: int = 1


# What a command prints: lines and tables.
Report = list[str | PrintedTable]


def read_text(path: Path) -> tuple[str, str]:
    """A text file's content, and the name of its encoding."""
    from charset_normalizer import from_bytes

    raw = path.read_bytes()
    best = from_bytes(raw, cp_isolation=_ENCODINGS, threshold=math.inf).best()
    return (raw.decode(errors="replace"), "utf_8") if best is None else (str(best), best.encoding)


def normal_text(text: str) -> str:
    """One spelling for accents, which macOS and other systems store differently."""
    return unicodedata.normalize("NFC", text)


def listed(items: Sequence[object]) -> str:
    """The first few items, and the number of the rest."""
    rest = f" and {len(items) - _SHOWN:,} more" if len(items) > _SHOWN else ""
    return ", ".join(map(str, items[:_SHOWN])) + rest


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey, or that cannot be encoded."""
    return "".join(
        repr(char)[1:-1]
        if unicodedata.category(char) in ("Cc", "Cs") or char in _DIRECTION_CONTROLS
        else char
        for char in text
    )


def warn(text: str) -> None:
    """Log a warning that may hold a user's text."""
    logging.getLogger("capsjax").warning(printable(text))


def csv_cell(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    text = printable(text)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text
