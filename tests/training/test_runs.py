import functools
import json
import shutil
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from capsjax import training
from capsjax._runs import RunFolder, RunNetwork, arrays_of
from capsjax._spec import Code
from tests.helpers import TINY, assert_close, finish, flags, run_python, start_python, stripes
from tests.training import own

FIXTURES = Path(__file__).parents[1] / "fixtures"
SETTINGS = TINY | {"steps": 12, "log_every": 2, "checkpoint_every": 4}


def train(data, out, **changes):
    return training.train(data, out, progress=False, **SETTINGS | changes)


def contents(folder):
    return {x: x.read_bytes() for x in folder.rglob("*") if x.is_file() and x.name != ".lock"}


@pytest.fixture(scope="module")
def unbroken(stripes_file, tmp_path_factory):
    return train(stripes_file, tmp_path_factory.mktemp("unbroken"), tensorboard=True)


def test_the_folder_holds_what_the_manual_says(unbroken):
    folder = RunFolder(unbroken.path)
    rows = folder.read_metrics()
    assert [row["step"] for row in rows] == [2, 4, 6, 8, 10, 12]
    best = max((x["validation_accuracy"], x["step"]) for x in rows if "validation_accuracy" in x)
    assert (unbroken.result["validation_accuracy"], unbroken.step) == best
    assert folder.checkpoints.steps() == [min(best[1], 8), 12]
    assert folder.read_result() == unbroken.result
    assert {"preset", "data", "test_accuracy"} <= unbroken.result.keys()
    assert (unbroken.path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert b"validation_accuracy" in next((unbroken.path / "tensorboard").iterdir()).read_bytes()


def test_an_earlier_best_is_kept_beside_the_latest(stripes_file, tmp_path, monkeypatch):
    accuracies = iter([0.9, 0.5, 0.7, 0.1])
    figures = lambda *_: {"accuracy": next(accuracies)}  # noqa: E731
    monkeypatch.setattr("capsjax._tasks.Classification.metrics", figures)
    assert train(stripes_file, tmp_path).step == 4
    assert RunFolder(tmp_path).checkpoints.steps() == [4, 12]
    assert [training.load_run(tmp_path, checkpoint=x).step for x in ("best", "latest")] == [4, 12]


@pytest.mark.whole
def test_every_kind_of_interruption_resumes_to_the_same_losses(stripes_file, unbroken, tmp_path):
    command = ["train", "--data", stripes_file, "--out", tmp_path, *flags(SETTINGS)]
    for moment, status in (
        ("SIGINT between rows", 130),
        ("SIGKILL during a save", -signal.SIGKILL),
        ("SIGTERM between rows", 143),
        ("SIGKILL during a removal", -signal.SIGKILL),
    ):
        output = finish(start_python("-m", "tests.training.interrupted", moment, *command), status)
        assert "Traceback" not in output
        assert training.load_run(tmp_path).result is None
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1')
    resumed = train(stripes_file, tmp_path)
    assert RunFolder(tmp_path).read_metrics() == RunFolder(unbroken.path).read_metrics()
    assert resumed.result == unbroken.result
    assert all(x.name.isdecimal() for x in (tmp_path / "checkpoints").iterdir())


def test_repeating_a_finished_run_changes_nothing(stripes_file, unbroken):
    before = contents(unbroken.path)
    assert train(stripes_file, unbroken.path).result == unbroken.result
    assert contents(unbroken.path) == before


@pytest.mark.whole
def test_other_settings_data_or_a_second_process_are_refused(stripes_file, unbroken):
    before = contents(unbroken.path)
    with pytest.raises(ValueError, match=r"learning_rate is 0\.001 there and 0\.5 here"):
        train(stripes_file, unbroken.path, learning_rate=0.5)
    with pytest.raises(ValueError, match="the data differs"):
        train(stripes(60, seed=1), unbroken.path)
    with RunFolder(unbroken.path).locked():
        command = ["train", "--data", stripes_file, "--out", unbroken.path, *flags(SETTINGS)]
        assert "Another process is training" in finish(start_python("-m", "capsjax", *command), 1)
    assert contents(unbroken.path) == before


def test_a_folder_of_other_files_is_refused(stripes_file, tmp_path):
    (tmp_path / "thesis.txt").write_text("precious")
    with pytest.raises(ValueError, match="holds files but no run"):
        train(stripes_file, tmp_path)
    assert [x.name for x in tmp_path.iterdir()] == ["thesis.txt"]


def test_a_non_finite_loss_stops_and_keeps_the_last_good_checkpoint(stripes_file, tmp_path):
    with pytest.raises(FloatingPointError, match=r"stopped being finite.*last good checkpoint"):
        train(stripes_file, tmp_path, learning_rate=1e30)
    run = training.load_run(tmp_path, checkpoint="latest")
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(run.model))
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()


@pytest.mark.whole
def test_a_moved_run_gives_identical_outputs_in_a_new_process(tmp_path):
    settings = {"preset": "efficient", "steps": 3, "batch_size": 8}  # It has batch statistics too.
    run = training.train(stripes(), tmp_path / "old", progress=False, **settings)
    assert all(np.ptp(x) > 0 for x in arrays_of(run.model).values())  # No constant first value.
    (tmp_path / "old").rename(tmp_path / "new é")
    np.save(tmp_path / "x.npy", images := np.float32(stripes(4)[0][..., None] / 255))
    code = (
        "import sys, capsjax, jax, numpy as np; run = capsjax.training.load_run(sys.argv[1]);"
        "np.save(sys.argv[2], jax.jit(lambda m, x: m(x).poses)(run.model, np.load(sys.argv[2])))"
    )
    run_python("-c", code, tmp_path / "new é", tmp_path / "x.npy")
    expected = jax.jit(lambda m, x: m(x).poses)(run.model, images)
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), expected)


@pytest.mark.parametrize(
    "name",
    [
        "run-format-1",
        "run-format-1-undamped",
        "run-format-2",
        "run-format-3",
        "run-format-4",
        "run-format-5",
    ],
)
def test_every_format_opens_and_resumes(name, tmp_path):
    """Each fixture was stopped at step 4 of 6. It stands for users' runs: never regenerate it."""
    shutil.copytree(FIXTURES / name, tmp_path / "run")
    expected = json.loads((FIXTURES / f"{name}.json").read_text())
    run = training.load_run(tmp_path / "run", checkpoint="latest")
    assert (run.step, run.class_names) == (4, ("0", "1", "2"))
    found = training.predict(run, FIXTURES / "run-format-1.png")[0]
    assert_close(found.activations, expected["activations"])

    source = FIXTURES / "run-format-1.npz"
    training.train(source, tmp_path / "run", progress=False, **expected["settings"])
    assert_close(
        [x["loss"] for x in RunFolder(tmp_path / "run").read_metrics()], expected["losses"], 1e-4
    )
    assert (tmp_path / "run/config.json").read_bytes() == (
        FIXTURES / name / "config.json"
    ).read_bytes()


def test_a_stored_rule_keeps_the_lambda_that_was_its_default():
    """Its rule was `EMRouting(normalize=False)`."""
    expected = json.loads((FIXTURES / "run-format-4-unnormalized.json").read_text())
    found = training.predict(FIXTURES / "run-format-4-unnormalized", FIXTURES / "run-format-1.png")
    assert_close(found[0].activations, expected["activations"])


@pytest.mark.parametrize("has_outputs", [True, False])
def test_an_own_model_that_leant_on_old_defaults_opens_once_they_are_passed(has_outputs, tmp_path):
    folder = shutil.copytree(FIXTURES / "run-format-4-own-em", tmp_path / "run")
    if not has_outputs:  # As in format 3.
        config = json.loads((folder / "config.json").read_text())
        del config["model"]["outputs"]
        (folder / "config.json").write_text(json.dumps(config))
    expected = json.loads((FIXTURES / "run-format-4-own-em.json").read_text())
    with pytest.raises(ValueError, match=r"variance_floor=1e-4.*inverse_temperature=\[0.01 \* "):
        training.load_run(folder, model=own.RowsVote)
    lambdas = tuple(0.01 * (1 - 0.95 ** (t + 1)) for t in range(3))
    model = functools.partial(own.RowsVote, variance_floor=1e-4, inverse_temperature=lambdas)
    run = training.load_run(folder, model=model, checkpoint="latest")
    found = training.predict(run, FIXTURES / "run-format-1.png")[0]
    assert_close(found.activations, expected["activations"])
    source = FIXTURES / "run-format-1.npz"
    training.train(source, folder, model=model, progress=False, **expected["settings"])
    assert_close([x["loss"] for x in RunFolder(folder).read_metrics()], expected["losses"], 1e-4)


@pytest.mark.parametrize("model", [None, {"routing": 3}, {"routing": {"name": "em"}}])
def test_a_damaged_older_format_is_named(model, tmp_path):
    config = json.loads((FIXTURES / "run-format-1/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model": model}))
    with pytest.raises(ValueError, match=r"config\.json is damaged"):
        training.load_run(tmp_path)


def test_the_capsule_rate_factor_speeds_up_the_vote_matrices_alone(stripes_file, tmp_path):
    slow, fast = (
        train(stripes_file, tmp_path / str(factor), steps=1, capsule_rate_factor=factor)
        for factor in (1, 4)
    )
    start = RunNetwork(RunFolder(slow.path).read_spec(), Code()).first_arrays()
    for name, x in arrays_of(slow.model).items():
        factor = 4 if name == "classes/kernel" else 1
        assert np.abs(x - start[name]).max() > 1e-4
        assert_close(arrays_of(fast.model)[name] - start[name], factor * (x - start[name]))


@pytest.mark.parametrize("checkpoint", ["latest", "best"])
@pytest.mark.parametrize("files", ["manifest.ocdbt", "d/*", "_METADATA"])
def test_a_damaged_older_checkpoint_gives_its_error_and_nothing_else(
    files, checkpoint, tmp_path, monkeypatch, caplog
):
    copy = shutil.copytree(FIXTURES / "run-format-2", tmp_path / "run")
    for path in (copy / "checkpoints").rglob(files):
        path.write_bytes(b"junk")
    stray = []
    monkeypatch.setattr(sys, "unraisablehook", stray.append)
    for _ in range(10):  # Whether a read outlives the failed one is a race.
        with pytest.raises(ValueError, match=r"The checkpoint .* is damaged"):
            training.load_run(copy, checkpoint=checkpoint)
    assert not stray
    assert not caplog.records


def test_damaged_and_future_runs_are_named(tmp_path):
    with pytest.raises(ValueError, match="not a run folder"):
        training.load_run(tmp_path)
    copy = shutil.copytree(FIXTURES / "run-format-2", tmp_path / "run")
    for path in (copy / "checkpoints").rglob("manifest.ocdbt"):
        path.write_bytes(b"junk")
    with pytest.raises(ValueError, match=r"The checkpoint .* is damaged"):
        training.load_run(copy)
    for path in (copy / "checkpoints").rglob("_CHECKPOINT_METADATA"):
        path.write_bytes(b"junk")
    with pytest.raises(ValueError, match=r"The checkpoint .* is damaged"):
        training.load_run(copy)
    (copy / "config.json").write_text('{"format_version": 99}')
    with pytest.raises(ValueError, match="Upgrade capsjax"):
        training.load_run(copy)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stepz": 3}, "Did you mean 'steps'"),
        ({"steps": 0}, "steps must be an integer of at least 1"),
        ({"steps": 1, "epochs": 1}, "not both"),
        ({"learning_rate": float("nan")}, "learning_rate must be a number"),
        ({"preset": "huge"}, "preset must be one of demo"),
        ({"preset": "cnn", "routing": "em"}, "cnn has no routing"),
        ({"preset": "cnn", "capsule_rate_factor": 2}, "cnn has no capsule_rate_factor"),
        ({"capsule_rate_factor": 0}, "capsule_rate_factor must be a number, above 0"),
        ({"routing": "uniform", "iterations": 2}, "does not iterate"),
        ({"types": (4, 4)}, "types must be 3"),
        ({"batch_size": 7, "accumulate": 2}, "must be a multiple of"),
        ({"image_size": 12}, "at least 17x17"),
    ],
)
def test_bad_settings_are_named_before_anything_is_written(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        training.train(stripes(), tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_too_large_a_network_is_reported_before_it_is_built(tmp_path):
    with pytest.raises(MemoryError, match=r"needs about .* GB.*--image-size"):
        training.train(stripes(), tmp_path / "run", preset="capsnet", image_size=512, types=512)
    assert not (tmp_path / "run").exists()
