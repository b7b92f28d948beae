import functools
import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest

from capsjax import data, training
from capsjax.cli import main
from capsjax.data._sources import _smallnorb
from tests.data.formats import write_smallnorb
from tests.helpers import TINY


@pytest.fixture
def folder(tmp_path):
    return write_smallnorb(tmp_path / "files")


def rows_of(split):
    return np.round(split.images(range(len(split)))[:, 0, 0, 0] * 255).astype(int).tolist()


def file_of(folder, ending):
    (path,) = folder.glob(f"*-{ending}.mat.gz")
    return path


def test_the_eyes_are_channels_and_the_first_objects_validate(folder):
    dataset = data.load("smallnorb", data_dir=folder)
    assert dataset.class_names[2:] == ("airplanes", "trucks", "cars")
    assert dataset.preprocessing.input_shape == (32, 32, 2)
    np.testing.assert_allclose(255 * dataset.test.images([7])[0, 0, 0], [7, 248], atol=1e-3)
    assert rows_of(dataset.test) == list(range(180))
    assert dataset.test.labels.tolist() == [row % 5 for row in range(180)]
    assert rows_of(dataset.train) == list(range(90, 180))
    assert rows_of(dataset.validation) == list(range(90))
    assert "not the original" in dataset.notes[0]


@pytest.mark.parametrize(
    ("views", "period", "familiar"),
    [("azimuth", 18, {15, 16, 17, 0, 1, 2}), ("elevation", 9, {0, 1, 2})],
)
def test_only_new_views_are_tested(folder, views, period, familiar):
    dataset = data.load(f"smallnorb:{views}", data_dir=folder)
    for split in (dataset.train, dataset.validation):
        assert {row % period for row in rows_of(split)} == familiar
    assert {row % period for row in rows_of(dataset.test)} == set(range(period)) - familiar


def test_unzipped_files_are_the_same(folder):
    expected = rows_of(data.load("smallnorb", data_dir=folder).train)
    for path in list(folder.iterdir()):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    assert rows_of(data.load("smallnorb", data_dir=folder).train) == expected


def test_the_originals_are_downloaded_once_and_get_no_note(folder, tmp_path, monkeypatch):
    for split, kind in _smallnorb.CHECKSUMS:
        content = file_of(folder, f"{split}ing-{kind}").read_bytes()
        digest = hashlib.sha256(content).hexdigest()
        monkeypatch.setitem(_smallnorb.CHECKSUMS, (split, kind), digest)
    monkeypatch.setenv("CAPSJAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(_smallnorb, "URL", f"http://127.0.0.1:{server.server_port}/")
        data.load("smallnorb")
        server.shutdown()
    assert not any("original" in note for note in data.load("smallnorb").notes)


def unzipped(change):
    return lambda content: change(gzip.decompress(content))


@pytest.mark.parametrize(
    ("ending", "change", "message"),
    [
        ("testing-dat", lambda x: x[: len(x) // 2], "is corrupt"),
        ("testing-dat", unzipped(lambda x: x[:-1]), "is cut or corrupt"),
        ("training-cat", lambda x: b"", "is not the smallNORB file"),
        ("training-info", lambda x: b"<html>Not found</html>", "is not the smallNORB file"),
        ("testing-cat", unzipped(lambda x: x[:-4] + b"\5\0\0\0"), "classes other than"),
        ("testing-cat", unzipped(lambda x: x[:8] + b"\1\0\0\0" + x[12:24]), "describes 1 ex"),
    ],
)
def test_a_bad_file_is_named(folder, ending, change, message):
    path = file_of(folder, ending)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ValueError, match=rf"{ending}\.mat\.gz .*{message}"):
        data.load("smallnorb", data_dir=folder)


def test_a_missing_file_is_named(folder):
    file_of(folder, "testing-info").unlink()
    with pytest.raises(ValueError, match=r"has no smallnorb-\S*-testing-info\.mat\.gz"):
        data.load("smallnorb", data_dir=folder)


def test_unknown_angles_cannot_be_split_by(folder):
    path = file_of(folder, "training-info")
    path.write_bytes(gzip.decompress(path.read_bytes())[:-12] + b"\xff" * 12)
    assert len(data.load("smallnorb", data_dir=folder).test) == 180
    with pytest.raises(ValueError, match="needs every example's azimuth"):
        data.load("smallnorb:azimuth", data_dir=folder)


def test_a_run_without_validation_keeps_its_last_weights(folder, tmp_path, capsys):
    settings = TINY | {"data_dir": folder, "validation_share": 0, "progress": False}
    run = training.train("smallnorb", tmp_path / "run", **settings)
    assert (run.result["best_step"], run.result["validation_accuracy"]) == (6, None)
    assert (run.settings.jitter, run.settings.shift) == (0.4, 0)
    assert training.evaluate(run.path, split="train").examples == 180
    assert training.evaluate(run.path).accuracy == run.result["test_accuracy"]
    assert training.train("smallnorb", tmp_path / "run", **settings).result == run.result
    assert main(["evaluate", str(run.path), "--split", "validation"]) != 0
    assert "no validation split. Give --split test" in capsys.readouterr().err
    with pytest.raises(ValueError, match="patience needs a validation split"):
        training.train("smallnorb", tmp_path / "other", patience=1, **settings)
    with pytest.raises(ValueError, match="their sum above 0"):
        data.load("smallnorb", data_dir=folder, validation_share=0, test_share=0)
