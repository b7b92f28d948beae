"""Keeps users' text, such as class names and paths, from being read as anything else."""

import re
import unicodedata

_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
_DIRECTION_CONTROLS = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey, or that cannot be encoded."""
    return "".join(
        repr(char)[1:-1]
        if unicodedata.category(char) in ("Cc", "Cs") or char in _DIRECTION_CONTROLS
        else char
        for char in text
    )


def csv_cell(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    text = printable(text)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text
