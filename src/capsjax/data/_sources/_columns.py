"""Which of a table's columns hold the files, the labels, the splits and the folds."""

import re
from collections.abc import Sequence

from capsjax._errors import InputError
from capsjax._text import listed
from capsjax.data._cells import SAMPLE, Table, is_number
from capsjax.data._label_cells import MOSTLY, are_flags, flag
from capsjax.data._listing import split_name, split_within, words_of
from capsjax.data._sources._files import is_example_name
from capsjax.data._sources._locator import Locator

LABEL_HEADING = re.compile(
    r"y|(label|class|categor|target|tag)(s|es|y|ies)?[ _-]?(name|id|\d+)?", re.IGNORECASE
)
_LABEL_WORDS = frozenset(["label", "labels", "class", "classes", "category", "target"])
_SPLIT_HEADINGS = ("split", "set", "subset", "partition", "usage")


class NoLabelsError(InputError):
    """A table lists examples and nothing else, as a competition's test set does."""


def named_columns(table: Table, names: Sequence[str] | str | None) -> list[int]:
    """The columns that an option names. It may part them with commas, or be `none`."""
    names = [names] if isinstance(names, str) else names or []
    if len(names) == 1 and names[0] not in table.headings:
        names = [] if names[0].lower() in ("", "none") else names[0].split(",")
    return [*map(table.find, names)]


def path_column(table: Table, columns: Sequence[int], locator: Locator) -> int:
    """The column that names the most files."""
    sample = table.rows[:SAMPLE]
    tests = (is_example_name, lambda x: locator.candidates(x, exactly=True), locator.candidates)
    for names_file in tests:
        counts = {k: len({x[k] for x in sample if x[k] and names_file(x[k])}) for k in columns}
        if most := max(counts.values(), default=0):
            break
    best = [k for k, count in counts.items() if count == most]
    best = [k for k in best if table.headings[k]] or best
    of_targets = {"mask", "seg", "label", "class"}
    best = [k for k in best if of_targets.isdisjoint(words_of(table.headings[k]))] or best
    if len({tuple(locator.candidates(sample[0][k])) for k in best} - {()}) < 2:
        return max(best, key=lambda k: bool(locator.candidates(sample[0][k])))
    names = [*map(table.name, best)]
    raise InputError(
        f"{table.path}: the columns {listed(names)} all name files. Choose one with --path-column "
        f"{names[0]}, or make them one example's channels with --path-column {' '.join(names)}."
    )


def holds_folds(table: Table, column: int) -> bool:
    """Whether a column numbers the folds of a cross-validation."""
    is_headed = {"fold", "kfold"} & set(words_of(table.headings[column]))
    return bool(is_headed) and not split_within(table.rows[0][column])


def split_of(table: Table, column: int, cell: str) -> str | None:
    """The split that a cell names. A heading like is_valid takes flags."""
    if (flagged := split_within(table.headings[column])) and flag(cell) is not None:
        return flagged if flag(cell) else "test" if flagged == "train" else "train"
    return split_within(cell)


def split_column(table: Table, columns: Sequence[int], has_labels: bool) -> list[int]:
    """The column, among some, that holds splits or else folds, if there is one."""
    if headed := [k for k in columns if table.headings[k].lower() in _SPLIT_HEADINGS]:
        return headed[:1]

    def tells_splits(column: int) -> bool:
        heading = table.headings[column]
        if words_of(heading)[:1] == ["is"] and split_within(heading):
            return are_flags(table.column(column))
        if LABEL_HEADING.fullmatch(heading) or is_number(table.rows[0][column]):
            return False
        values = set(table.column(column))
        is_whole = len(values) < 6 and all(map(split_within, values))
        has_both = {"train", "test"} <= set(map(split_name, values))
        return (has_labels or len(columns) > 1) and (is_whole or has_both)

    found = [*filter(tells_splits, columns)] or [k for k in columns if holds_folds(table, k)]
    if len(found) > 1:
        raise InputError(
            f"{table.path}: the columns {listed([*map(table.name, found)])} all look like splits. "
            "Choose one with --split-column, or give --split-column none."
        )
    return found


def label_columns(table: Table, columns: Sequence[int]) -> list[int]:
    """The columns, among some, that hold the labels. In doubt it asks for --label-column."""
    if not columns:
        raise NoLabelsError(f"{table.path} lists examples but no labels.")
    headings = {k: table.headings[k].lower() for k in columns}
    others = [
        k for k in columns if headings[k] and not headings[k].startswith("unnamed")
    ] or columns
    labels = [k for k in others if LABEL_HEADING.fullmatch(headings[k])]
    if "x" in headings.values():  # Then y is a coordinate.
        labels = [k for k in labels if headings[k] != "y"]
    if labels:
        if len({headings[k].rstrip("0123456789 _-") for k in labels}) == 1:
            return labels
        if exact := [k for k in labels if headings[k] in ("label", "labels")]:
            return exact
        together = set(zip(*map(table.column, labels), strict=True))
        if all(len(set(table.column(k))) == len(together) for k in labels):  # Names and their ids.
            return [min(labels, key=lambda k: all(map(is_number, table.column(k))))]
    elif "label" in map(str.lower, table.headings) and not any(table.column(table.find("label"))):
        raise NoLabelsError(
            f"{table.path}: the column label is empty. Fill it, or give --label-column."
        )
    else:
        flags = [k for k in others if headings[k] and are_flags(table.column(k), MOSTLY)]
        if len(others) == 1 or flags == others:
            return list(others)
        is_one_hot = all(sum(bool(flag(cells[k])) for k in flags) == 1 for cells in table.rows)
        # Two such columns may be a sex, unless the rest are only ids.
        are_ids = (len(set(table.column(k))) == len(table.rows) for k in others if k not in flags)
        if is_one_hot and (len(flags) > 2 or (len(flags) == 2 and all(are_ids))):
            return flags
        labels = [k for k in others if _LABEL_WORDS & set(words_of(table.headings[k]))]
        if len(labels) == 1:
            return labels
    raise InputError(
        f"{table.path}: cannot tell which column holds the labels. Name it with --label-column: "
        f"{', '.join(map(table.name, (labels or others)[:40]))}."
    )
