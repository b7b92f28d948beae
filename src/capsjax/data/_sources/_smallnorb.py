"""smallNORB: stereo pairs of toys under many views, read from its six original files."""

import hashlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from capsjax._errors import InputError
from capsjax._files import cache_folder
from capsjax.data._listing import Listing, Row
from capsjax.data._preprocessing import Preprocessing
from capsjax.data._sources._arrays import examples_in
from capsjax.data._sources._builtin import download
from capsjax.data._sources._idx import unpack

NAMES = ("smallnorb", "smallnorb:azimuth", "smallnorb:elevation")
CLASS_NAMES = ("four-legged animals", "human figures", "airplanes", "trucks", "cars")
URL = "https://cs.nyu.edu/~ylclab/data/norb-v1.0-small/"
STEMS = {
    "train": "smallnorb-5x46789x9x18x6x2x96x96-training",
    "test": "smallnorb-5x01235x9x18x6x2x96x96-testing",
}
# The SHA-256 of each gzipped file.
CHECKSUMS = {
    ("train", "dat"): "5ffd6272a07d32695ee1082a26a41a93a37aab8c28da047f8c34ed348d214873",
    ("train", "cat"): "2784e542c1922060691090952b6cd6278879a216c90f81476f0f00256d42cdaa",
    ("train", "info"): "de7eb932ebe7a4ee16217fead60660d0eb3d23632c2f4d1c51f88c501c17bf32",
    ("test", "dat"): "cf7104eed3e51174d2f65b66d1e5878b9da233b886f161b0d88f4510ba2c7474",
    ("test", "cat"): "ecaf6d5bb8c3bc5eab9cf0258f6d2198dd474e016e374836fc097f2e5ff509ff",
    ("test", "info"): "16adf314226327ee006d1a44db8cfef52773c06c829951d5653a9f6f310248a2",
}
# The number that opens a file of each type of entry.
MAGIC = {np.dtype("u1"): 0x1E3D4C55, np.dtype("<i4"): 0x1E3D4C54}

_PREPROCESSING = Preprocessing(size=(48, 48), channels=2, crop=32, standardize=True)
# Each kind of file's type of entry, and the shape of one example's part in it.
_CONTENTS: dict[str, tuple[np.dtype, tuple[int, ...]]] = {
    "dat": (np.dtype("u1"), (2, 96, 96)),
    "cat": (np.dtype("<i4"), ()),
    "info": (np.dtype("<i4"), (4,)),
}
# The paper's views to train on; the test split keeps all the others.
_FAMILIAR_VIEWS = {"azimuth": (15, 16, 17, 0, 1, 2), "elevation": (0, 1, 2)}
_VIEW_COUNTS = {"azimuth": 18, "elevation": 9}


class StereoPairs(NamedTuple):
    """One split: images `[n, 96, 96, 2]`, and what each shows. An azimuth's step is 20 degrees."""

    images: Any
    category: np.ndarray
    instance: np.ndarray
    elevation: np.ndarray
    azimuth: np.ndarray


def read_smallnorb(views: str, folder: Path | None) -> Listing:
    """Read the files in `folder`, or else those in the cache, downloading what is missing."""
    paths = {(split, kind): _locate(split, kind, folder) for split, kind in CHECKSUMS}
    splits = {split: _read_split(split, paths) for split in STEMS}
    found = examples_of(splits, views)
    if folder is None:  # Downloading has checked the checksums.
        return found
    others = [key for key, path in paths.items() if _sha256(path) != CHECKSUMS[key]]
    if not others:
        return found
    return found.noting(
        f"{len(others)} of the 6 files in {folder} are not the original, gzipped smallNORB files: "
        "their checksums differ. Figures may not compare with published ones."
    )


def examples_of(splits: Mapping[str, StereoPairs], views: str) -> Listing:
    """All the pairs, or only familiar `views` for training and only new ones for testing."""
    rows = []
    for split, pairs in splits.items():
        examples = examples_in(pairs.images)
        for k in _rows_of_views(pairs, split, views) if views else range(len(examples)):
            name = CLASS_NAMES[pairs.category[k]]
            rows.append(Row(examples[k], (name,), split, f"{name} {pairs.instance[k]}"))
    origins = {split: f"its {split} split" for split in splits}
    listing = Listing(rows, origins, CLASS_NAMES, _PREPROCESSING, holds_out_in_order=True)
    return listing.without_unused_classes()


def _rows_of_views(pairs: StereoPairs, split: str, views: str) -> np.ndarray:
    angles = getattr(pairs, views)
    if not np.isin(angles, range(_VIEW_COUNTS[views])).all():
        raise InputError(
            f"smallnorb:{views} needs every example's {views}, but the {split} split's info file "
            "holds other numbers. Use the original files, or --data smallnorb."
        )
    return np.flatnonzero(np.isin(angles, _FAMILIAR_VIEWS[views]) == (split == "train"))


def _locate(split: str, kind: str, folder: Path | None) -> Path:
    file = f"{STEMS[split]}-{kind}.mat"
    if folder is None:
        return download(URL, f"{file}.gz", CHECKSUMS[split, kind], cache_folder() / "smallnorb")
    for path in (folder / f"{file}.gz", folder / file):
        if path.is_file():
            return path
    raise InputError(f"{folder} has no {file}.gz or {file}, which smallnorb needs.")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_split(split: str, paths: Mapping[tuple[str, str], Path]) -> StereoPairs:
    arrays = {kind: _read_matrix(paths[split, kind], *_CONTENTS[kind]) for kind in _CONTENTS}
    for kind in ("cat", "info"):
        if len(arrays[kind]) != len(arrays["dat"]):
            raise InputError(
                f"{paths[split, kind]} describes {len(arrays[kind]):,} examples, but "
                f"{paths[split, 'dat']} holds {len(arrays['dat']):,}."
            )
    if not np.isin(arrays["cat"], range(len(CLASS_NAMES))).all():
        raise InputError(f"{paths[split, 'cat']} holds classes other than smallNORB's 0 to 4.")
    instance, elevation, azimuth, _ = arrays["info"].T
    images = np.moveaxis(arrays["dat"], 1, -1)
    return StereoPairs(images, arrays["cat"], instance, elevation, azimuth / 2)


def _read_matrix(path: Path, dtype: np.dtype, example: tuple[int, ...]) -> np.ndarray:
    """The array `[n, *example]` in a file. Its header is the magic number, rank and sides."""
    raw = unpack(path)
    rank = 1 + len(example)
    start = 4 * (2 + max(rank, 3))  # There is room for three sides at the least.
    header = np.frombuffer(raw[:start].ljust(start, b"\0"), "<i4").tolist()
    magic, stored_rank, count, *sides = header[: 2 + rank]
    if (magic, stored_rank, *sides) != (MAGIC[dtype], rank, *example):
        raise InputError(
            f"{path} is not the smallNORB file of that name: its header does not describe "
            f"{dtype} of shape [{', '.join(['n', *map(str, example)])}]."
        )
    length = start + count * math.prod(example) * dtype.itemsize
    if len(raw) != length:
        raise InputError(
            f"{path} is cut or corrupt: its header asks for {length:,} bytes, and it holds "
            f"{len(raw):,}."
        )
    return np.frombuffer(raw, dtype, offset=start).reshape(count, *example)
