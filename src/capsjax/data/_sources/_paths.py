"""Tells what a path holds: a table, arrays, a set of series, or a folder of any of the layouts."""

import dataclasses
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from capsjax._errors import InputError
from capsjax._text import listed
from capsjax.data._cells import ColumnError
from capsjax.data._listing import Listing, fold_within, split_within, words_of
from capsjax.data._options import Options
from capsjax.data._readers import ending_of
from capsjax.data._sources._archives import is_archive, root_of
from capsjax.data._sources._array_files import array_files, read_array_file, read_array_files
from capsjax.data._sources._columns import NoLabelsError
from capsjax.data._sources._files import (
    find_examples,
    is_example_name,
    left_out,
    subfolders,
    visible_entries,
)
from capsjax.data._sources._folders import is_wrapper, read_folder
from capsjax.data._sources._idx import find_idx_files, read_idx
from capsjax.data._sources._locator import TABLE_FOLDERS
from capsjax.data._sources._outlines import refuse_outlines
from capsjax.data._sources._pairs import read_pairs
from capsjax.data._sources._series import read_arff, read_ts
from capsjax.data._sources._tables import read_table

# Files with a row for each example. Of a set that comes in several of these, the first is read.
ROW_FILES = {".ts": read_ts, ".arff": read_arff} | dict.fromkeys(
    (".csv", ".tsv", ".txt"), read_table
)
# A folder with such a word in its name is a store of files, and not a class.
_STORE_WORDS = frozenset(
    "image images img imgs photos pictures audio data dataset input part batch files".split()  # noqa: SIM905
)


def read_path(path: Path, options: Options) -> Listing:
    """List the examples in a file or folder."""
    ending = ending_of(path.name)
    if path.is_dir() or is_archive(path):
        return _read_directory(root_of(path), options)
    if ending in ROW_FILES:
        listing = _noting_unlisted(ROW_FILES[ending](path, options))
        own = split_within(path.stem)
        beside = [x.name for x in _tables(path.parent) if split_within(x.stem) not in (None, own)]
        note = f"Left out {listed(beside)}. Give the folder as the data to use all of its tables."
        return listing.noting(note) if own and beside else listing
    if ending == ".json":
        refuse_outlines([path])
    if ending not in (".npz", ".mat"):
        raise InputError(
            f"{path} is not a folder, a table, or a .ts, .arff, .npz, .mat or .zip file. Give its "
            "folder, or unpack or convert it."
        )
    refuse_columns(path, dataclasses.replace(options, group_column=None))
    return read_array_file(path, options)


def has_own_masks(folder: Path) -> bool:
    """Whether a folder is laid out as nnU-Net and the Medical Segmentation Decathlon do."""
    return (folder / "imagesTr").is_dir() and (folder / "labelsTr").is_dir()


def contents(spec: str | os.PathLike[str]) -> Iterator[str]:
    """What decides which examples a path holds: its files' names and its tables' checksums."""
    path = Path(spec).expanduser()
    files, others = ([], [path]) if path.is_file() else find_examples(path)
    root = root_of(path) if files else path
    yield from (x.relative_to(root).as_posix() for x in files)
    for table in others:
        if table.suffix.lower() in (".csv", ".tsv", ".txt", ".zip") and table.is_file():
            with table.open("rb") as file:
                yield hashlib.file_digest(file, "sha256").hexdigest()


def refuse_columns(name: object, options: Options) -> None:
    """Refuse options that only a table has."""
    if options.names_columns or options.label_column:
        raise ColumnError(f"{name} is not a table, so it has no columns to name.")


def _tables(folder: Path) -> list[Path]:
    return [
        x
        for x in visible_entries(folder)
        if ending_of(x.name) in ROW_FILES
        and "submission" not in x.stem.lower()
        and (ending_of(x.name) != ".txt" or split_within(x.stem))
        and x.is_file()
    ]


def _read_directory(root: Path, options: Options) -> Listing:
    if has_own_masks(root):
        listing = read_pairs(root / "imagesTr", root / "labelsTr", options)
        others = [x for x in subfolders(root) if x.name not in ("imagesTr", "labelsTr")]
        return listing.noting(f"Left out {listed(others)}.") if others else listing
    if files := find_idx_files(root):
        refuse_columns(root, options)
        return read_idx(files, options)
    if arrays := array_files(root):
        refuse_columns(root, dataclasses.replace(options, group_column=None))
        return read_array_files(root, arrays, options)
    folders = subfolders(root)
    are_splits = all(split_within(x.name) for x in folders)
    holders = [x for x in folders if are_splits or x.name.lower() in TABLE_FOLDERS]
    tables = _tables(root) or [table for x in holders for table in _tables(x)]
    if tables and not options.label_pattern and not _are_classes(folders, options):
        return _noting_unlisted(_read_tables(root, tables, options))
    has_loose_files = any(
        is_example_name(x.name) and x.suffix != ".txt" for x in visible_entries(root)
    )
    if len(folders) == 1 and is_wrapper(folders[0], options) and not has_loose_files:
        (inner,) = folders
        if inner.resolve() not in (root.resolve(), *root.resolve().parents):
            beside = [x for x in visible_entries(root) if x != inner]
            return _read_directory(inner, options).noting(*left_out(beside))
    return read_folder(root, options)


def _noting_unlisted(listing: Listing) -> Listing:
    """Name the files that lie among a table's examples, and that no row with a target names."""
    used = {path for row in listing.rows for path in row.example.files}
    endings = {ending_of(path.name) for path in used}
    entries = (x for folder in sorted({x.parent for x in used}) for x in visible_entries(folder))
    unused = [x for x in entries if x not in used and ending_of(x.name) in endings]
    note = f"Left out {len(unused):,} files that the table gives no target: {listed(unused)}."
    return listing.noting(note) if unused else listing


def _are_classes(folders: list[Path], options: Options) -> bool:
    """Whether the folders beside a table give labels themselves, so that it is not needed."""
    if options.names_columns or options.label_column not in (None, ("1",), ("2",)):
        return False
    if parts := [x for x in folders if split_within(x.name) == "train" or fold_within(x.name)]:
        return _are_classes([x for x in subfolders(parts[0]) if not split_within(x.name)], options)
    stores = [x for x in folders if _STORE_WORDS.intersection(words_of(x.name))]
    return (
        len(folders) > 1
        and not stores
        and not any(x.name.lower() in TABLE_FOLDERS for x in folders)
    )


def _read_tables(root: Path, tables: list[Path], options: Options) -> Listing:
    """One table, or one for each split."""
    first = min((ending_of(x.name) for x in tables), key=[*ROW_FILES].index)
    alike = [x for x in tables if ending_of(x.name) == first]
    splits = {
        x: split_within(x.stem) or split_within(x.relative_to(root).parent.name) for x in alike
    }
    named = {x: name for x, name in splits.items() if name}
    if len(tables) == 1:
        return ROW_FILES[first](tables[0], options)
    if "train" not in named.values() or len(set(named.values())) < len(named):
        raise InputError(
            f"{root} holds the tables {listed([x.name for x in tables])}. Give the one with the "
            "labels as the data; if each is an example, read their names with --label-pattern."
        )
    train = next(x for x in named if named[x] == "train")
    listing = ROW_FILES[first](train, options)
    if unused := [x.name for x in tables if x not in named]:
        listing = listing.noting(f"Left out the tables {listed(unused)}.")
    # The others are read as the training table was.
    labels = options.label_column or listing.assumed.get("label_column")
    options = dataclasses.replace(options, split_column="none", label_column=labels)
    for table, name in named.items():
        if table == train:
            continue
        if name in listing.origins:
            raise InputError(f"{root} has two {name} splits. Give one table as the data.")
        try:
            other = ROW_FILES[first](table, options)
        except (NoLabelsError, ColumnError):
            listing = listing.noting(f"Left out {table.name}, which has no labels.")
            continue
        rows = [*listing.rows, *(row._replace(split=name) for row in other.rows)]
        origins = {**listing.origins, name: other.origins["train"]}
        listing = listing.replace(rows=rows, origins=origins).noting(*other.notes)
    return listing
