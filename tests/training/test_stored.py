"""Runs of each format on each kind of data, each stopped at step 4 of 6.

A folder's name starts with its format. Its `expected.json` is what its version gave. They stand
for users' runs: never regenerate one.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from capsjax import training
from capsjax._runs import RunFolder, data_of
from capsjax.data._source import Source
from tests.helpers import assert_close, whole_except

STORED = Path(__file__).parents[1] / "fixtures" / "stored"
RUNS = sorted(x.name for x in (STORED / "runs").iterdir())


def weighted_sum(x):
    return np.nansum(np.float64(x).ravel() * np.cos(np.arange(x.size)))


def answer(prediction):
    if hasattr(prediction, "mask"):
        return np.bincount(prediction.mask.ravel()).tolist()
    return [*(getattr(prediction, "values", None) or prediction.activations).values()]


def test_an_older_run_answers_a_longer_signal_from_windows():
    run = training.load_run(STORED / "runs/4-signals")
    (length,) = run.preprocessing.size
    found = training.predict(run, [np.sin(np.arange(2.0 * length))], windows=True)
    assert [x.window[0] for x in found] == [0, round(length / 2), length]


@pytest.mark.parametrize("name", whole_except(RUNS, "1-folders", "3-masks", "4-signals", "4-table"))
def test_it_reads_predicts_and_resumes_as_it_did(name, tmp_path, monkeypatch):
    monkeypatch.chdir(STORED / "data")
    folder = shutil.copytree(STORED / "runs" / name, tmp_path / "run")
    expected = json.loads((folder / "expected.json").read_text())
    settings = expected["settings"]
    run = training.load_run(folder, checkpoint="latest")

    dataset = data_of(run).open(Source(settings["data"], masks=settings.get("masks")))
    for split_name, sums in expected["sums"].items():
        split = getattr(dataset, split_name)
        found = [weighted_sum(split.images(range(len(split)))), weighted_sum(split.labels)]
        assert_close(found, sums, 1e-3)
    if expected["inputs"]:
        found = [*map(answer, training.predict(run, expected["inputs"]))]
        assert_close(found, expected["answers"], 1e-4)

    result = training.train(out=folder, progress=False, **settings).result
    assert_close([x["loss"] for x in RunFolder(folder).read_metrics()], expected["losses"], 1e-4)
    assert_close({key: result[key] for key in expected["result"]}, expected["result"], 1e-3)


def test_the_folds_that_format_3_had_not_started_are_made_as_it_would(tmp_path, monkeypatch):
    monkeypatch.chdir(STORED / "data")
    shutil.copytree(STORED / "3-folds/fold-1", tmp_path / "fold-1")
    expected = json.loads((STORED / "3-folds/expected.json").read_text())
    result = training.train(out=tmp_path, progress=False, **expected["settings"]).result
    assert_close(result["test_loss"]["values"], expected["losses"], 1e-4)
    assert training.evaluate(tmp_path, "patients.csv").examples == 12
