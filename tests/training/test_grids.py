"""Training on signals, recordings and volumes, and predicting numbers."""

import json

import jax
import nibabel
import numpy as np
import pytest
import soundfile
from flax import nnx
from sklearn import metrics

from capsjax import data, training
from capsjax.cli import main
from capsjax.models._strided_stem import log_mel
from tests.helpers import assert_close, stripes
from tests.training import own
from tests.training.steps import configure

RANDOM = np.random.default_rng(0)
LABELS = np.arange(40) % 2
WAVES = [300 + 50 * np.sin(np.arange(60 + k) * (0.3 + 0.6 * (k % 2)) + k) for k in range(40)]
SMALL = {
    "preset": "matrix-small",
    "channels": 8,
    "types": (2, 2, 2),
    "iterations": 1,
    "batch_size": 8,
}


def exported(run):
    return jax.export.deserialize(bytearray(training.export(run).read_bytes()))


@pytest.mark.parametrize("preset", ["matrix-small", "residual", "cnn"])
def test_an_answer_does_not_depend_on_the_padding(preset):
    network = configure(data.load((WAVES, LABELS), axes="nl"), preset=preset)[1]
    random = np.random.default_rng(0)
    arrays = {
        k: np.float32(
            random.uniform(0.1, 0.9, x.shape) if x.ndim < 2 else random.normal(0, 0.2, x.shape)
        )
        for k, x in network.shapes.items()
    }
    model, signal = network.skeleton.fill(arrays), random.standard_normal((1, 59, 1), np.float32)
    padded = np.pad(signal, [(0, 0), (0, 38), (0, 0)], constant_values=1e6)
    call = jax.jit(lambda model, x, mask: model(x, mask=mask))
    assert_close(call(model, padded, np.arange(97)[None] < 59), call(model, signal, None), 1e-4)


@pytest.mark.parametrize("preset", ["matrix-small", "residual", "cnn", "segcaps", "unet"])
@pytest.mark.parametrize(
    ("shape", "axes"), [((9000, 2), "nlc"), ((11, 15, 20), "nhwc"), ((20, 45, 33), "ndhw")]
)
def test_the_presets_take_any_rank(preset, shape, axes):
    arrays, has_masks = RANDOM.random((10, *shape), np.float32), preset in ("segcaps", "unet")
    masks = (arrays[..., 0] if "c" in axes else arrays) > 0.7 if has_masks else None
    dataset = data.load(arrays if has_masks else (arrays, LABELS[:10]), masks=masks, axes=axes)
    _, network, learner = configure(dataset, preset=preset)
    output = jax.eval_shape(
        lambda x, y: network.skeleton.fill(x)(y), network.shapes, dataset.train.images([0])
    )
    learner.task.check_output(output, (1, *network.input_shape))
    assert sum(x.size for x in network.shapes.values()) < 2_000_000


@pytest.mark.whole
def test_signals_of_unequal_length_through_every_command(tmp_path, capsys):
    rows = (",".join(map(str, ["ab"[y], *x])) for x, y in zip(WAVES, LABELS, strict=True))
    table = tmp_path / "waves.csv"
    table.write_text("\n".join(rows))
    settings = SMALL | {"steps": 60, "scale_each": True, "progress": False}
    own.train_until(20, table, tmp_path / "run", **settings)
    run = training.train(table, tmp_path / "run", **settings)
    assert run.result["test_accuracy"] == 1
    for command in (["data", table], ["embed", run.path, table], ["inspect", run.path]):
        assert main([*map(str, command), "--out", str(tmp_path / command[0])]) == 0
    assert (tmp_path / "inspect/routing.png").exists() and training.evaluate(run.path).accuracy == 1
    assert "image" not in "".join(capsys.readouterr()).replace(str(tmp_path), "")
    np.save(tmp_path / "long.npy", np.tile(WAVES[3], 3))
    command = ["predict", run.path, tmp_path / "long.npy", "--windows", "--format", "csv"]
    assert main([*map(str, command)]) == 0
    rows = [x.split(",") for x in capsys.readouterr().out.splitlines()]
    assert [x[1::2] for x in rows] == [["label", "window"], ["b", "0"], ["b", "45"], ["b", "90"]]
    found = training.predict(run, table)
    assert [x.label for x in found] == ["ab"[y] for y in LABELS]
    assert_close(training.predict(run, WAVES[3] / 7)[0].activations, found[3].activations, 1e-3)
    padded = np.full((1, *run.preprocessing.input_shape), np.nan, np.float32)
    padded[0, :63, 0] = WAVES[3]
    assert_close(
        exported(run).call(padded)["activations"][0],
        np.array([*found[3].activations.values()]),
        1e-4,
    )


class Tokens(nnx.Module):
    def __init__(self, input_shape, num_classes, *, rngs):
        self.embed = nnx.Embed(5000, num_classes, rngs=rngs)

    def __call__(self, ids, mask=None):
        return self.embed(ids[..., 0]).sum(-2, where=mask[..., None])


def test_a_model_of_your_own_gets_token_ids_and_their_mask(tmp_path):
    texts = [RANDOM.integers(0, 4, 5 + k) + 4990 * (k % 2) for k in range(40)]
    run = training.train(
        (texts, LABELS), tmp_path, axes="nl", model=Tokens, steps=3, progress=False
    )
    logits = np.asarray(run.model.embed.embedding[...])[texts[3]].sum(0)
    found = training.predict(run, texts[3])[0].activations
    assert_close(np.array([*found.values()]), jax.nn.softmax(logits))
    assert run.preprocessing.levels is None  # Or a text of rare ids would be refused.


def test_the_spectrogram_peaks_at_a_tones_band():
    tone = np.float32(np.sin(2 * np.pi * 1000 * np.arange(4000) / 8000))
    bands, mask = jax.jit(log_mel, static_argnums=2)(tone, np.arange(4000) < 3000, 8000)
    assert bands.shape == (50, 41) and mask.sum() == 38
    assert bands[10, :40].argmax() == round(41 * np.log1p(1000 / 700) / np.log1p(4000 / 700)) - 1


def test_recordings_are_exported_with_their_spectrogram(tmp_path):
    for k in range(20):
        (tmp_path / "data" / str(k % 2)).mkdir(parents=True, exist_ok=True)
        tone = np.sin(np.arange(900 + 10 * k) * (0.3 + k % 2)) / 2
        soundfile.write(tmp_path / f"data/{k % 2}/{k}.wav", tone, 8000, "FLOAT")
    run = training.train(
        tmp_path / "data", tmp_path / "run", preset="cnn", steps=20, batch_size=4, progress=False
    )
    found = training.predict(run, tmp_path / "data/1/19.wav")[0]
    samples = np.float32(np.resize(tone, run.preprocessing.size))[None, :, None]
    assert found.label == "1" and run.preprocessing.size == tone.shape
    assert_close(
        exported(run).call(samples)["activations"][0], np.array([*found.activations.values()]), 1e-3
    )


@pytest.mark.whole
def test_a_predicted_volume_lies_on_its_scan(tmp_path):
    affine = np.array([[0, -2, 0, 9], [1.5, 0, 0, -4], [0, 0, 3, 7], [0, 0, 0, 1]])
    for k in range(10):
        mask = np.zeros((10 + k % 3, 12, 19), np.uint8)
        mask[2:6, 1 + k % 4 : 8, 3:] = 5
        scan = np.float32((mask + RANDOM.random(mask.shape)) * 10 ** (k % 3))
        for name, values in (("scans", scan), ("masks", mask)):
            (tmp_path / name).mkdir(exist_ok=True)
            nibabel.Nifti1Image(values, affine).to_filename(tmp_path / name / f"{k}.nii.gz")
    settings = {
        "preset": "unet",
        "channels": 2,
        "crop_size": 16,
        "steps": 60,
        "learning_rate": 0.05,
    }
    run = training.train(
        tmp_path / "scans", tmp_path / "run", masks=tmp_path / "masks", progress=False, **settings
    )
    command = ["predict", str(run.path), str(tmp_path / "scans/9.nii.gz"), "--out", str(tmp_path)]
    assert main(command) == main(command) == main(["inspect", str(run.path)]) == 0
    found = nibabel.load(tmp_path / "9_mask.nii.gz")
    assert_close(found.affine, affine)
    assert (found.get_fdata() == mask).mean() > 0.99 and run.result["test_dice"] > 0.95
    nibabel.Nifti1Image(0 * mask, affine, found.header).to_filename(tmp_path / "9_mask.nii.gz")
    assert main(command) == 1


def test_numbers_are_learnt_from_poses_and_reported_in_their_own_units(tmp_path, capsys):
    images, places = stripes(90)
    values = np.stack([1000 + 50.0 * places, -0.001 * places**2], -1)
    settings = SMALL | {"task": "regression", "steps": 150, "shift": 0, "progress": False}
    run = training.train((images, values), tmp_path, **settings)
    assert run.result["test_r2"] > 0.95 and training.evaluate(run).mae == pytest.approx(
        run.result["test_mae"], 1e-3
    )
    other = stripes(12, seed=1)[0], values[:12]
    found = training.evaluate(run, other, out=tmp_path / "out")
    answers = np.array([[*x.values.values()] for x in training.predict(run, other[0])])
    assert_close(found.mae, metrics.mean_absolute_error(other[1], answers), 1e-3)
    assert_close(found.rmse, metrics.root_mean_squared_error(other[1], answers), 1e-3)
    assert_close(found.r2, metrics.r2_score(other[1], answers), 1e-3)
    assert_close(found.per_target["0"]["baseline_mae"], 100 / 3)
    assert [x.name for x in found.files] == ["examples.csv", "predictions.png"]
    assert_close(exported(run).call(np.float32(other[0][..., None] / 255))["values"], answers, 1e-4)
    assert training.inspect(run, other[0]).pictures and json.loads(
        (tmp_path / "result.json").read_text()
    )
    with pytest.raises(ValueError, match="class_weights has no meaning"):
        training.train((images, values), tmp_path / "other", class_weights="balanced", **settings)
