"""Tells what kind of data a user named, and loads it."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from capsjax._checks import check_count, per_axis
from capsjax.data import _generated
from capsjax.data._arrays import read_npz, read_objects
from capsjax.data._builtin import PUBLISHED, read_published, read_sample
from capsjax.data._dataset import Dataset, Found, assemble
from capsjax.data._folders import read_folder
from capsjax.data._idx import find_idx_files, read_idx
from capsjax.data._preprocessing import Preprocessing
from capsjax.data._tables import read_table
from capsjax.data._tfds import read_tfds

_GENERATORS = {"multimnist": _generated.multimnist, "affine_mnist": _generated.affine_mnist}
_GENERATED = [name + base for name in _GENERATORS for base in ("", ":sample")]
_NAMES = ["sample", *PUBLISHED, *_GENERATED]


def load(
    data: Any = "sample",
    *,
    data_dir: str | os.PathLike[str] | None = None,
    image_size: int | Sequence[int] | None = None,
    class_names: Sequence[str] | None = None,
    seed: int = 0,
) -> Dataset:
    """Load labelled images, check every one, and hold out the splits that are missing.

    Args:
        data: A name (`sample`, `mnist`, `fashion_mnist`, `multimnist`, `affine_mnist`,
            `tfds:NAME`); the path of a folder, a CSV or TSV file or an `.npz` file;
            `(images, labels)`; a source of `(image, label)` with `__len__` and `__getitem__`; or
            a dictionary of the last two with the keys `train`, `val` and `test`.
        data_dir: A folder with a named set's files, in place of downloading them.
        image_size: One side, or the height and width. By default the commonest size, which is
            scaled down to a longer side of 48 if it exceeds 64.
        class_names: Names for the numbered labels of arrays or a source.
        seed: The seed of a generated set. Held-out splits do not depend on it.

    Raises:
        ValueError: The data cannot be used; the message names the file or example.

    Examples:
        >>> digits = load()
        >>> len(digits.test), digits.test.images([0, 1]).shape
        (2000, (2, 28, 28, 1))
    """
    check_count("seed", seed, 0)
    size = None if image_size is None else per_axis("image_size", image_size, 2)
    if size is not None:
        Preprocessing(size=(size[0], size[1]), channels=1)  # Refuse a bad size before any reading.
    if not is_generated(data):
        return assemble(find(data, data_dir, class_names), size)
    name, _, base = data.partition(":")
    dataset = _GENERATORS[name](assemble(find(base or "mnist", data_dir, class_names), None), seed)
    if size is None:
        return dataset
    preprocessing = dataclasses.replace(dataset.preprocessing, size=(size[0], size[1]))
    return _generated.resized(dataset, preprocessing)


def is_generated(data: Any) -> bool:
    """Whether `data` names a set that is made from a seed."""
    return isinstance(data, str) and data in _GENERATED


def is_name(data: Any) -> bool:
    """Whether `data` names a known set. A name wins over a file; write `./mnist` for a folder."""
    return isinstance(data, str) and (data in _NAMES or data.startswith("tfds:"))


def find(
    data: Any, data_dir: str | os.PathLike[str] | None, class_names: Sequence[str] | None = None
) -> Found:
    """List the examples of anything but a generated set."""
    folder = None if data_dir is None else Path(data_dir).expanduser()
    if folder is not None and (not is_name(data) or data == "sample"):
        raise ValueError(
            "--data-dir goes with --data mnist, fashion_mnist, multimnist, affine_mnist or "
            f"tfds:NAME. For data of your own, use --data {folder}"
        )
    if not isinstance(data, str | os.PathLike):
        return read_objects(data, class_names)
    if class_names is not None:
        raise ValueError("class_names is for arrays and sources; files carry their own names.")
    if isinstance(data, str) and is_name(data):
        if data.startswith("tfds:"):
            return read_tfds(data.removeprefix("tfds:"), folder)
        if folder is not None and not folder.is_dir():
            raise ValueError(f"--data-dir {folder} is not a folder.")
        return read_sample() if data == "sample" else read_published(data, folder)

    path = Path(data).expanduser()
    if not path.exists() or data == "":
        raise ValueError(
            f"There is no file or folder {os.fspath(data)!r}, and it is none of the named sets: "
            f"{', '.join(_NAMES)}, tfds:NAME."
        )
    if path.is_dir():
        return read_idx(files) if (files := find_idx_files(path)) else read_folder(path)
    if path.suffix.lower() == ".npz":
        return read_npz(path)
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return read_table(path)
    raise ValueError(f"{path} is not a folder, or a .csv, .tsv or .npz file. Unpack or convert it.")
