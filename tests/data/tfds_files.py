"""Local files that TensorFlow Datasets takes for the published ones."""

import hashlib
import importlib.util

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
