"""Class weights, the choice of a checkpoint, folds, and honest figures."""

import csv
import dataclasses

import jax
import numpy as np
import optax
import pytest
from sklearn import metrics

from capsjax import data, nn, training
from capsjax._runs import RunFolder
from capsjax._tasks import Classification, Objective
from capsjax.data._dataset import Batch
from capsjax.data._labels import Labels
from capsjax.training._verdict import still_improving
from tests.helpers import assert_close, stripes
from tests.training import own
from tests.training.steps import configure

LINEAR = {"model": own.Linear, "progress": False, "batch_size": 16, "shift": 0}
LINEAR |= {"learning_rate": 0.05, "steps": 60, "checkpoint_every": 10}

# Three quarters are of class 0, and the images say nothing.
NOISE = stripes(200, classes=1)[0], np.int32(np.arange(200) % 4 == 0)


def test_always_answering_the_commonest_class_is_called_that(tmp_path, caplog):
    run = training.train(NOISE, tmp_path, **LINEAR)
    assert (run.result["test_accuracy"], run.result["test_balanced_accuracy"]) == (0.75, 0.5)
    assert "no better than always answering" in caplog.text
    assert "never predicted: 1." in caplog.text
    found = training.evaluate(run)
    assert (found.baseline, found.precision, found.recall) == (
        0.75,
        {"0": 0.75, "1": 0},
        {"0": 1, "1": 0},
    )
    assert_close(found.interval, (0.5313, 0.8881), 1e-4)


def test_balanced_weights_remove_the_pull_of_the_commonest_class(tmp_path):
    run = training.train(NOISE, tmp_path, class_weights="balanced", **LINEAR)
    run = training.load_run(tmp_path, checkpoint="latest", model=own.Linear)
    assert_close(run._spec.class_weights, (2 / 3, 2))
    assert abs(training.predict(run, NOISE[0][0])[0].activations["1"] - 0.5) < 0.08


@pytest.mark.parametrize("loss", [*Classification.losses, own.loss])
def test_class_weights_scale_every_loss(loss):
    output = nn.Capsules(np.ones((2, 2, 1, 1)), np.array([[0.3, 0.6], [0.5, 0.2]]))
    plain, weighted = (
        Classification(Labels(names=("a", "b")), Objective(loss, x)).loss(
            None, output, Batch(None, np.arange(2)), 0.5
        )
        for x in (None, (0.5, 3.0))
    )
    assert plain.min() > 0
    assert_close(weighted, plain * np.array([0.5, 3]))


@pytest.mark.parametrize(("progress", "margin"), [(0, 0.2), (0.5, 0.55), (1, 0.9)])
def test_the_spread_margin_rises_over_a_run(progress, margin):
    output = nn.Capsules(np.ones((1, 2, 1, 1)), np.array([[0.6, 0.5]]))
    task = Classification(Labels(names=("a", "b")), Objective("spread", None))
    loss = task.loss(None, output, Batch(None, np.arange(1)), progress)
    assert_close(loss[0], (margin - 0.1) ** 2)


@pytest.mark.parametrize("name", ["balanced_accuracy", "auroc", "loss"])
def test_the_chosen_figure_picks_the_checkpoint(name, tmp_path):
    run = training.train(NOISE, tmp_path, select_by=name, class_weights="balanced", **LINEAR)
    sign, key = -1 if name == "loss" else 1, f"validation_{name}"
    scores = [(sign * x[key], x["step"]) for x in RunFolder(tmp_path).read_metrics() if key in x]
    assert len(set(dict(scores))) > 1
    assert run.step == training.load_run(tmp_path, model=own.Linear).step == max(scores)[1]


def test_class_weights_choose_the_figure_that_is_shown_and_advised(tmp_path, capsys):
    run = training.train(NOISE, tmp_path, **LINEAR | {"class_weights": (1, 1e-3), "progress": True})
    assert run.settings.select_by == "balanced_accuracy"
    assert "balanced accuracy 50.00%" in capsys.readouterr().err
    assert "never predicted: 1. Train for longer" in " ".join(run.result["warnings"])


def test_patience_ends_a_run_and_counts_across_a_stop(tmp_path):
    settings = LINEAR | {"patience": 3, "learning_rate": 1e-9}
    own.train_until(20, NOISE, tmp_path, **settings)
    assert training.train(NOISE, tmp_path, **settings).result["steps"] == 40
    assert training.train(NOISE, tmp_path, **settings).result["steps"] == 40


def test_a_run_that_is_still_improving_says_what_to_do():
    def verdict(*values):
        rows = [{"step": k, "validation_accuracy": x} for k, x in enumerate(values, 1)]
        return still_improving(rows, "accuracy")

    assert "from 60.0% to 70.0% in the last third. Train for more" in verdict(0.4, 0.6, 0.7)[0]
    assert verdict(0.4, 0.69, 0.7) == []


def test_other_data_than_digits_gets_a_longer_and_standardised_run():
    digits = configure(preset="matrix-small")[2].settings
    assert (digits.steps, digits.standardize, digits.learning_rate) == (1126, False, 0.01)
    dataset, network, learner = configure(
        data.load(stripes(600)), preset="matrix-small", weight_decay=0
    )
    settings = learner.settings
    assert (settings.steps, settings.learning_rate, settings.weight_decay) == (750, 0.02, 0)
    images = dataset.train.images(range(480))
    assert_close(
        np.ravel(network.template._standardize), np.array([images.mean(), images.std()]), 1e-3
    )


def test_folds_test_each_example_once_and_resume(tmp_path):
    dataset, settings = data.load(stripes(45)), LINEAR | {"folds": 3, "steps": 10}
    own.train_until(10, dataset, tmp_path, **settings)
    found = training.train(dataset, tmp_path, **settings)
    tests = [run._dataset.test for run in found.runs]
    assert sorted(k for x in tests for k in x.sources) == list(range(45))
    assert all(np.bincount(x.labels).tolist() == [5] * 3 for x in tests)
    values = [run.result["test_accuracy"] for run in found.runs]
    expected = {"mean": np.mean(values), "std": np.std(values, ddof=1), "values": values}
    assert_close(found.result["test_accuracy"], expected)
    with pytest.raises(ValueError, match="Name one of its folds"):
        training.load_run(tmp_path)
    (tmp_path / "result.json").write_text("my notes")
    training.train(dataset, tmp_path, **settings)
    assert (tmp_path / "earlier-result.json").read_text() == "my notes"
    pooled = training.evaluate(found)
    assert (pooled.examples, pooled.notes) == (45, [])
    assert_close(pooled.accuracy, np.mean(values))
    each = [training.predict(x, NOISE[0][0])[0].activations["1"] for x in (found, *found.runs)]
    assert_close(each[0], np.mean(each[1:]))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    images, labels = stripes(90)
    wide = np.uint16(images) * 4
    return training.train((wide, labels), tmp_path_factory.mktemp("run"), **LINEAR)


def test_the_figures_are_scikit_learns_and_every_example_is_listed(run, tmp_path):
    images, labels = stripes(40, seed=3)
    labels[::5] = 0
    found = training.evaluate(run, (np.uint16(images) * 4, labels), out=tmp_path)
    assert [x.name for x in found.files] == ["examples.csv", "confusion.png", "roc.png"]
    with found.files[0].open() as file:
        rows = list(csv.DictReader(file))
    assert [(int(x["file"]), int(x["label"])) for x in rows] == list(enumerate(labels))
    answers = [int(x["predicted"]) for x in rows]
    scores = np.array([[x[f"score {k}"] for k in range(3)] for x in rows], float)
    assert_close(found.balanced_accuracy, metrics.balanced_accuracy_score(labels, answers))
    assert_close(found.averages["f1"], metrics.f1_score(labels, answers, average="macro"))
    assert_close(found.averages["auroc"], metrics.roc_auc_score(np.eye(3)[labels], scores), 1e-3)
    assert 0.5 < found.accuracy < 1


def test_a_prediction_does_not_depend_on_a_brighter_batch_mate(run, tmp_path):
    dim = np.uint16(stripes(1)[0][0])
    alone, (beside, _) = training.predict(run, [dim]), training.predict(run, [dim, 250 * dim])
    assert_close(alone[0].activations, beside.activations)
    expected = jax.nn.softmax(run.model(dim[..., None] / 1023))
    assert_close(np.array([*beside.activations.values()]), expected)
    assert '"pixel_range": [\n      0.0,\n      1023.0' in (
        training.export(run, tmp_path / "m").with_suffix(".json").read_text()
    )


def test_numbers_match_however_they_are_padded(run):
    images, labels = stripes(6)
    padded = dataclasses.replace(run, class_names=("00000", "00001", "00002"))
    assert training.evaluate(padded, (np.uint16(images) * 4, labels)).accuracy == 1


def test_multi_label_runs_report_predicts_own_threshold(tmp_path):
    images, labels = stripes(60)
    rows = np.eye(3)[labels]
    rows[labels == 0, 1] = 1
    settings = LINEAR | {"learning_rate": None, "optimizer": optax.adam(0.005), "steps": 80}
    run = training.train((images, rows), tmp_path, **settings)
    found, predictions = training.evaluate(run, split="train"), training.predict(run, images)
    right = [
        {*x.labels} == {*map(str, np.flatnonzero(y))}
        for x, y in zip(predictions, rows, strict=True)
    ]
    expected = np.mean(np.array(right)[run._dataset.train.sources])
    assert found.threshold_accuracy == expected == found.accuracy < 1


def test_compare_notes_that_the_same_data_was_split_otherwise(tmp_path):
    settings = LINEAR | {"steps": 10}
    runs = [
        training.train(stripes(45), tmp_path / x, holdout=x, **settings) for x in ("runs", "random")
    ]
    assert "different examples" in training.compare(runs).notes[0]
    assert not training.compare([runs[0], runs[0]]).notes


def test_compare_lists_what_differs(run, tmp_path):
    other = training.train(NOISE, tmp_path / "other", **LINEAR | {"seed": 4})
    found = training.compare([run, other.path], out=tmp_path / "curves.png")
    assert found.settings == {"seed": [0, 4]}
    assert found.metrics["test_accuracy"] == [x.result["test_accuracy"] for x in (run, other)]
    assert "different examples" in found.notes[0]
    assert found.picture.read_bytes().startswith(b"\x89PNG")
