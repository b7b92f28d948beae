"""Through the real TensorFlow Datasets, on local files in each set's own format."""

import importlib
import io
import os
import socket
import tarfile

import numpy as np
import pytest
import scipy.io
import tensorflow_datasets as tfds

from capsjax import data, training
from tests.data.formats import everything, write_idx, write_smallnorb
from tests.data.tfds_files import accept_files, needs_tensorflow, url_infos
from tests.helpers import TINY

RANDOM = np.random.default_rng(0)


def sorted_examples(*splits):
    return sorted(
        (int(label), np.round(image * 255).astype(np.uint8).tobytes())
        for split in splits
        for image, label in zip(everything(split), split.labels, strict=True)
    )


def assert_holds(split, images, labels):
    expected = sorted((int(y), x.tobytes()) for x, y in zip(images, labels, strict=True))
    assert sorted_examples(split) == expected


@needs_tensorflow
def test_mnist_digits_and_no_tensorflow_once_prepared(tmp_path, monkeypatch):
    digits = data.load().test
    images = np.uint8(np.round(255 * digits.images(range(100))[..., 0]))
    labels = digits.labels[:100]
    labels = np.maximum(labels, 1)  # As in emnist/letters, the class 0 is declared and not used.
    write_idx(tmp_path, {"train": (images, labels), "t10k": (images[:20], labels[:20])})
    accept_files("mnist", tmp_path, monkeypatch)
    module = importlib.import_module(tfds.builder_cls("mnist").__module__)
    monkeypatch.setattr(module, "_TRAIN_EXAMPLES", 100)
    monkeypatch.setattr(module, "_TEST_EXAMPLES", 20)
    loaded = data.load("tfds:mnist", data_dir=tmp_path)
    assert_holds(loaded.test, images[:20], labels[:20] - 1)
    assert loaded.class_names == tuple("123456789") and "no example has: 0" in loaded.describe()
    monkeypatch.setattr("capsjax.data._sources._tfds._prepare", None)
    assert len(data.load("tfds:mnist", data_dir=tmp_path).test) == 20


@needs_tensorflow
@pytest.mark.skipif("CAPSJAX_MNIST" not in os.environ, reason="needs a folder of the MNIST files")
def test_all_of_mnist_equals_its_idx_files(tmp_path):
    for info in url_infos("mnist").values():
        (tmp_path / info.filename).symlink_to(f"{os.environ['CAPSJAX_MNIST']}/{info.filename}")
    ours, theirs = (data.load(name, data_dir=tmp_path) for name in ("mnist", "tfds:mnist"))
    assert sorted_examples(ours.test) == sorted_examples(theirs.test)
    assert len(theirs.train) + len(theirs.validation) == 60_000


@needs_tensorflow
def test_smallnorb_is_the_same_as_from_its_files(tmp_path, monkeypatch):
    accept_files("smallnorb", write_smallnorb(tmp_path), monkeypatch)
    for name in ("smallnorb", "smallnorb:azimuth", "smallnorb:elevation"):
        ours, theirs = (data.load(x, data_dir=tmp_path) for x in (name, f"tfds:{name}"))
        assert (ours.class_names, ours.preprocessing) == (theirs.class_names, theirs.preprocessing)
        for split in ("train", "validation", "test"):
            assert sorted_examples(getattr(ours, split)) == sorted_examples(getattr(theirs, split))

    run = training.train(
        "tfds:smallnorb", tmp_path / "run", data_dir=tmp_path, progress=False, **TINY
    )
    assert run.model.input_shape == (32, 32, 2)
    assert (run.settings.jitter, run.settings.shift) == (0.4, 0)
    assert training.evaluate(run.path, multi_crop=True).examples == 180


@needs_tensorflow
def test_cifar10(tmp_path, monkeypatch):
    images, labels = RANDOM.integers(256, size=(10, 3, 32, 32), dtype=np.uint8), np.arange(10)
    records = np.column_stack([labels, images.reshape(10, -1)]).astype(np.uint8).tobytes()
    files = {f"data_batch_{k}.bin": records for k in range(1, 6)} | {"test_batch.bin": records}
    files["batches.meta.txt"] = "\n".join("abcdefghij").encode()
    with tarfile.open(tmp_path / "cifar-10-binary.tar.gz", "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    accept_files("cifar10", tmp_path, monkeypatch)
    loaded = data.load("tfds:cifar10", data_dir=tmp_path)
    assert (loaded.class_names, loaded.preprocessing.input_shape) == (
        tuple("abcdefghij"),
        (24, 24, 3),
    )
    assert_holds(loaded.test, np.moveaxis(images, 1, -1), labels)


@needs_tensorflow
def test_svhn(tmp_path, monkeypatch):
    images, labels = RANDOM.integers(256, size=(20, 32, 32, 3), dtype=np.uint8), np.arange(20) % 10
    for info in url_infos("svhn_cropped").values():
        arrays = {"X": np.moveaxis(images, 0, -1), "y": np.where(labels, labels, 10)[:, None]}
        scipy.io.savemat(tmp_path / info.filename, arrays)
    accept_files("svhn_cropped", tmp_path, monkeypatch)
    assert_holds(data.load("tfds:svhn_cropped", data_dir=tmp_path).test, images, labels)


def test_a_set_is_prepared_in_capsjaxs_own_cache(tmp_path, monkeypatch):
    def prepare(_, builder, folder):
        raise OSError(builder.data_dir)

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr("capsjax.data._sources._tfds._prepare", prepare)
    with pytest.raises(OSError, match=f"^{os.environ['CAPSJAX_CACHE']}/tfds/cifar10"):
        data.load("tfds:cifar10")
    assert not list(tmp_path.iterdir())


def test_missing_tensorflow_names_the_remedy(tmp_path, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda x, *rest: None if x == "tensorflow" else find_spec(x, *rest),
    )
    with pytest.raises(ValueError, match="pip install tensorflow"):
        data.load("tfds:cifar10", data_dir=tmp_path)


@needs_tensorflow
def test_no_network_names_the_remedy(tmp_path, monkeypatch):
    def offline(*_, **__):
        raise socket.gaierror("no network")

    monkeypatch.setattr("urllib.request.urlopen", offline)
    with pytest.raises(OSError, match=r"Cannot reach .*--data-dir: cifar-10-binary.tar.gz"):
        data.load("tfds:cifar10", data_dir=tmp_path)


@pytest.mark.parametrize(
    ("name", "message"), [("cifar1", "Did you mean cifar10"), ("rock_you", "not a set of images")]
)
def test_unusable_sets_are_named(name, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        data.load(f"tfds:{name}", data_dir=tmp_path)
