"""The trainer with a user's own model, optimiser, loss and rule."""

import functools
import json

import jax
import numpy as np
import optax
import pytest

from capsjax import nn, training
from capsjax._runs import RunFolder, arrays_of
from tests.helpers import TINY, assert_close, stripes
from tests.training import own

DATA = stripes(60)
OWN = {"model": own.Net, "optimizer": own.optimizer(), "loss": own.loss, "progress": False}
OWN |= {"steps": 200, "batch_size": 8, "log_every": 1, "checkpoint_every": 100, "shift": 0}


@pytest.fixture(scope="module")
def rows():
    return []


@pytest.fixture(scope="module")
def run(tmp_path_factory, rows):
    return training.train(DATA, tmp_path_factory.mktemp("own"), callbacks=[rows.append], **OWN)


def test_it_learns_and_the_callbacks_get_every_row(run, rows):
    assert rows == RunFolder(run.path).read_metrics() and len(rows) == 200
    assert run.result["test_accuracy"] == 1
    assert np.abs(run.model.norm.mean[...]).min() > 0
    assert repr(run) == f"Run(path={str(run.path)!r}, model=Net, step={run.step})"


def test_it_resumes_exactly_with_dropout_and_a_half_taken_step(run, rows, tmp_path):
    own.train_until(5, DATA, tmp_path, **OWN)
    resumed = training.train(DATA, tmp_path, **OWN)
    assert RunFolder(tmp_path).read_metrics() == rows
    assert_close(arrays_of(resumed.model), arrays_of(run.model), 0)
    assert resumed.model.dropout.rngs.count[...] == run.step


def test_the_run_holds_no_code_and_asks_for_the_model(run):
    for path in run.path.rglob("*.npz"):
        with np.load(path, allow_pickle=False) as arrays:
            assert all(x.dtype != object for x in arrays.values())
    with pytest.raises(ValueError, match=r"a model of your own, Net.*model="):
        training.load_run(run.path)
    again = training.load_run(run.path, model=own.Net)
    assert training.predict(again, DATA[0][:4]) == training.predict(run, DATA[0][:4])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": None}, "needs the model="),
        ({"optimizer": None}, "needs the optimizer="),
        ({"optimizer": own.optimizer(0.5)}, "its optimizer= acted otherwise"),
        ({"loss": lambda *args: 2 * own.loss(*args)}, "its loss= acted otherwise"),
        ({"model": functools.partial(own.Net, rate=0.5)}, r"dropout/rate was 0\.2"),
    ],
)
def test_other_code_cannot_continue_it(change, message, run):
    with pytest.raises(ValueError, match=message):
        training.train(DATA, run.path, **OWN | change)


def test_it_can_be_evaluated_inspected_and_exported(run, tmp_path):
    assert training.evaluate(run).accuracy == 1
    found = training.inspect(run, out=tmp_path)
    assert [x.name for x in found.layers if x.entropy is not None] == ["head/layers/1"]
    assert [x.name for x in found.pictures] == ["routing.png"]
    exported = jax.export.deserialize(bytearray(training.export(run, tmp_path / "m").read_bytes()))
    images = np.float32(DATA[0][:3, ..., None] / 255)
    assert_close(exported.call(images)["poses"], training.embed(run, images))


def test_a_model_may_return_logits_and_sgd_takes_its_textbook_step(tmp_path):
    splits = {"train": (images := DATA[0][:8], labels := DATA[1][:8]), "val": stripes(3, seed=9)}
    settings = {"steps": 1, "batch_size": 8, "shift": 0, "test_share": 0, "progress": False}
    run = training.train(splits, tmp_path, model=own.Linear, optimizer=optax.sgd(0.5), **settings)

    def loss(model):
        logits = model(images[..., None] / 255)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    start = own.Linear((17, 17, 1), 3, rngs=own.nnx.Rngs(0))
    expected = jax.tree.map(lambda x, dx: x - 0.5 * dx, start, jax.grad(loss)(start))
    assert_close(arrays_of(run.model), arrays_of(expected))
    assert sum(training.predict(run, images[0])[0].activations.values()) == pytest.approx(1)
    assert run.result["test_accuracy"] is None


def test_a_preset_takes_a_rule_with_options_or_a_rule_of_ones_own(tmp_path):
    settings = TINY | {"iterations": None, "steps": 1, "reconstruction_weight": 0}
    rule = nn.DynamicRouting(iterations=2, leaky=True)
    training.train(DATA, tmp_path / "a", routing=rule, progress=False, **settings)
    assert training.load_run(tmp_path / "a").model.classes.routing == rule

    training.train(DATA, tmp_path / "b", routing=own.Sharp(), progress=False, **settings)
    assert json.loads((tmp_path / "b/config.json").read_text())["model"]["routing"]["name"] is None
    assert training.load_run(tmp_path / "b", routing=own.Sharp()).step == 1
    for other, message in ((None, "rule of your own, Sharp"), (own.Sharp(3.0), "sharpness was")):
        with pytest.raises(ValueError, match=message):
            training.load_run(tmp_path / "b", routing=other)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "capsnet"}, "with preset="),
        ({"model": lambda *_, rngs: 3}, "returned a int"),
        ({"model": lambda x, _, rngs: own.Linear(x, 5, rngs=rngs)}, r"but returns \(2, 5\)"),
        ({"model": own.Linear, "loss": lambda x, _: x.mean()}, "one value per example"),
        ({"model": own.Linear, "types": 4}, "A model of your own has no types"),
        ({"optimizer": optax.sgd(1), "learning_rate": 1}, "for the built-in optimiser"),
        ({"optimizer": optax.sgd(1), "muon": True}, "for the built-in optimiser"),
        ({"optimizer": optax.sgd}, "must be an Optax transformation"),
        ({"callbacks": print}, "a list of functions"),
    ],
)  # fmt: skip
def test_unusable_code_is_named_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        training.train(DATA, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_images_and_labels_must_be_one_pair():
    with pytest.raises(ValueError, match=r"train\(\(images, labels\)\)"):
        training.train(*DATA)
