"""Users' names as labels in a picture: short, told apart, and in a font that has their letters."""

import collections
import functools
import itertools
import os
from collections.abc import Sequence
from typing import Any

from matplotlib import font_manager

from capsjax._text import printable, warn

_DEFAULT = "DejaVu Sans"


def shortened(names: Sequence[str], length: int) -> list[str]:
    """Cut out the middle of long names, unless that makes two alike; then keep where they part."""
    names = [printable(name) for name in names]
    short = [x if len(x) <= length else f"{x[: length // 2]}…{x[1 - length // 2 :]}" for x in names]
    alike = collections.defaultdict(list)
    for k, text in enumerate(short):
        alike[text].append(k)
    for members in (x for x in alike.values() if len(x) > 1):
        columns = zip(*(names[k] for k in members), strict=False)
        start = max(0, len(list(itertools.takewhile(lambda x: len(set(x)) == 1, columns))) - 3)
        for k in members:
            short[k] = f"…{names[k][start : start + length - 2]}…"
    counts = collections.Counter(short)
    return [x if counts[x] == 1 else f"{k}: {x}" for k, x in enumerate(short)]


def text_style(names: Sequence[str]) -> dict[str, Any]:
    """Matplotlib's options for showing these names as plain text, even with dollar signs."""
    letters = frozenset(map(ord, printable("".join(names))))
    return {"parse_math": False, "usetex": False, "fontfamily": _families(letters)}


@functools.cache
def _families(letters: frozenset[int]) -> list[str]:
    families = [_DEFAULT]
    missing = letters - font_manager.get_font(font_manager.findfont(_DEFAULT)).get_charmap().keys()
    for entry in font_manager.fontManager.ttflist:
        is_usable = "Last Resort" not in entry.name and os.access(entry.fname, os.R_OK)
        if missing and is_usable and entry.style == "normal":
            known = font_manager.get_font(entry.fname).get_charmap().keys()
            if missing & known:
                families.append(entry.name)
                missing -= known
    if missing:
        warn(
            f"No installed font has {''.join(map(chr, sorted(missing)))[:12]}, so the pictures "
            "show boxes. Install one, such as Noto Sans, and clear Matplotlib's cache."
        )
    return families
