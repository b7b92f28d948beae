"""Every study in its quick mode. Where runs differ only in a setting, a few stand for all."""

import collections
import itertools
import json
import re
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image
from scipy.spatial.transform import Rotation

from capsjax import data, models, training
from experiments.studies import (
    accuracy,
    cells,
    digits,
    few,
    fgsm,
    heads,
    iterations,
    many,
    multimnist,
    objects,
    parts,
    report,
    residual,
    rules,
    scratch,
    smallnorb,
    solids,
    turning,
    viewpoint,
)
from experiments.studies._lab import RESULTS, Lab, command
from experiments.studies._measures import matched_cnn, thinned
from experiments.studies._tables import read, spread
from tests.helpers import assert_close, read_back, stripes

pytestmark = pytest.mark.whole

RECORD = {"preset", "data", "test_examples", "settings", "seed", "commit", "hardware", "seconds"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture
def quick(runs, tmp_path, monkeypatch, capsys):
    """Run a study's command; return its results and the rows of the table that it prints."""

    def run(study, *flags):
        name = study.__name__.rpartition(".")[2]
        flags = ["--budget", "quick", "--runs", runs, "--out", tmp_path, *flags]
        monkeypatch.setattr("sys.argv", [name, *map(str, flags)])
        command(name, study.main, study.render, study.__doc__)
        results = read(tmp_path / "quick" / name)
        assert all(x.keys() >= RECORD for x in results.values())
        return results, capsys.readouterr().out.strip().splitlines()[2:]

    return run


def test_accuracy(quick):
    results, rows = quick(accuracy, "--only", "capsnet", "cnn-fashion")
    assert list(results) == ["capsnet-mnist", "cnn-fashion_mnist"]
    assert results["capsnet-mnist"]["data"] == "sample"
    assert f"**{100 * results['capsnet-mnist']['test_accuracy']:.2f}** | 2 x 16" in rows[0]


def test_digits(quick):
    results, rows = quick(digits, "--only", "rule-uniform")
    assert results["rule-uniform"]["settings"]["routing"] == "uniform"
    assert len(rows) == 1


def test_iterations(quick):
    results, rows = quick(iterations, "--only", "dynamic-1", "dynamic-3", "longer-em-2")
    assert results["longer-em-2-seed0"]["steps"] == 3 * results["dynamic-1-seed0"]["steps"]
    assert results["dynamic-1-seed0"]["settings"]["iterations"] == 1
    assert results["dynamic-1-seed0"]["coupling_entropy"] == [pytest.approx(1, abs=1e-5)]
    assert len(rows) == 3


def test_rules(quick):
    results, rows = quick(rules, "--only", "uniform", "dynamic")
    assert results["uniform-seed0"]["coupling_entropy"] == [pytest.approx(1, abs=1e-5)]
    assert len(rows) == 2


def test_viewpoint(quick):
    results, rows = quick(viewpoint, "--only", "dynamic", "cnn-dynamic")
    assert {x["data"] for x in results.values()} == {"affine_mnist:sample"}
    assert [x["preset"] for x in results.values()] == ["cnn", "capsnet"]
    assert rows[1].startswith("| `cnn`, matched to `dynamic` |")


def test_parts(quick):
    results, rows = quick(parts, "--only", "em", "cnn", "trained-dynamic")
    assert results["trained-dynamic"]["data"] == "affine_mnist:sample"
    assert 0 < results["em-seed0"]["auroc_activation_2"] < 1
    assert 0 < results["cnn-seed0"]["auroc_logit_4"] < 1
    assert rows[1].startswith("| 2 steps, `em` |")
    assert len(rows) == 4


def test_multimnist(quick, tmp_path):
    results, rows = quick(multimnist)
    assert results["cnn"]["settings"]["batch_size"] == results["capsnet"]["settings"]["batch_size"]
    assert (tmp_path / "quick/multimnist/reconstructions.png").stat().st_size > 10_000
    assert len(rows) == 2


def test_fgsm(quick):
    results, rows = quick(fgsm, "--only", "capsnet", "cnn")
    assert all(len(x["accuracies"]) == len(fgsm.EPSILONS) for x in results.values())
    assert all(x["accuracies"][-1] <= x["accuracies"][0] for x in results.values())
    assert len(rows) == 2


def test_heads(quick):
    results, rows = quick(heads, "--only", "max-pool")
    assert results["max-pool"]["settings"]["head"] == "max_pool"
    assert len(rows) == 1


def test_scratch(quick):
    results, rows = quick(scratch, "--only", "cifar-cnn")
    assert results["cifar-cnn"]["data"] == "cifar"
    assert len(rows) == 1


def test_few(quick):
    results, rows = quick(few, "--only", "10-cnn")
    assert results["10-cnn-seed0"]["data"] == "mnist, 10 a class"
    assert rows == [f"| 10 | 2 | - | {100 * results['10-cnn-seed0']['test_accuracy']:.2f} |"]


def test_many(quick):
    results, rows = quick(many, "--only", "dynamic", "cnn")
    assert [x["preset"] for x in results.values()] == ["cnn", "capsnet"]
    assert len(rows) == 2


def test_a_pair_is_labelled_from_left_to_right_and_stays_in_its_split():
    labels = np.arange(1000) % 10
    splits = {
        name: (np.broadcast_to(np.uint8(start + labels)[:, None, None], (1000, 28, 28)), labels)
        for name, start in (("train", 0), ("validation", 100), ("test", 200))
    }
    pairs = many.pairs(data.load(splits))
    for split, start in ((pairs.train, 0), (pairs.validation, 100), (pairs.test, 200)):
        left, right = np.rint(255 * split.images(range(1000))[:, 0, [0, -1], 0]).T - start
        assert np.array_equal(10 * left + right, split.labels)
        assert len(set(split.labels)) == 100


def test_residual(quick):
    results, rows = quick(residual, "--only", "cifar-pooling")
    assert results["cifar-pooling"]["settings"]["head"] == "average_pool"
    assert rows[0].startswith("| CIFAR-10 | Pooling |")


def test_cells(quick):
    results, rows = quick(cells, "--only", "unet")
    assert len(results["unet"]["dice"]) == 3
    assert f"{results['unet']['test_dice']:.3f}" in rows[0]


def test_turning(quick):
    results, rows = quick(turning, "--only", "few-upright")
    assert 0 <= results["few-upright"]["any_angle_accuracy"] <= 1 and "20 a class" in rows[0]


def test_solids(quick):
    results, _ = quick(solids, "--only", "pointnet")
    assert results["pointnet"]["largest_change"] > 1e-4


def test_rotations_are_scored_with_a_half_turn_for_tables_alone():
    true = Rotation.from_rotvec([[1, 2, 0.5], [0, -1, 1]]).as_matrix()
    poses = np.stack([np.eye(3)] * 2)
    errors = solids._errors(poses, true * [-1, -1, 1], true, np.array(["chair", "table"]))
    assert_close(
        [errors[x] for x in ("chair", "table", "all", "all, plain")], [180, 0, 90, 180], 0.1
    )


def test_objects_are_tested_in_views_that_training_never_showed(quick, tmp_path):
    for kind, number, azimuth in itertools.product((1, 2), range(1, 11), (0, 68, 90, 180, 292)):
        (folder := tmp_path / f"eth80/{kind}/{number}").mkdir(parents=True, exist_ok=True)
        image = Image.new("RGB", (8, 8), (kind, number, azimuth // 2))
        image.save(folder / f"thing{number}-090-{azimuth:03}.png")
    examples = objects._examples(tmp_path / "eth80", "azimuth")
    seen = {name: [set(x[:, 0, 0, k]) for k in (1, 2)] for name, (x, _) in examples.items()}
    assert seen["train"] == [set(range(1, 7)), {0, 34, 146}]
    assert (seen["test"], seen["new"]) == ([{9, 10}, {0, 34, 146}], [{9, 10}, {45, 90}])
    results, rows = quick(objects, "--only", "azimuth-cnn", "--data-dir", tmp_path)
    assert f"{100 * results['azimuth-cnn-seed0']['curve'][-1]['new']:.1f}" in rows[0]


def test_the_shipped_poses_tell_any_angle():
    found = turning.at_any_angle(training.load_run("pretrained:oriented"), data.load().test, 200)
    assert found["any_angle_accuracy"] > 0.95 and found["median_error"] < 3


def test_thinning_the_training_images_leaves_the_other_splits_alone():
    whole = data.load(stripes(120))
    first, second = (thinned(whole, 25, seed) for seed in (0, 1))
    assert np.bincount(first.train.labels).tolist() == [25] * 3
    assert read_back(first, "train") != read_back(second, "train")
    assert read_back(first, "validation", "test") == read_back(whole, "validation", "test")


def write_norb_copy(root):
    """Flat JPEG pairs of two objects a class. Row n is as bright as n / 30, its azimuth's step."""
    for split, toys in (("train", (4, 9)), ("test", (0, 5))):
        (root / split).mkdir(parents=True)
        for row in (x for x in range(540) if x % 30 < 10):
            for eye, level in (("lt", 10 * (row // 30)), ("rt", 20 * (row % 10))):
                name = f"{row:06}_toy_{toys[row // 5 % 2]:02}_{eye}.jpg"
                Image.new("L", (96, 96), level).save(root / split / name)


def test_smallnorb(quick, runs, tmp_path):
    write_norb_copy(tmp_path / "smallnorb")
    results, _ = quick(smallnorb, "--only", "azimuth", "cnn-seed0", "--data-dir", tmp_path)
    examples = {name: x["test_examples"] for name, x in results.items()}
    assert examples == {"azimuth": 60, "azimuth-cnn": 60, "cnn-seed0": 180}
    assert results["cnn-seed0"]["parameters"] == 66_693
    folder = runs / "test-objects" / "smallnorb"
    seen = data.load("smallnorb:azimuth", data_dir=folder, validation_share=0).train
    left, right = np.round(25.5 * seen.images(range(len(seen)))[:, 0, 0]).T
    assert set(left) == {15, 16, 17, 0, 1, 2}
    assert np.array_equal(right / 2, 5 + seen.labels)


def test_an_unknown_run_is_named(quick):
    with pytest.raises(SystemExit, match=r"No run starts with 'em-4'. There are: em-1-seed0"):
        quick(iterations, "--only", "em-4")


def test_a_finished_run_keeps_its_record(runs, monkeypatch):
    lab = Lab(budget="quick", runs=runs)
    _, first = accuracy.train(lab, "cnn-mnist")
    monkeypatch.setattr("capsjax.training.train", None)
    assert accuracy.train(lab, "cnn-mnist")[1] == first


def test_a_killed_run_keeps_its_time(tmp_path, monkeypatch):
    clock, stored = [0], []

    def train(_, folder, callbacks, **__):
        clock[0] += 60
        callbacks[0]({})
        stored.append(json.loads(folder.with_suffix(".json").read_text())["cpu_seconds"])
        raise KeyboardInterrupt

    monkeypatch.setattr("time.process_time", lambda: clock[0])
    monkeypatch.setattr("capsjax.training.train", train)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            accuracy.train(Lab(budget="quick", runs=tmp_path), "cnn-mnist")
    assert stored == [60, 120]


def test_the_cnn_is_matched_on_validation_data_alone():
    def train(name, steps, **_):
        return None, {"steps": steps, "validation_accuracy": 1 - 2 / steps**0.8}

    lab = types.SimpleNamespace(budget="cpu", train=train)
    capsules = {"seed": 0, "settings": collections.defaultdict(int), "validation_accuracy": 0.98}
    assert matched_cnn(lab, "", capsules, 50)[1]["validation_accuracy"] == pytest.approx(
        0.98, abs=2e-3
    )


@pytest.mark.parametrize("cuts", [2, 4])
def test_shuffling_moves_every_tile_whole_and_nothing_else(cuts):
    images = np.arange(3 * 28 * 28.0).reshape(3, 28, 28, 1)
    moved = parts.shuffled(images, cuts, np.random.default_rng(0))
    assert (moved != images).sum() == (moved != images)[:, 4:24, 4:24].sum() == 3 * 400
    assert np.array_equal(np.sort(moved.reshape(3, -1)), images.reshape(3, -1))
    assert np.ptp((moved - images)[0, 4 : 4 + 20 // cuts, 4 : 4 + 20 // cuts]) == 0


def test_auroc_counts_pairs():
    whole, broken = np.array([0.9, 0.5, 0.2]), np.array([0.5, 0.1])
    assert parts.auroc(whole, broken) == (2 + 1.5 + 1) / 6


def test_the_attack_works_on_a_saturated_softmax():
    model = models.CNN((16, 16, 1), 3, channels=(2, 2), hidden=8, rngs=nnx.Rngs(0))
    model.classes.kernel[...] *= 1e6
    images = jax.random.uniform(jax.random.key(0), (4, 16, 16, 1))
    before = model(images)
    assert (before.activations.max(-1) == 1).all()
    labels = before.activations.argmax(-1)
    after = model(images + 1e-3 * fgsm.harmful_signs(model, images, labels, "cross-entropy"))

    def lead(capsules):
        logits = np.sort(capsules.poses[..., 0, 0])
        return logits[:, -1] - logits[:, -2]

    assert (lead(after) < lead(before)).all()


def test_the_spread_is_the_sample_deviation():
    assert spread([{"x": 0.90}, {"x": 0.92}, {"x": 0.94}], "x") == "92.0 ± 2.0"


def test_the_manual_shows_the_stored_results(tmp_path):
    pages = {x: (report.DOCS / x).read_text(encoding="utf-8") for x in report.PAGES}
    for path, page in pages.items():
        emptied = re.sub(r"(<!-- table: \w+ -->\n).*?(<!-- end)", r"\1\2", page, flags=re.DOTALL)
        assert emptied != page
        (tmp_path / path).write_text(emptied, encoding="utf-8")
    report.main(docs=tmp_path)
    assert {x: (tmp_path / x).read_text(encoding="utf-8") for x in pages} == pages
    shown = re.findall(r"\((\w+\.png)\)", "".join(pages.values()))
    assert {x.name for x in tmp_path.glob("*.png")} == set(shown)


def test_the_stored_results_say_where_they_come_from():
    paths = list(Path(RESULTS, "cpu").rglob("*.json"))
    assert paths
    for path in paths:
        result = json.loads(path.read_text())
        assert result.keys() >= RECORD, path
        assert re.fullmatch("[0-9a-f]{40}", result["commit"]), path
