"""A CSV or TSV file of targets, with the examples' paths or with their own numbers."""

import dataclasses
import itertools
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from capsjax._errors import InputError
from capsjax._text import listed, normal_text
from capsjax.data._cells import SAMPLE, Table, is_number, read_cells
from capsjax.data._label_cells import are_flags, tidy
from capsjax.data._listing import Example, Label, Layout, Listing, Row
from capsjax.data._options import Options
from capsjax.data._readers import FORMATS, ending_of
from capsjax.data._sources._arrays import examples_in
from capsjax.data._sources._columns import (
    LABEL_HEADING,
    NoLabelsError,
    holds_folds,
    label_columns,
    named_columns,
    path_column,
    split_column,
    split_of,
)
from capsjax.data._sources._locator import Locator
from capsjax.data._sources._outlines import refuse_run_lengths
from capsjax.data._sources._step_columns import (
    LEAST_STEPS,
    holds_steps,
    labels_beside_steps,
    with_header,
)
from capsjax.data._sources._steps import Steps, read_steps


@dataclasses.dataclass
class _Columns:
    """The columns of each role, under its option's name."""

    path_column: list[int]
    example_column: list[int]
    label_column: list[int]
    split_column: list[int]
    group_column: list[int]

    def others(self, table: Table) -> list[int]:
        """The columns that hold something and have no role yet."""
        taken = set().union(*vars(self).values())
        return [k for k in table.filled_columns() if k not in taken]


def read_table(path: Path, options: Options, *, needs_labels: bool = True) -> Listing:
    """List a table's examples. To train on, files are in path order whatever the rows' order."""
    locator = Locator(path)
    table, names_files = _headed(read_cells(path), locator, options)
    columns = _find_columns(table, locator if names_files else None, options, needs_labels)
    labels = columns.label_column
    targets: Sequence[Label | None] = [()] * len(table.rows)
    if labels and needs_labels:
        if all(map(_kind, table.column(labels[0]))):
            raise InputError(
                f"{path}: the column {table.name(labels[0])} names files, which are no labels. If "
                "they are masks, give the folders: --data IMAGES --masks MASKS"
            )
        known = options.run.targets.names if options.run else ()
        targets = options.kind.from_cells(table, labels, known)
    rows = [None if x is None else _row(table, k, x, columns) for k, x in enumerate(targets)]
    if not any(rows):
        raise NoLabelsError(f"{path} lists examples but no labels.")

    unused = columns.others(table)
    found: dict[str, Any] = {}
    for option, own in vars(columns).items():
        if own and getattr(options, option) is None:
            names = tuple(map(table.name, own))
            found[option] = names if option in ("path_column", "label_column") else names[0]
    if names_files:
        listing = _with_files(
            table,
            _with_attributes(table, rows, unused),
            columns.path_column,
            locator,
            merges=needs_labels,
        )
    else:
        steps = read_steps(table, unused, _keys(table, columns), options)
        unused = sorted(set(unused).difference(steps.columns))
        found["axes"] = steps.axes
        listing = _with_steps(
            table, _with_attributes(table, rows, unused), steps, labels, 0 in unused
        )

    origin = f"the table {path}"
    origin += "".join(f", by its column {table.name(k)}" for k in columns.split_column)
    return listing.replace(
        origins={row.split: origin for row in listing.rows},
        class_names=[*map(table.name, labels)] if options.kind.are_numbers and labels else None,
        read=found if table.has_names else {},
        assumed={} if table.has_names else found,
    ).noting(*_left_out(table, targets, labels, unused))


def _find_columns(
    table: Table, locator: Locator | None, options: Options, needs_labels: bool
) -> _Columns:
    """Each role's columns: those that the options name, and then those that the table shows."""
    roles = (field.name for field in dataclasses.fields(_Columns))
    columns = _Columns(*(named_columns(table, getattr(options, role)) for role in roles))
    if locator and not columns.path_column:
        columns.path_column = [path_column(table, columns.others(table), locator)]
    if options.split_column is None and needs_labels:
        columns.split_column = split_column(
            table, columns.others(table), bool(options.label_column)
        )
    others = columns.others(table)
    if not columns.label_column and not locator:
        keyed = [k for k in columns.example_column if LABEL_HEADING.fullmatch(table.headings[k])]
        columns.label_column = keyed or labels_beside_steps(table, others, options, needs_labels)
    elif not columns.label_column and needs_labels and not options.label_pattern:
        numeric = [k for k in others if options.kind.are_numbers and table.is_numeric(k)]
        columns.label_column = label_columns(table, numeric or others)
    if needs_labels and not (columns.label_column or options.label_pattern):
        raise NoLabelsError(f"{table.path} lists examples but no labels.")
    headed = [k for k, heading in enumerate(table.headings) if heading]
    end = max([*headed, *columns.path_column, *columns.label_column]) + 1 if headed else None
    for row, cells in enumerate(table.rows if end else ()):
        if any(cells[end:]):
            raise InputError(f"{table.where(row)} has more cells than the header.")
    return columns


def _keys(table: Table, columns: _Columns) -> list[tuple[str, ...]]:
    """What the rows of one example share. With only their label, each stretch of it is one."""
    keys = [tuple(cells[k] for k in columns.example_column) for cells in table.rows]
    if not columns.example_column or set(columns.example_column) - set(columns.label_column):
        return keys if columns.example_column else []
    stretches = [list(rows) for _, rows in itertools.groupby(keys)]
    if statistics.median(map(len, stretches)) < LEAST_STEPS:
        return keys
    return [(*key, f"stretch {k + 1}") for k, rows in enumerate(stretches) for key in rows]


def _left_out(
    table: Table, targets: Sequence[Label | None], labels: Sequence[int], unused: Sequence[int]
) -> Iterator[str]:
    name = table.path.name
    if lines := [line for line, x in zip(table.lines, targets, strict=True) if x is None]:
        yield f"Left out {len(lines):,} rows of {name} with no target: line {listed(lines)}."
    if table.titles:
        yield f"Left out {table.titles:,} lines of {name} that are titles or comments."
    if unused:
        yield f"Left out the column(s) {', '.join(map(table.name, unused))}."
    if len(labels) > 1 and all(are_flags(table.column(k)) for k in labels):
        used = {name for label in targets for name in label or ()}
        if empty := [x for x in map(table.name, labels) if tidy(x) not in used]:
            yield f"Left out the classes that no example has: {listed(empty)}."


def _headed(table: Table, locator: Locator, options: Options) -> tuple[Table, bool]:
    """The table from its first example on, and whether its rows name files."""
    if not table.rows:
        raise NoLabelsError(
            f"{table.path} needs rows with an image's path and a label, such as: cats/1.png,cat"
        )
    sample = table.rows[:SAMPLE]
    if not options.run and options.label_column is None:
        refuse_run_lengths(table.path, sample)
    middle = sample[len(sample) // 2]
    kinds = {_kind(cell) for cell in middle} - {None}
    if kinds and not options.example_column:
        return table.headed(lambda cells: not kinds.isdisjoint(map(_kind, cells))), True
    is_wide = holds_steps(middle) and not are_flags(
        [x for x in middle[1:] if is_number(x)] or ["-"]
    )
    may_name_files = options.path_column or not (is_wide or options.example_column)
    named = [
        k
        for k, cells in enumerate(sample)
        if may_name_files and any(map(locator.candidates, filter(None, cells)))
    ]
    if not named and not options.path_column:
        return with_header(table), False
    # The first rows' files may be missing, so the rows start no later than after a full one.
    least = max(2, sum(map(bool, middle)) - 1)
    full = next((k for k, cells in enumerate(sample) if sum(map(bool, cells)) >= least), 0)
    first = sample[min(*named[:1], full + 1, len(sample) - 1)]
    return table.headed(lambda cells: cells is first), True


def _kind(cell: str) -> str | None:
    row = FORMATS.get(ending_of(cell))
    return row.kind if row else None


def _row(table: Table, k: int, label: Label, columns: _Columns) -> Row:
    """All that a row says but its example."""
    row, cells = Row(Example(), label), table.rows[k]
    for column in columns.group_column:
        if not cells[column]:
            raise InputError(f"{table.where(k)} has no group. If it is unknown, give it its own.")
        row = row._replace(group=tidy(cells[column]))
    for column in columns.split_column:
        if holds_folds(table, column) and cells[column]:
            return row._replace(fold=tidy(cells[column]))
        if (split := split_of(table, column, cells[column])) is None:
            raise InputError(
                f"{table.where(k)}: the split is {cells[column]!r}, not train, val or test. If the "
                f"column {table.name(column)} holds no splits, give --split-column none."
            )
        row = row._replace(split=split)
    return row


def _with_attributes(
    table: Table, rows: Sequence[Row | None], columns: Sequence[int]
) -> list[Row | None]:
    names = {k: table.name(k) for k in columns}
    return [
        row and row._replace(attributes={name: tidy(cells[k]) for k, name in names.items()})
        for row, cells in zip(rows, table.rows, strict=True)
    ]


def _with_files(
    table: Table,
    rows: Sequence[Row | None],
    columns: Sequence[int],
    locator: Locator,
    merges: bool,
) -> Listing:
    """With `merges`, one row for each example, with the labels of all of its rows."""
    has_splits = any(row and row.split != "train" for row in rows)
    located = []
    for k, row in enumerate(rows):
        if row is not None:
            part = row.fold or (row.split if has_splits else None)
            files = tuple(locator.locate(table.rows[k][x], part, table.where(k)) for x in columns)
            located.append((k, row._replace(example=Example(files))))
    if not merges:
        return Listing([row for _, row in located])
    merged: dict[tuple[Path, ...], tuple[int, Row]] = {}
    repeats = []
    for k, row in located:
        first_k, first = merged.setdefault(row.example.files, (k, row))
        if (first.split, first.group, first.fold) != (row.split, row.group, row.fold):
            raise InputError(
                f"{table.where(k)}: {row.example.name} is already in another split, fold or group."
            )
        if not set(row.label) <= set(first.label):
            repeats.append(f"line {table.lines[k]} (as on line {table.lines[first_k]})")
            label = tuple(dict.fromkeys(first.label + row.label))
            merged[row.example.files] = first_k, first._replace(label=label)
    notes = []
    if repeats:
        notes.append(
            f"{table.path.name} lists an example again with another label on {listed(repeats)}. "
            "It gets both, which makes the data multi-label."
        )
    order = sorted(merged, key=lambda files: [*map(normal_text, files[0].parts)])
    return Listing([merged[files][1] for files in order], notes=notes)


def _facts(row: Row | None) -> object:
    return row and (row.label, row.split, row.group, row.fold)


def _with_steps(
    table: Table, rows: Sequence[Row | None], steps: Steps, labels: Sequence[int], skips_first: bool
) -> Listing:
    found = []
    for (first, *others), example in zip(steps.rows, examples_in(steps.examples), strict=True):
        for k in (k for k in others if _facts(rows[k]) != _facts(rows[first])):
            raise InputError(
                f"{table.where(k)} has another target, split or group than line "
                f"{table.lines[first]}, of the same example. Name more columns in --example-column."
            )
        if row := rows[first]:
            found.append(row._replace(example=example))
    if table.has_names:
        return Listing(found)
    layout = Layout(width=len(table.headings), label_columns=(*labels,), counts_rows=skips_first)
    return Listing(found, layout=layout)
