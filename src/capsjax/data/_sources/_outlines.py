"""Recognises segmentation data that is given as something else, and says what would work."""

import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from capsjax._errors import InputError

MASK_FOLDER = re.compile(
    r"[_ -]?(annot|annotations?|masks?|labels?|(?<![a-z])(gt|seg))$", re.IGNORECASE
)

_FORMATS = {
    ".csv": "run lengths in a CSV file",
    ".json": "COCO JSON, or other outlines",
    ".txt": "YOLO text",
}
_RUN_LENGTH_HEADING = re.compile(r"encoded.?pixels|rle(.?mask)?|run.?lengths?", re.IGNORECASE)


def _refusal(path: Path) -> InputError:
    return InputError(
        f"{path} seems to hold {_FORMATS.get(path.suffix.lower(), _FORMATS['.csv'])}, which "
        "capsjax does not read. Draw each image's mask as a PNG file of the image's name, and use: "
        "--data IMAGES --masks MASKS"
    )


def refuse_outlines(files: Iterable[Path]) -> None:
    """Refuse files that describe masks and are no pictures."""
    for path in files:
        if path.suffix.lower() in _FORMATS:
            raise _refusal(path)


def refuse_run_lengths(table: Path, rows: Sequence[Sequence[str]]) -> None:
    """Refuse a table with a column of starts and lengths."""
    is_headed = any(map(_RUN_LENGTH_HEADING.fullmatch, rows[0]))
    if is_headed or sum(any(map(_are_runs, cells)) for cells in rows) > len(rows) / 4:
        raise _refusal(table)


def _are_runs(cell: str) -> bool:
    if not re.fullmatch(r"\d+ \d+( \d+ \d+){2,}", cell):
        return False
    numbers = [*map(int, cell.split())]
    runs = list(zip(numbers[::2], numbers[1::2], strict=True))
    is_sorted = numbers == sorted(numbers)  # As a list of labels may be.
    return not is_sorted and all(
        0 < length <= after - start for (start, length), (after, _) in itertools.pairwise(runs)
    )
