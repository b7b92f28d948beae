"""Tells what a path holds: an archive, a table, arrays, or a folder of any of the layouts."""

import dataclasses
import hashlib
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from capsjax._errors import InputError
from capsjax._files import cache_folder
from capsjax._text import listed
from capsjax.data._found import ColumnError, Examples, Found, Options, split_within, words_of
from capsjax.data._images import matching_images, visible_entries
from capsjax.data._sources._arrays import read_npz
from capsjax.data._sources._folders import loose_images, read_folder, subfolders
from capsjax.data._sources._idx import find_idx_files, read_idx
from capsjax.data._sources._outlines import refuse_outlines
from capsjax.data._sources._rows import NoLabelsError
from capsjax.data._sources._tables import read_table

# A folder with such a word in its name is a store of images, and not a class.
_STORE_WORDS = frozenset(
    "image images img imgs photos pictures data dataset input part batch files".split()  # noqa: SIM905
)


def read_path(path: Path, options: Options) -> Found:
    """List the examples in a file or folder."""
    ending = path.suffix.lower()
    if path.is_dir():
        return _read_directory(path, options)
    if ending == ".zip":
        return _read_directory(_unpacked(path), options)
    if ending in (".csv", ".tsv", ".txt"):
        found = read_table(path, options)
        own = split_within(path.stem)
        beside = [
            x.name for x in _tables(path.parent) if own and split_within(x.stem) not in (None, own)
        ]
        note = f"Left out {listed(beside)}. Give the folder as the data to use all of its tables."
        return found.noting(note) if beside else found
    if ending == ".json":
        refuse_outlines([path])
    if ending != ".npz":
        raise InputError(
            f"{path} is not a folder, or a .csv, .tsv, .npz or .zip file. Unpack or convert it."
        )
    refuse_columns(path, options)
    return read_npz(path, options)


def root_of(spec: str | os.PathLike[str]) -> Path:
    """The folder that the files of a folder, archive, table or pattern count from."""
    path = Path(spec).expanduser()
    if path.is_file() and path.suffix.lower() == ".zip":
        return _unpacked(path)
    return next((x for x in (path, *path.parents) if x.is_dir()), Path())


def listing(spec: str | os.PathLike[str]) -> Iterator[str]:
    """What decides which examples a path holds: its images' names and its tables' checksums."""
    path = Path(spec).expanduser()
    others = list[Path]()
    if path.is_file():
        others.append(path)
    else:
        root = root_of(path)
        yield from (x.relative_to(root).as_posix() for x in matching_images(path, others))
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
        if x.is_file()
        and "submission" not in x.stem.lower()
        and (
            x.suffix.lower() in (".csv", ".tsv")
            or (x.suffix.lower() == ".txt" and split_within(x.stem))
        )
    ]


def _read_directory(root: Path, options: Options) -> Found:
    if files := find_idx_files(root):
        refuse_columns(root, options)
        return read_idx(files, options)
    tables = _tables(root)
    folders = subfolders(root)
    if tables and not _are_classes(folders, options):
        return _read_tables(root, tables, options)
    if len(folders) == 1 and not split_within(folders[0].name) and not loose_images(root):
        (inner,) = folders
        if inner.resolve() not in (root.resolve(), *root.resolve().parents) and (
            subfolders(inner) or _tables(inner) or find_idx_files(inner)
        ):
            return _read_directory(inner, options)
    if options.names_columns:
        raise ColumnError(f"{root} holds no table, so it has no columns to name.")
    return read_folder(root, options)


def _are_classes(folders: list[Path], options: Options) -> bool:
    """Whether the folders beside a table give labels themselves, so that it is not needed."""
    if options.names_columns or options.label_column not in (None, ("1",), ("2",)):
        return False
    if splits := [x for x in folders if split_within(x.name) == "train"]:
        inner = subfolders(splits[0])
        return _are_classes([x for x in inner if not split_within(x.name)], options)
    stores = [x for x in folders if _STORE_WORDS.intersection(words_of(x.name))]
    return len(folders) > 1 and not stores


def _read_tables(root: Path, tables: list[Path], options: Options) -> Found:
    if len(tables) == 1:
        return read_table(tables[0], options)
    named = {x: name for x in tables if (name := split_within(x.stem))}
    if "train" not in named.values() or len(set(named.values())) < len(named):
        raise InputError(
            f"{root} holds the tables {listed([x.name for x in tables])}. Give the one with the "
            "labels as the data."
        )
    splits: dict[str, Examples] = {}
    notes = [f"Left out the table {x.name}." for x in tables if x not in named]
    for table, name in named.items():
        try:
            found = read_table(
                table,
                options if name == "train" else dataclasses.replace(options, split_column="none"),
            )
        except NoLabelsError:
            if name == "train":
                raise
            notes.append(f"Left out {table.name}, which has no labels.")
            continue
        own = found.splits if name == "train" else {name: found.splits["train"]}
        if twice := own.keys() & splits.keys():
            raise InputError(f"{root} has two {twice.pop()} splits. Give one table as the data.")
        splits |= own
        notes += found.notes
    return dataclasses.replace(found, splits=splits, notes=list(dict.fromkeys(notes)))


def _unpacked(archive: Path) -> Path:
    """A folder in the cache with the archive's content."""
    with archive.open("rb") as file:
        folder = cache_folder() / "unpacked" / hashlib.file_digest(file, "sha256").hexdigest()[:16]
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        with (
            zipfile.ZipFile(archive) as packed,
            tempfile.TemporaryDirectory(dir=folder.parent) as scratch,
        ):
            size = sum(x.file_size for x in packed.infolist())
            free = shutil.disk_usage(scratch).free
            if size > free:
                raise InputError(
                    f"{archive} unpacks to {size / 1e9:.1f} GB, but {folder.parent} has "
                    f"{free / 1e9:.1f} GB free. Set CAPSJAX_CACHE to another folder."
                )
            whole = Path(scratch, "whole")
            packed.extractall(whole)
            if not folder.is_dir():  # Another process may have been quicker.
                whole.rename(folder)
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        raise InputError(f"Cannot unpack {archive}: {error}.") from None
    return folder
