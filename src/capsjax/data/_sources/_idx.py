"""Folders of IDX files, the format of MNIST and its kin."""

import dataclasses
import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from capsjax._errors import InputError
from capsjax.data._listing import Listing, split_name
from capsjax.data._options import Options
from capsjax.data._sources._arrays import read_objects
from capsjax.data._sources._files import visible_entries

_NAME = re.compile(r"(.*?)[-_.]?(images|labels)[-_.]idx\d[-_.][a-z]+(\.gz)?", re.IGNORECASE)
_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}

# The file for each split and role, such as ("test", "labels").
IdxFiles = dict[tuple[str, str], Path]


def find_idx_files(folder: Path) -> IdxFiles:
    """The IDX files in a folder, gzipped or not; empty if it has none."""
    files: IdxFiles = {}
    prefixes: dict[str, str] = {}
    for path in visible_entries(folder):
        if path.is_file() and (match := _NAME.fullmatch(path.name)):
            prefix = match[1].lower()
            split = next(filter(None, map(split_name, re.split("[-_.]", prefix))), "train")
            if prefixes.setdefault(split, prefix) != prefix:
                raise InputError(
                    f"{folder} holds two {split} sets, {prefixes[split]!r} and {prefix!r}. "
                    "Keep each data set in a folder of its own."
                )
            files.setdefault((split, match[2].lower()), path)
    return files


def unpack(path: Path) -> bytes:
    """A file's bytes, unzipped if they are zipped, whatever its name."""
    raw = path.read_bytes()
    try:
        return gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is corrupt: {error}.") from None


def parse_idx(raw: bytes, path: Path) -> np.ndarray:
    """The array in an IDX file's bytes."""
    if len(raw) < 4 or raw[:2] != b"\0\0" or raw[2] not in _DTYPES or len(raw) < 4 + 4 * raw[3]:
        raise InputError(f"{path} is not an IDX file.")
    dtype = np.dtype(_DTYPES[raw[2]])
    start = 4 + 4 * raw[3]
    shape = np.frombuffer(raw[4:start], ">u4").tolist()
    if len(raw) - start != math.prod(shape) * dtype.itemsize:
        raise InputError(f"{path} is corrupt: its length does not fit its shape, {shape}.")
    return np.frombuffer(raw, dtype, offset=start).reshape(shape)


def read_idx(files: IdxFiles, options: Options) -> Listing:
    """Read each split's images and labels."""
    splits, notes = {}, []
    for (split, _), path in files.items():
        if split not in splits:
            pair = [files.get((split, role)) for role in ("images", "labels")]
            if None in pair:
                raise InputError(f"{path} needs both an images and a labels file; one is missing.")
            images, labels = (parse_idx(unpack(file), file) for file in pair if file)
            if labels.ndim == 2 and labels.shape[1] > 1 and labels.max() > 1:  # As in QMNIST.
                notes.append(f"Left out all but the first column of {pair[1]}.")
                labels = labels[:, 0]
            splits[split] = (images, labels)
    if images.ndim == 3 and not options.axes:  # The format's pictures.
        options = dataclasses.replace(options, axes="nhw")
    return read_objects(splits, options).noting(*notes)
