"""A data set's arrays by their names, in an .npz or .mat file or in a folder of .npy files."""

import re
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from capsjax._errors import InputError
from capsjax._text import listed
from capsjax.data._cells import ColumnError
from capsjax.data._groups import names_groups
from capsjax.data._listing import Listing, Row, split_name, split_within, words_of
from capsjax.data._options import Options
from capsjax.data._readers._arrays import mat_arrays
from capsjax.data._readers._header import check_room
from capsjax.data._sources._arrays import read_objects
from capsjax.data._sources._files import visible_entries

_ROLES = {
    **dict.fromkeys(("images", "image", "imgs", "x", "data", "signals", "volumes"), "images"),
    **dict.fromkeys(("labels", "label", "y", "targets", "target", "masks"), "labels"),
}


def read_array_file(path: Path, options: Options) -> Listing:
    """Read an .npz or .mat file of arrays named like `images` and `labels`, or `x_train`."""
    if path.suffix.lower() == ".mat":
        try:
            arrays = mat_arrays(path)
        except Exception as error:  # The readers raise many kinds.
            raise InputError(f"Cannot read {path}: {error}") from None
        return _read_named(path, list(arrays), arrays.__getitem__, options)
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is corrupt, or is not an .npz file.")
    with np.load(path, allow_pickle=False) as archive:
        check_room(sum(x.file_size for x in archive.zip.infolist()), path)
        return _read_named(path, list(archive), archive.__getitem__, options)


def unlabelled_array(path: Path) -> np.ndarray:
    """The examples in an .npz file: its only array, or the only one that is named like them."""
    with np.load(path) as archive:
        named = [key for key in archive if (role := _role_of(key)) and role[0] == "images"]
        keys = named or list(archive)
        if len(keys) != 1:
            raise InputError(f"it holds {listed(keys)}. Save the one to answer as an .npy file.")
        check_room(sum(x.file_size for x in archive.zip.infolist()), "it")
        return archive[keys[0]]


def array_files(folder: Path) -> dict[str, Path]:
    """A folder's .npy files by name, if they are a set's examples and targets."""
    files = {x.stem: x for x in visible_entries(folder) if x.suffix.lower() == ".npy"}
    roles = {role for role, _ in filter(None, map(_role_of, files))}
    return files if len(roles) == 2 else {}


def read_array_files(folder: Path, files: Mapping[str, Path], options: Options) -> Listing:
    """Read a set's .npy files. They are mapped, and so stream."""
    return _read_named(folder, list(files), lambda x: np.load(files[x], mmap_mode="r"), options)


def _role_of(key: str) -> tuple[str, str] | None:
    """Whether a name is that of examples or of targets, and of which split."""
    key = {"arr_0": "x", "arr_1": "y"}.get(key, key)
    words = words_of(key)
    roles = [_ROLES[word] for word in words if word in _ROLES]
    splits = [name for word in words if (name := split_name(word))]
    is_known = len(roles) == 1 and len(words) == 1 + len(splits) and not re.search(r"\d", key)
    return (roles[0], splits[0] if splits else "train") if is_known else None


def _read_named(
    path: Path, keys: list[str], load: Callable[[str], np.ndarray], options: Options
) -> Listing:
    def read(key: str) -> np.ndarray:
        try:
            return np.asanyarray(load(key))
        except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            if "object" in str(error).lower():
                raise InputError(
                    f"{path}: {key!r} holds Python objects, which are never unpickled. Save it as "
                    "an array of numbers or strings."
                ) from None
            raise InputError(f"{path}: {key!r} is corrupt ({error}).") from None

    parts: dict[str, dict[str, str]] = {}
    for key in sorted(keys, key=lambda key: "masks" in key.lower()):
        if found := _role_of(key):
            role, split = found
            if (
                parts.setdefault(split, {}).setdefault(role, key) != key
                and "masks" not in key.lower()
            ):
                raise InputError(f"{path}: {key!r} has the role of another array. Keep one.")
    if len(parts) > 1 and list(parts.get("test", ())) == ["images"]:
        del parts["test"]
    if not parts or any(len(part) != 2 for part in parts.values()):
        raise InputError(
            f"{path} holds {keys}, but needs 'images' and 'labels', or such pairs as "
            "'train_images' and 'train_labels' or 'x_test' and 'y_test'."
        )
    arrays = {split: (read(x["images"]), read(x["labels"])) for split, x in parts.items()}
    names = read("class_names").tolist() if "class_names" in keys else None
    listing = read_objects(arrays, options, names)
    used = {"class_names", *(key for part in parts.values() for key in part.values())}
    counts = {split: len(targets) for split, (_, targets) in arrays.items()}
    ids = _read_ids([key for key in keys if key not in used], read, counts, options)
    if ids:
        listing = listing.replace(rows=[_with_ids(row, ids, options) for row in listing.rows])
    are_required = options.group_column not in (None, "none") and options.run is None
    if are_required and not all(row.group for row in listing.rows):
        raise ColumnError(f"{path} has no array {options.group_column!r} with an id per example.")
    unused = [key for key in keys if key not in used and key not in ids]
    note = f"Left out the arrays {listed(unused)}, which are no examples with their targets."
    return listing.noting(note) if unused else listing


def _read_ids(
    keys: Sequence[str],
    read: Callable[[str], np.ndarray],
    counts: Mapping[str, int],
    options: Options,
) -> dict[str, np.ndarray]:
    """The arrays that may be groups, and have an entry for each example of their split."""
    ids = {}
    for key in (key for key in keys if _holds_ids(key, options)):
        try:
            ids[key] = read(key).ravel()
        except InputError:
            if options.run is None:  # A run has its splits already.
                raise
    return {key: x for key, x in ids.items() if len(x) == counts.get(split_within(key) or "train")}


def _without_split(key: str) -> str:
    return "_".join(word for word in words_of(key) if not split_name(word))


def _holds_ids(key: str, options: Options) -> bool:
    """Whether an array is the one that `group_column` names, or else is named like ids."""
    if options.group_column is not None:
        return _without_split(key) == _without_split(options.group_column)
    return names_groups(_without_split(key)) and options.group_pattern is None


def _with_ids(row: Row, ids: Mapping[str, np.ndarray], options: Options) -> Row:
    """A row with its entries in the arrays of its split: as its group, or as what may be that."""
    attributes = {
        _without_split(key): str(x[row.example.item])
        for key, x in ids.items()
        if (split_within(key) or "train") == row.split
    }
    group = next(iter(attributes.values()), None) if options.group_column else None
    return row._replace(attributes=attributes, group=group)
