"""Completes any source's rows with what their files' paths and headers say."""

import dataclasses
import re
from pathlib import Path

from capsjax._errors import InputError
from capsjax._text import listed
from capsjax.data._axes import rank_of
from capsjax.data._cells import ColumnError
from capsjax.data._decoder import each_checked
from capsjax.data._labels import class_name
from capsjax.data._listing import Example, Listing, Row
from capsjax.data._options import Options
from capsjax.data._readers import ending_of

_LEAST_GROUPS = 3  # One for each split.


def found_in(path: Path, root: Path, pattern: str) -> str | None:
    """A pattern's first group, in a file's path from the data's folder or else in its name."""
    inner = (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()
    for text in (inner, path.name, f"/{inner}"):
        if (match := re.search(pattern, text)) and match[1]:
            return match[1]
    return None


def with_labels_from_paths(listing: Listing, root: Path, pattern: str) -> Listing:
    """Give each example the target in its path or, with masks, each mask's file its class."""
    if not listing.rows[0].example.files:
        raise ColumnError("label_pattern reads the paths of files, and this data has none.")
    rows, unmatched = [], {}
    for row in listing.rows:
        files = row.mask.files if row.mask else row.example.files[:1]
        found = {path: found_in(path, root, pattern) for path in files}
        if all(found.values()):
            rows.append(row._replace(label=tuple(class_name(found[x], str(x)) for x in files)))
        else:
            unmatched[next(x for x in files if not found[x])] = row.split
    labelled = {"train", *(row.split for row in rows)} if rows else set(unmatched.values())
    if missed := [path for path, split in unmatched.items() if split in labelled]:
        raise InputError(f"--label-pattern {pattern} finds no label in {listed(missed)}.")
    note = f"Left out {len(unmatched):,} files of a split with no labels: {listed([*unmatched])}."
    return listing.replace(rows=rows).noting(*[note] if unmatched else [])


def with_headers(listing: Listing, options: Options) -> Listing:
    """Read the files' headers. The pages of a stack that is read as slices become examples."""
    if not listing.rows[0].example.files:
        return listing
    decoder = options.decoder

    def read(row: Row) -> Row:
        mask = row.mask and decoder.with_headers(row.mask, is_mask=True)
        return row._replace(example=decoder.with_headers(row.example), mask=mask)

    rows = list(each_checked(read, listing.rows, "Listing" if options.progress else None))
    first = rows[0].example
    if options.axes and not options.run and not any(x.example.headers[0].axes for x in rows):
        raise InputError("These files say what their axes are. Leave out --axes.")
    notes = []
    if parts := sorted({x for row in rows for y in row.example.headers for x in y.left_out}):
        notes.append(f"Left out each file's {listed(parts)}.")
    if options.unmasked == "skip" and (misfits := [row for row in rows if _misfits(row)]):
        rows = [row for row in rows if not _misfits(row)] or rows
        names = [row.example.name for row in misfits]
        notes.append(f"Images whose masks have another size are left out: {listed(names)}.")
    if any(_is_paged(row.example) for row in rows):
        rows = [page for row in rows for page in _pages(row, len(rows) >= _LEAST_GROUPS)]
        notes.append("Each page of a TIFF stack is an example.")
    layout = dataclasses.replace(listing.layout, ending=ending_of(first.files[0].name))
    return listing.replace(rows=rows, layout=layout).noting(*notes)


def _misfits(row: Row) -> bool:
    sides = sorted(row.example.grid)
    return any(sorted(x.shape[:-1]) != sides for x in (row.mask.headers if row.mask else ()))


def _is_paged(example: Example) -> bool:
    axes = example.headers[0].axes
    return axes is not None and rank_of(axes) < len(example.grid)


def _pages(row: Row, is_group: bool) -> list[Row]:
    """Each page with its stack's label or its mask's page. A stack may be a group."""
    if not _is_paged(row.example):
        return [row]
    count = row.example.grid[0]
    if row.mask and any(x.shape[0] != count or len(x.shape) != 4 for x in row.mask.headers):
        raise InputError(f"{row.example.name} needs a mask with as many pages: {count}.")

    def page(stack: Example, item: int) -> Example:
        return Example(
            stack.files, None, item, tuple(x._replace(shape=x.shape[1:]) for x in stack.headers)
        )

    group = row.group or ("/".join(row.example.files[0].parts[-3:]) if is_group else None)
    return [
        row._replace(example=page(row.example, k), mask=row.mask and page(row.mask, k), group=group)
        for k in range(count)
    ]
