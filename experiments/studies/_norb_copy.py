"""Writes a JPEG copy of smallNORB in the format of the original files.

The copy has the folders `train` and `test`, with files such as `000002_airplane_04_lt.jpg`: row 2
of the original, object 4, left eye. The test rows are in order of their views. The training rows
were shuffled, so their angles are lost.
"""

from pathlib import Path

import numpy as np
from PIL import Image

from capsjax.data._sources._smallnorb import MAGIC, STEMS

# Of the five test objects in a class, these stand in for the training objects where angles count.
_SEEN_OBJECTS = (2, 3, 5)
_UNKNOWN = -1

Arrays = dict[str, np.ndarray]


def write_files(copy: Path, folder: Path, *, with_angles: bool) -> None:
    """Write the six files. With `with_angles`, both splits are made of the test objects."""
    test = _read(copy / "test", has_angles=True)
    if with_angles:
        is_seen = np.isin(test["info"][:, 0], _SEEN_OBJECTS)
        train = {kind: x[is_seen] for kind, x in test.items()}
        test = {kind: x[~is_seen] for kind, x in test.items()}
    else:
        train = _read(copy / "train", has_angles=False)
    folder.mkdir(parents=True, exist_ok=True)
    for split, arrays in (("train", train), ("test", test)):
        for kind, x in arrays.items():
            header = np.array([MAGIC[x.dtype], x.ndim, *x.shape, *[1] * (3 - x.ndim)], "<i4")
            (folder / f"{STEMS[split]}-{kind}.mat").write_bytes(header.tobytes() + x.tobytes())


def _read(folder: Path, *, has_angles: bool) -> Arrays:
    lefts = sorted(folder.glob("*_lt.jpg"))
    rights = [path.with_name(path.name.replace("_lt", "_rt")) for path in lefts]
    pairs = [[_grey(left), _grey(right)] for left, right in zip(lefts, rights, strict=True)]
    rows, objects = np.array([path.name.split("_")[0:3:2] for path in lefts], int).T
    views = [rows // 540 % 9, 2 * (rows // 30 % 18), rows // 5 % 6]
    if not has_angles:
        views = [np.full_like(rows, _UNKNOWN)] * 3
    return {
        "dat": np.array(pairs, np.uint8),
        "cat": (rows % 5).astype("<i4"),
        "info": np.stack([objects, *views], -1).astype("<i4"),
    }


def _grey(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(image.convert("L"))
