import functools
import gzip
import hashlib
import http.server
import sys
import threading

import jax
import numpy as np
import pytest

from capsjax import data
from capsjax.data._augment import Augmentation, augment, crops, network_input
from capsjax.data._sources import _builtin
from tests.data.formats import write_idx
from tests.helpers import assert_close, stripes


def test_the_bundled_digits():
    digits = data.load()
    assert (len(digits.train) + len(digits.validation), len(digits.test)) == (10_000, 2_000)
    assert digits.test.labels[:5].tolist() == [7, 2, 1, 0, 4]
    assert digits.class_names == tuple("0123456789")


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Small files stand in for MNIST, on a server of this machine."""
    splits = {"train": (stripes(40)[0], np.arange(40) % 10), "t10k": stripes(6)}
    folder = write_idx(tmp_path / "mirror", splits)
    files = {
        path.stem: tuple(
            hashlib.sha256(x).hexdigest()
            for x in (path.read_bytes(), gzip.decompress(path.read_bytes()))
        )
        for path in folder.iterdir()
    }
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        published = _builtin.PUBLISHED["mnist"]._replace(url=url, files=files)
        monkeypatch.setitem(_builtin.PUBLISHED, "mnist", published)
        monkeypatch.setenv("CAPSJAX_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def test_downloads_once_into_the_cache(mirror):
    assert len(data.load("mnist").test) == 6
    for path in mirror.iterdir():
        path.unlink()
    assert len(data.load("mnist").test) == 6


def test_a_wrong_or_missing_download_names_the_remedy(mirror):
    (mirror / "t10k-labels-idx1-ubyte.gz").write_bytes(b"other")
    with pytest.raises(OSError, match=r"checksum is wrong.*--data-dir"):
        data.load("mnist")
    (mirror / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(OSError, match=r"Could not download.*--data-dir"):
        data.load("mnist")


def test_local_files_are_checked_unpacked(mirror):
    path = mirror / "t10k-labels-idx1-ubyte.gz"
    raw = gzip.decompress(path.read_bytes())
    path.write_bytes(gzip.compress(raw, mtime=12345))
    assert len(data.load("mnist", data_dir=mirror).test) == 6
    path.write_bytes(gzip.compress(raw[:-1] + b"\x09"))
    with pytest.raises(ValueError, match="checksum differs"):
        data.load("mnist", data_dir=mirror)


def test_multimnist_overlays_two_different_digits():
    split = data.load("multimnist:sample").test
    assert (split.labels.sum(-1) == 2).all()
    parts = split._read_parts(np.arange(50))
    assert_close(split.images(range(50)), np.minimum(parts[:, 0] + parts[:, 1], 1))
    # The first test digit is a 7, and the parts are in the order of their classes.
    place = np.flatnonzero(split.labels[0]).tolist().index(7)
    assert_close(parts[0, place].sum(), data.load().test.images([0]).sum(), 1e-4)
    assert data.load("multimnist:sample", image_size=20).test._read_parts([0]).shape == (
        1,
        2,
        20,
        20,
        1,
    )


def test_affine_mnist_only_shifts_its_training_digits():
    plain, affine = data.load(), data.load("affine_mnist:sample")

    def ink_ratio(name):
        after, before = (getattr(x, name).images(range(99)).sum((1, 2, 3)) for x in (affine, plain))
        return after / before

    assert_close(ink_ratio("train"), np.ones(99), 1e-4)
    assert 0.6 < ink_ratio("test").min() < 0.85 < 1.15 < ink_ratio("test").max() < 1.5


@pytest.mark.parametrize("name", ["multimnist:sample", "affine_mnist:sample"])
def test_generated_sets_follow_their_seed(name):
    first, again, other = (data.load(name, seed=seed).test.images(range(5)) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def augmented_dots(how, crop=None):
    image = np.zeros((21, 21, 1), np.float32)
    image[10, 16] = 1
    preprocessing = data.Preprocessing(size=(21, 21), channels=1, crop=crop)
    keys = jax.random.split(jax.random.key(0), 300)
    images = np.asarray(jax.vmap(lambda key: augment(key, image, how, preprocessing))(keys))
    return {np.unravel_index(x.argmax(), x.shape[:2]) for x in images}


def test_augmentations_move_a_dot_as_far_as_they_say():
    assert augmented_dots(Augmentation()) == {(10, 16)}
    assert augmented_dots(Augmentation(shift=1)) == {(9 + y, 15 + x) for y, x in np.ndindex(3, 3)}
    assert augmented_dots(Augmentation(), 20) == {(9 + y, 15 + x) for y, x in np.ndindex(2, 2)}
    assert augmented_dots(Augmentation(flip=True)) == {(10, 16), (10, 4)}
    assert {y for y, _ in augmented_dots(Augmentation(rotate=30))} == set(range(7, 14))
    assert augmented_dots(Augmentation(zoom=0.2)) == {(10, 15), (10, 16), (10, 17)}


def test_crops_and_standardisation():
    preprocessing = data.Preprocessing(size=(48, 48), channels=2, crop=32, standardize=True)
    images = np.random.default_rng(0).random((3, 48, 48, 2))
    assert np.array_equal(crops(images, preprocessing)[0], images[:, 8:40, 8:40])
    assert len({x.tobytes() for x in crops(images, preprocessing, several=True)}) == 13
    assert_close(np.std(network_input(images, preprocessing), (1, 2, 3)), np.ones(3), 1e-3)


def test_tfds_names_the_package_that_some_systems_lack(monkeypatch):
    monkeypatch.setitem(sys.modules, "array_record", None)
    with pytest.raises(ValueError, match="array_record, which is not installed"):
        data.load("tfds:mnist")


def test_a_turned_crop_has_no_black_corners():
    stored = data.Preprocessing(size=(12, 12), channels=1, crop=10)
    change = functools.partial(augment, how=Augmentation(rotate=45, zoom=0.3), preprocessing=stored)
    keys = jax.random.split(jax.random.key(0), 8)
    assert_close(jax.vmap(change)(keys, np.ones((8, 12, 12, 1))), np.ones((8, 10, 10, 1)))
