"""What a table's columns mean: which holds the images, the labels, the splits and the groups."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from capsjax._errors import InputError
from capsjax._text import listed
from capsjax.data._found import ColumnError, Options, split_name, split_within, words_of
from capsjax.data._images import is_example_name, is_image_name
from capsjax.data._sources._rows import SAMPLE, Locator, NoLabelsError, Row

_LABEL_HEADING = re.compile(r"(label|class|categor|target|tag)(s|es|y|ies)?[ _-]?(name|id|\d+)?")
_LABEL_WORDS = frozenset(["label", "labels", "class", "classes", "category", "target"])
_SPLIT_HEADINGS = ("split", "set", "subset", "partition", "usage")
_GROUP_WORDS = frozenset(["patient", "subject", "case", "lesion", "study", "participant", "person"])
_PIXEL_HEADING = re.compile(r"(pixel|pix|px|p)[ _-]?\d+|\d+x\d+", re.IGNORECASE)
_PIXEL_CELL = re.compile(r"[\d.]+( +[\d.]+){63,}")
_LEAST_PIXELS = 64
_MOST = 0.8
_FLAG = re.compile(r"(?P<yes>1|true|yes)|0|false|no", re.IGNORECASE)
_ZEROS = re.compile(r"([.,]0+)?(e\+?0+)?$", re.IGNORECASE)


def flag(cell: str) -> bool | None:
    """Whether a cell says yes; None if it says neither yes nor no."""
    match = _FLAG.fullmatch(_ZEROS.sub("", cell))
    return match and bool(match["yes"])


@dataclasses.dataclass
class Columns:
    """A table's rows without the titles and the header, and the roles of its columns."""

    table: Path
    headings: list[str]
    body: list[Row]
    images: list[int]  # One of paths or of pixels, or one for each pixel.
    holds: Literal["paths", "pixels", "signals"] = "paths"
    labels: list[int] = dataclasses.field(default_factory=list)
    are_flags: bool = False  # Whether each label column is a class, with 0 or 1 in its cells.
    split: int | None = None
    group: int | None = None

    def values(self, column: int) -> list[str]:
        """A column's cells."""
        return [cells[column] for _, cells in self.body]

    def name(self, column: int) -> str:
        """A column's heading, or else its number."""
        return self.headings[column] or str(column + 1)

    def others(self) -> list[int]:
        """The columns that hold something and have no role yet."""
        taken = {*self.images, *self.labels, self.split, self.group}
        return [k for k in range(len(self.headings)) if k not in taken and any(self.values(k))]

    def notes(self) -> list[str]:
        """What was read from where, and what was not."""
        notes = [
            f"{self.table.name}: the labels are from the column(s) "
            f"{listed([*map(self.name, self.labels)])}."
        ]
        if unused := self.others():
            notes.append(f"Left out the column(s) {', '.join(map(self.name, unused))}.")
        for k in unused:
            words = words_of(self.headings[k])
            count = len(set(self.values(k)))
            is_id = _GROUP_WORDS.issuperset(
                set(words) - {"id", "no", "number", "uid"}
            ) and _GROUP_WORDS.intersection(words)
            if self.group is None and is_id and count < len(self.body):
                notes.append(
                    f"Images share a {self.name(k)}. To keep each one's images in one split, add "
                    f"--group-column {self.name(k)!r}."
                )
        return notes


def read_columns(
    table: Path, rows: list[Row], locator: Locator, options: Options, found: Columns | None
) -> Columns:
    """Find each role's column, or say which option settles it. `found` has any that hold values."""
    found = found or _path_column(table, rows, locator, options)
    if options.group_column is not None:
        found.group = named_column(found.table, found.headings, options.group_column)
    named = [named_column(table, found.headings, name) for name in _label_names(found, options)]
    found.labels = named or found.labels
    found.split = _split_column(found, options)
    found.labels = found.labels or _label_columns(found)
    found.are_flags = options.task != "regression" and _are_classes(found)
    if any(found.headings):
        last = max(k for k, heading in enumerate(found.headings) if heading)
        for line, cells in found.body:
            if any(cells[max(last, *found.labels, *found.images) + 1 :]):
                raise InputError(f"{table}, line {line} has more cells than the header.")
    return found


def _are_classes(found: Columns) -> bool:
    """Whether the label columns are one for each class. Then every cell must be 0 or 1."""
    if len(found.labels) < 2 or not all(_are_flags(found, k, _MOST) for k in found.labels):
        return False
    odd = [(n, k, x[k]) for n, x in found.body for k in found.labels if flag(x[k]) is None]
    if odd and not found.name(found.labels[0]).lower().startswith(("label", "tag")):
        line, column, cell = odd[0]
        raise InputError(
            f"{found.table}, line {line}: the class {found.name(column)} has {cell!r}, not 0 or 1."
        )
    return not odd


def _label_names(found: Columns, options: Options) -> Sequence[str]:
    names = options.label_column or ()
    return names[0].split(",") if len(names) == 1 and names[0] not in found.headings else names


def named_column(table: Path, headings: Sequence[str], name: str) -> int:
    """The column that an option names."""
    for matches in (name.__eq__, lambda x: x.casefold() == name.strip().casefold()):
        if found := [k for k, heading in enumerate(headings) if matches(heading)]:
            return found[0]
    if name.isdecimal() and 1 <= int(name) <= len(headings):
        return int(name) - 1
    known = ", ".join(filter(None, headings[:40])) or f"1 to {len(headings)}"
    raise ColumnError(f"{table} has no column {name!r}. Its columns are: {known}.")


def _from_row(table: Path, rows: list[Row], first: int, images: list[int]) -> Columns:
    """The body starts at the row `first`. The last full row above it is the header."""
    above = [cells for _, cells in rows[:first] if sum(map(bool, cells)) > 1]
    headers = [cells for cells in above if cells[images[0]]] or [x for x in above if all(x[1:])]
    header = headers[-1] if headers else [""] * len(rows[0][1])

    def is_comment(cells: list[str]) -> bool:
        is_full = is_example_name(cells[images[0]]) or (cells[0][1:2].isalnum() and all(cells))
        return cells[0].startswith("#") and not is_full

    body = [
        (line, cells) for line, cells in rows[first:] if cells != header and not is_comment(cells)
    ]
    return Columns(table, header, body, images)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(\.\d*)?(e[-+]?\d+)?", cell))


def pixel_columns(table: Path, rows: list[Row]) -> Columns | None:
    """The columns of pixels, if the rows could be square pictures."""
    last = rows[-1][1]
    if any(map(is_example_name, last)) and len(last) > _LEAST_PIXELS:
        return None
    found = None
    width = len(last)
    is_square = width > _LEAST_PIXELS and math.isqrt(width - 1) ** 2 == width - 1
    for first, (_, cells) in enumerate(rows[:SAMPLE]):
        each = [k for k, cell in enumerate(cells) if _PIXEL_HEADING.fullmatch(cell)]
        if packed := [k for k, cell in enumerate(cells) if _PIXEL_CELL.fullmatch(cell)]:
            found = _from_row(table, rows, first, packed[:1])
        elif len(each) >= _LEAST_PIXELS:
            found = _from_row(table, rows, first + 1, each)
        elif is_square and all(map(_is_number, cells[1:])):
            counts_up = all(float(y) == float(x) + 1 for x, y in itertools.pairwise(cells[1:]))
            is_header = counts_up and not _is_number(cells[0])
            found = _from_row(table, rows, first + is_header, list(range(1, width)))
        if found:
            return dataclasses.replace(found, holds="pixels")
    return None


def _path_column(table: Path, rows: list[Row], locator: Locator, options: Options) -> Columns:
    sample = [cells for _, cells in rows[:SAMPLE]]
    columns = range(len(rows[0][1]))
    if (name := options.path_column) is not None:
        header = next((x for x in sample if name.casefold() in map(str.casefold, x)), sample[0])
        column = named_column(table, [""] * len(header) if name.isdecimal() else header, name)
        columns = range(column, column + 1)
    is_image: Callable[[str], object]
    for is_image in (is_image_name, is_example_name, locator.exact_candidates, locator.candidates):
        counts = {k: len({x[k] for x in sample if x[k] and is_image(x[k])}) for k in columns}
        if most := max(counts.values()):
            break
    else:
        raise InputError(
            f"{table} has no column of image paths, such as cats/1.png, nor one of the names of "
            "images in or below its folder."
        )
    best = [k for k, count in counts.items() if count == most]
    is_image = (
        is_example_name if is_image in (is_image_name, is_example_name) else locator.candidates
    )
    first = next(
        n for n, (_, cells) in enumerate(rows) if cells[best[0]] and is_image(cells[best[0]])
    )
    if first > 1 and is_image is not is_example_name:  # The first rows' files may be missing.
        least = max(2, sum(map(bool, sample[first])) - 1)
        full = (n for n, x in enumerate(sample) if x[best[0]] and sum(map(bool, x)) >= least)
        first = min(first, next(full, first) + 1)
    found = _from_row(table, rows, first, best[:1])
    best = [k for k in best if found.headings[k]] or best
    best = [
        k for k in best if not {"mask", "seg", "label", "class"} & set(words_of(found.headings[k]))
    ] or best
    if len({tuple(locator.candidates(sample[first][k])) for k in best}) == 1:
        return dataclasses.replace(found, images=best[:1])
    raise InputError(
        f"{table}: the columns {listed([*map(found.name, best)])} all name images. "
        "Choose one with --path-column."
    )


def split_of(found: Columns, cell: str) -> str | None:
    """The split that a cell of the split column names. A heading like is_valid takes flags."""
    assert found.split is not None
    if (flagged := split_within(found.headings[found.split])) and flag(cell) is not None:
        return flagged if flag(cell) else "test" if flagged == "train" else "train"
    return split_within(cell)


def _split_column(found: Columns, options: Options) -> int | None:
    if (name := options.split_column) is not None:
        is_none = name.lower() in ("", "none") and (not name or name not in found.headings)
        return None if is_none else named_column(found.table, found.headings, name)
    others = found.others()
    if headed := [k for k in others if found.headings[k].lower() in _SPLIT_HEADINGS]:
        return headed[0]

    def tells_splits(column: int) -> bool:
        values = set(found.values(column))
        heading = found.headings[column]
        if words_of(heading)[:1] == ["is"] and split_within(heading):
            return _are_flags(found, column)
        named = [split for x in values if (split := split_within(x))]
        is_label = _LABEL_HEADING.fullmatch(heading.lower()) or not (found.labels or others[1:])
        is_whole = len(named) == len(values) and len(values) < 6
        return not is_label and (is_whole or {"train", "test"} <= set(map(split_name, values)))

    if len(columns := [*filter(tells_splits, others)]) > 1:
        raise InputError(
            f"{found.table}: the columns {listed([*map(found.name, columns)])} all look like "
            "splits. Choose one with --split-column, or give --split-column none."
        )
    return columns[0] if columns else None


def _are_flags(found: Columns, column: int, share: float = 1) -> bool:
    return sum(flag(cell) is not None for cell in found.values(column)) >= share * len(found.body)


def _label_columns(found: Columns) -> list[int]:
    if not (others := found.others()):
        raise NoLabelsError(f"{found.table} has images but no labels.")
    headings = [heading.lower() for heading in found.headings]
    others = [k for k in others if headings[k] and not headings[k].startswith("unnamed")] or others
    if labels := [k for k in others if _LABEL_HEADING.fullmatch(headings[k])]:
        if len({headings[k].rstrip("0123456789 _-") for k in labels}) == 1:
            return labels
        if exact := [k for k in labels if headings[k] in ("label", "labels")]:
            return exact
        together = set(zip(*map(found.values, labels), strict=True))
        if all(len(set(found.values(k))) == len(together) for k in labels):  # Names and their ids.
            return [min(labels, key=lambda k: all(map(_is_number, found.values(k))))]
    else:
        flags = [k for k in others if headings[k] and _are_flags(found, k, _MOST)]
        if len(others) == 1 or flags == others:
            return others
        is_one_hot = all(sum(bool(flag(x[k])) for k in flags) == 1 for _, x in found.body)
        # Two such columns may be a sex, unless the rest are only ids.
        are_ids = (len(set(found.values(k))) == len(found.body) for k in others if k not in flags)
        if is_one_hot and (len(flags) > 2 or (len(flags) == 2 and all(are_ids))):
            return flags
        labels = [k for k in others if _LABEL_WORDS & set(words_of(found.headings[k]))]
        if len(labels) == 1:
            return labels
    raise InputError(
        f"{found.table}: cannot tell which column holds the labels. Name it with --label-column: "
        f"{', '.join(map(found.name, (labels or others)[:40]))}."
    )
