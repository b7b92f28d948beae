"""Local files that TensorFlow Datasets takes for the published ones."""

import gzip
import hashlib
import importlib.util

import numpy as np
import pytest
import tensorflow_datasets as tfds

needs_tensorflow = pytest.mark.skipif(
    importlib.util.find_spec("tensorflow") is None, reason="preparing a set needs TensorFlow"
)


def url_infos(name):
    return tfds.builder_cls(name).url_infos


def accept_files(name, folder, monkeypatch):
    """Have TFDS take the files in a folder for the published ones."""
    for info in url_infos(name).values():
        content = (folder / info.filename).read_bytes()
        monkeypatch.setattr(info, "size", type(info.size)(len(content)))
        monkeypatch.setattr(info, "checksum", hashlib.sha256(content).hexdigest())


def write_smallnorb(folder, count, monkeypatch):
    """Flat stereo pairs whose brightness is their row, with every class and view."""
    views = np.arange(count)
    arrays = {
        "dat": np.broadcast_to(
            np.uint8([views, 255 - views]).T[..., None, None], (count, 2, 96, 96)
        ),
        "cat": np.int32(views % 5),
        "info": np.int32([0 * views, views % 9, 2 * (views % 18), 0 * views]).T,
    }
    for info in url_infos("smallnorb").values():
        array = arrays[info.filename.split("-")[-1].split(".")[0]]
        magic = 507333717 if array.dtype == np.uint8 else 507333716
        header = np.array([magic, array.ndim, *array.shape, *[1] * (3 - array.ndim)], "<i4")
        (folder / info.filename).write_bytes(gzip.compress(header.tobytes() + array.tobytes()))
    accept_files("smallnorb", folder, monkeypatch)
