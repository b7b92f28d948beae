"""A run reads its own list of examples, and nothing from today's presets or guesses."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image

from capsjax import data, nn, training
from capsjax._runs import RunFolder
from capsjax._spec import PRESETS
from capsjax.data import _holdout, _load
from tests.helpers import TINY, assert_close, run_python, stripes, write_folder
from tests.training import own

FIXTURES = Path(__file__).parents[1] / "fixtures"
SETTINGS = {
    "model": own.Linear,
    "preset": "cnn",
    "steps": 8,
    "checkpoint_every": 4,
    "log_every": 1,
    "progress": False,
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    root = tmp_path_factory.mktemp("manifest")
    write_folder(root / "data", *stripes(60))
    own.train_until(2, root / "data", root / "stopped", **SETTINGS)
    return training.train(root / "data", root / "whole", **SETTINGS)


@pytest.fixture
def moved(whole, tmp_path):
    return shutil.copytree(whole.path.parent, tmp_path / "moved")


def test_resuming_moved_data_needs_no_preset_and_no_guess(whole, moved, monkeypatch):
    monkeypatch.delitem(PRESETS, "cnn")
    monkeypatch.setattr(_load, "read_path", None)
    monkeypatch.setattr(_holdout, "plan", None)
    (moved / "data").rename(moved / "elsewhere")
    run = training.train(moved / "elsewhere", moved / "stopped", **SETTINGS)
    assert RunFolder(run.path).read_metrics() == RunFolder(whole.path).read_metrics()
    moved.rename(moved.with_name("again"))
    again = training.load_run(moved.with_name("again") / "stopped", model=own.Linear)
    assert training.evaluate(again).accuracy == whole.result["test_accuracy"]


def test_added_files_are_left_out_and_a_changed_one_is_named(whole, moved, caplog):
    training.train(moved / "data", moved / "whole", **SETTINGS)
    write_folder(moved / "data", *stripes(3, seed=1), names=("x", "y", "z"))
    assert training.train(moved / "data", moved / "whole", **SETTINGS).result == whole.result
    assert "keeps to the examples" in caplog.text
    shutil.copy(moved / "data/x/000.png", moved / "data/a/000.png")
    with pytest.raises(ValueError, match=r"the data differs.*a/000\.png has changed"):
        training.train(moved / "data", moved / "whole", **SETTINGS)


def test_a_setting_may_be_left_out_only_if_it_was_the_presets(moved):
    training.train(moved / "data", moved / "whole", **SETTINGS | {"seed": 0})
    with pytest.raises(ValueError, match="log_every is 1 there and not given here"):
        training.train(moved / "data", moved / "whole", **SETTINGS | {"log_every": None})


@pytest.mark.parametrize("name", ["run-format-2-folders", "run-format-3-masks"])
def test_an_older_run_on_files_resumes_with_its_own_splits(name, tmp_path, monkeypatch):
    """Each was stopped at step 4 of 6. It stands for users' runs: never regenerate it."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / name))
    expected = json.loads(Path("expected.json").read_text())
    run = training.train(out="run", progress=False, **expected["settings"])
    assert_close([x["loss"] for x in RunFolder("run").read_metrics()], expected["losses"], 1e-4)
    assert run.result["test_examples"] == expected["test_examples"]


def test_a_lost_best_checkpoint_leaves_the_result(tmp_path, monkeypatch, caplog):
    figures = iter([0.9, 0.1, 0.5])
    monkeypatch.setattr(
        "capsjax._tasks.Classification.metrics", lambda *_: {"accuracy": next(figures)}
    )
    first = training.train(stripes(), tmp_path, **SETTINGS)
    (tmp_path / "checkpoints/4/state.npz").write_bytes(b"")
    again = training.train(stripes(), tmp_path, **SETTINGS)
    assert (first.step, again.step, again.result) == (4, 8, first.result)
    assert RunFolder(tmp_path).read_result() == first.result and "are lost" in caplog.text


def test_an_orbax_that_lacks_a_name_damages_nothing(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "run-format-2", tmp_path / "run")
    monkeypatch.delattr("orbax.checkpoint.PyTreeCheckpointHandler")
    settings = json.loads((FIXTURES / "run-format-2.json").read_text())["settings"]
    with pytest.raises(ValueError, match="installed Orbax cannot read"):
        training.train(FIXTURES / "run-format-1.npz", tmp_path / "run", **settings)
    assert [x.name for x in (tmp_path / "run/checkpoints").iterdir()] == ["4"]


def edit(path, **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: x for name, x in values.items() if x != "absent"}))


def test_a_config_is_refused_a_result_mended_and_a_read_only_run_reported(
    whole, moved, monkeypatch
):
    edit(moved / "stopped/config.json", own="absent")
    with pytest.raises(ValueError, match=r"config\.json is damaged"):
        training.train(moved / "data", moved / "stopped", **SETTINGS)
    edit(moved / "whole/result.json", test_accuracy=None)
    assert training.train(moved / "data", moved / "whole", **SETTINGS).result == whole.result

    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr("filelock.FileLock", refuse)
    monkeypatch.setattr("capsjax._runs._folder.write_atomically", refuse)
    assert training.train(moved / "data", moved / "whole", **SETTINGS).result == whole.result


class Positional(own.Linear):
    def __init__(self, input_shape, num_classes, *, rngs, reduce="mean"):
        super().__init__(input_shape, num_classes, rngs=rngs)
        self.offsets, self.reduce = nnx.Param(jax.numpy.zeros((1, *input_shape))), reduce

    def __call__(self, images):
        return self.classes(getattr(images + self.offsets[...], self.reduce)((-2, -1)))


def test_a_bare_parameter_trains_and_a_text_field_tells_models_apart(tmp_path):
    run = training.train(stripes(), tmp_path, **SETTINGS | {"model": Positional})
    assert np.abs(run.model.offsets[...]).min() > 0
    assert sum(x.parameters for x in training.inspect(run).layers) == run.result["parameters"]
    with pytest.raises(ValueError, match="another model=: it gave other outputs"):
        training.load_run(
            tmp_path, model=Positional((17, 17, 1), 3, rngs=nnx.Rngs(0), reduce="max")
        )


@dataclasses.dataclass(frozen=True)
class Blunt(own.Sharp):
    def route(self, votes, params):
        poses = votes.weighted_sum(votes.uniform())
        return poses, jax.nn.sigmoid(poses.mean(-1)), votes.uniform()


def test_a_rule_of_another_class_is_refused(trained, tmp_path):
    settings = {"preset": "capsnet", "channels": 4, "types": 2, "steps": 1, "batch_size": 4}
    training.train(stripes(), tmp_path, routing=own.Sharp(), progress=False, **settings)
    for path, rule in ((tmp_path, Blunt()), (trained.path, nn.UniformRouting())):
        with pytest.raises(ValueError, match="another routing="):
            training.load_run(path, routing=rule)


CACHED = """
import jax
from capsjax.cli._cache import start_caching
jax.config.update("jax_compilation_cache_dir", None)
start_caching()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
print(jax.jit(lambda x: x + 1)(1), jax.config.jax_compilation_cache_max_size > 0)
"""


@pytest.mark.whole
def test_a_program_that_was_cut_short_is_compiled_again_once(tmp_path):
    run_python("-c", CACHED, CAPSJAX_CACHE=str(tmp_path))
    (program,) = tmp_path.glob("compiled/*lambda*-cache")
    program.write_bytes(program.read_bytes()[:50])
    output = run_python("-c", CACHED, CAPSJAX_CACHE=str(tmp_path))
    assert "2 True" in output and "Error reading" not in output and program.stat().st_size > 50


def test_a_jpeg_that_was_saved_again_without_loss_is_a_copy(tmp_path):
    for split, count in (("train", 12), ("test", 4)):
        for k, (image, label) in enumerate(zip(*stripes(), strict=True)):
            folder = tmp_path / "data" / split / str(label)
            folder.mkdir(parents=True, exist_ok=True)
            if k < count:
                Image.fromarray(image).save(folder / f"{k}.jpg", optimize=split == "test")
    dataset = data.load(tmp_path / "data", holdout="random")
    run = training.train(dataset, tmp_path / "run", progress=False, **TINY)
    learnt = sum(int(x.stem) < 4 for x in map(Path, dataset.train.sources))
    assert f"{learnt} test examples are duplicates of train examples" in dataset.describe()
    assert f"trained on {learnt} of the 4 " in training.evaluate(run).notes[0]
