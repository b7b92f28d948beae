"""Each figure has its interval and its baselines, and nothing private or edited is touched."""

import json
import re
import shutil

import numpy as np
import pytest
from scipy import stats
from sklearn.neighbors import KNeighborsClassifier

from capsjax import data, training
from capsjax._tasks._intervals import by_jackknife, of_share
from capsjax.cli import main
from tests.data.test_leaks import table
from tests.helpers import assert_close, discs, stripes, write_folder
from tests.training import own
from tests.training.steps import configure
from tests.training.test_new_inputs import QUICK
from tests.training.test_stored import STORED


def test_an_interval_is_as_wide_as_its_groups_make_it():
    is_right = np.arange(100) < 80
    wilson = stats.binomtest(80, 100).proportion_ci(method="wilson")
    assert_close(of_share(is_right, np.arange(100)), tuple(wilson))
    low, high = of_share(is_right, np.arange(100) // 10)  # Eight of ten patients, wholly.
    assert low < 0.49 and high > 0.94
    assert_close(of_share(is_right[:50], np.arange(50) // 10)[0], 5 / (5 + 1.96**2), 1e-3)
    errors = np.random.default_rng(0).uniform(3, 5, 30)
    expected = stats.t.interval(0.95, 29, errors.mean(), stats.sem(errors))
    assert_close(by_jackknife(lambda rows: errors[rows].mean(), np.arange(30)), expected)


def test_the_baselines_are_on_the_runs_own_splits_and_a_winner_is_named(tmp_path):
    random = np.random.default_rng(0)
    labels = np.int32(np.arange(300) % 3 == 0)
    signals = random.standard_normal((300, 12)) + labels[:, None]
    dataset = data.load((signals, labels), axes="nl")
    result = training.train(dataset, tmp_path, learning_rate=1e-9, **QUICK).result
    train, test = (list(x.sources) for x in (dataset.train, dataset.test))
    neighbour = KNeighborsClassifier(1).fit(signals[train], labels[train])
    assert_close(
        result["baselines"]["nearest_neighbour"], neighbour.score(signals[test], labels[test])
    )
    assert_close(result["baselines"]["constant"], 2 / 3)
    assert result["baselines"]["linear"] > 0.85
    assert "A linear model beats this network" in " ".join(result["warnings"])
    assert result["interval"][0] < result["test_accuracy"] < result["interval"][1]


def test_evaluate_says_when_the_constant_wins(trained, tmp_path, caplog):
    images, labels = stripes(30, seed=5)
    write_folder(tmp_path, images, np.zeros_like(labels), trained.class_names[-1:])
    assert training.evaluate(trained, tmp_path).baselines["constant"] == 1
    assert "A constant beats this network" in caplog.text


def test_the_baselines_of_numbers_and_of_masks(tmp_path):
    signals = np.random.default_rng(0).standard_normal((200, 10))
    run = training.train(
        (signals, 5 * signals[:, 3] + 100), tmp_path / "a", axes="nl", task="regression", **QUICK
    )
    found = run.result["baselines"]
    assert found["linear"] < 0.1 < found["nearest_neighbour"] < found["constant"]
    images, masks = discs(20)
    result = training.train(
        images, tmp_path / "b", masks=masks, preset="unet", channels=1, steps=1, progress=False
    ).result
    assert result["baselines"]["nearest_neighbour"] == result["baselines"]["linear"] == 1
    assert result["baselines"]["constant"] == result["test_baseline_dice"] < 0.3


def test_no_default_moves_an_example_whose_target_is_a_number():
    dataset = data.load((stripes()[0], np.arange(30.0)), task="regression")
    assert not any(vars(configure(dataset, preset="efficient")[2].augmentation).values())


def test_a_run_knows_its_patients_without_their_ids(tmp_path):
    path = table(tmp_path, "patient", lambda k: f"Secret{k // 4}")
    rows = path.read_text().splitlines()
    path.write_text("\n".join(x for k, x in enumerate(rows, -1) if k < 0 or (k < 80 and k % 4)))
    run = training.train(path, tmp_path / "run", model=own.Linear, steps=1, progress=False)
    assert not any(b"Secret" in x.read_bytes() for x in run.path.glob("*.json"))
    assert (run.result["test_examples"], run.result["groups"]) == (6, 2)
    path.write_text("\n".join(rows))
    found = training.evaluate(run, path)
    assert (found.examples, found.groups) == (4 * (2 + 2 + 4), 8)
    assert "leave out 64 of the 96 examples: the weights were trained on 48" in found.notes[0]


def test_a_damaged_manifest_is_named(trained, tmp_path):
    manifest = shutil.copytree(trained.path, tmp_path / "run") / "manifest.json"
    fields = json.loads(manifest.read_text())
    fields["splits"]["test"][0][5] = "0" * 24
    manifest.write_text(json.dumps(fields))
    with pytest.raises(ValueError, match=r"manifest\.json is damaged"):
        training.evaluate(tmp_path / "run")


def test_an_edited_table_is_kept_and_so_are_an_older_runs_outputs(trained, tmp_path, monkeypatch):
    training.evaluate(trained, out=tmp_path / "out")
    with (tmp_path / "out/examples.csv").open("a") as file:
        file.write("checked by hand\n")
    with pytest.raises(ValueError, match=r"examples\.csv exists"):
        training.evaluate(trained, out=tmp_path / "out")
    older = shutil.copytree(STORED / "runs/4-table", tmp_path / "older")
    np.savez(older / "poses.npz", poses=[1])
    assert main(["embed", str(older), str(STORED / "data/table/images")]) == 0
    assert np.load(older / "earlier-poses.npz")["poses"] == [1]
    monkeypatch.setenv("CAPSJAX_CACHE", str(tmp_path / "another machine"))
    assert main(["embed", str(older), str(STORED / "data/table/images")]) == 0


def test_an_export_holds_no_path_and_a_wrong_one_is_not_kept(trained, tmp_path, monkeypatch):
    content = training.export(trained, tmp_path / "model.stablehlo").read_bytes()
    assert not re.search(rb"\w{3}\.py\b", content)
    from capsjax import _onnx

    convert = _onnx.to_onnx
    monkeypatch.setattr(_onnx, "to_onnx", lambda f, *args: convert(lambda x: f(0 * x), *args))
    with pytest.raises(ValueError, match="The export gives other"):
        training.export(trained, tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()


def test_pictures_of_another_range_are_refused_until_it_is_named(trained):
    images, labels = stripes(3, seed=4)
    deep = np.uint16(images) * 16
    with pytest.raises(ValueError, match="--pixel-range 0 4095"):
        training.predict(trained, deep)
    (found,) = training.predict(trained, deep[:1], pixel_range=(0, 4080))
    assert_close(found.activations, training.predict(trained, images[:1])[0].activations)
    names = np.array(trained.class_names)[labels]
    assert training.evaluate(trained, (deep, names), pixel_range=(0, 4080)).accuracy == 1


def test_dark_digits_for_a_shipped_network():
    digits = data.load().test
    dark = np.uint8(255 - 255 * digits.images([0]))
    with pytest.raises(ValueError, match="--pixel-range 255 0"):
        training.predict("pretrained:matrix-small", dark)
    (found,) = training.predict("pretrained:matrix-small", dark, pixel_range=(255, 0))
    assert found.label == str(digits.labels[0])
