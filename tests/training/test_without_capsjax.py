"""An ONNX export and its metadata are enough to reproduce `predict`, also in other tools."""

import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from flax import nnx
from onnxruntime.quantization import quantize_dynamic
from PIL import Image

from capsjax import data, training
from tests.helpers import assert_close, discs, stripes
from tests.training import own
from tests.training.test_windows import LABELS, NAMES, signal, signals, train

EXAMPLE = Path(__file__).parents[2] / "examples/without_capsjax.py"
QUICK = {"steps": 20, "learning_rate": 0.1, "progress": False}


class Smoothing(nnx.Module):
    def __init__(self, input_shape, num_classes, *, rngs):
        self.conv = nnx.Conv(1, num_classes, (5, 5), rngs=rngs)

    def __call__(self, x):
        return self.conv(4 * x - 2)


def alone(run, path):
    model = training.export(run, run.path / "model.onnx")
    return runpy.run_path(str(EXAMPLE))["predict"](str(model), str(path))


def scores(run, path):
    return np.array([*training.predict(run, path)[0].activations.values()])


def test_a_picture_of_another_size_for_a_run_on_arrays(tmp_path):
    images, labels = stripes()
    run = training.train((np.uint16(images) * 16, labels), tmp_path, model=own.Linear, **QUICK)
    Image.fromarray(np.uint16(stripes(1, shape=(25, 40))[0][0]) * 16).save(tmp_path / "new.png")
    assert_close(alone(run, tmp_path / "new.png"), scores(run, tmp_path / "new.png"), 1e-4)


def test_windows(tmp_path):
    run = train((signals(90), NAMES[LABELS]), tmp_path)
    for values in (signal(400, 390), signal(400), signal(50)):
        np.save(tmp_path / "new.npy", values)
        assert_close(alone(run, tmp_path / "new.npy"), scores(run, tmp_path / "new.npy"), 1e-4)


@pytest.mark.parametrize("crop_size", [None, 16])
def test_masks_and_their_probabilities(crop_size, tmp_path):
    images, masks = discs(20, (20, 24))
    run = training.train(
        images, tmp_path, masks=masks, model=Smoothing, crop_size=crop_size, **QUICK
    )
    path = tmp_path / "new.png"
    Image.fromarray(discs(1, (37, 45))[0][0]).save(path)
    (found,) = training.predict(run, path, scores=True, out=tmp_path / "out")
    assert len(np.unique(found.mask)) > 1
    assert (alone(run, path) == found.mask).all()
    assert (training.predict(run, path)[0].mask == found.probabilities.argmax(-1)).all()
    assert_close(np.load(tmp_path / "out/new_probabilities.npy").sum(-1), np.ones((37, 45)))


def test_a_model_that_needs_the_batch_size_gets_one_message(tmp_path):
    class Counting(own.Linear):
        def __call__(self, x):
            return super().__call__(x) / len(x)

    run = training.train(stripes(), tmp_path, model=Counting, **QUICK)
    with pytest.raises(ValueError, match=r"in place of len\(x\)"):
        training.export(run)


@pytest.mark.whole
@pytest.mark.parametrize("name", ["matrix-small", "efficient", "oriented"])
def test_a_shipped_network_in_opencv_and_quantised(name, tmp_path):
    import cv2

    path = training.export(f"pretrained:{name}", tmp_path / "model.onnx")
    quantize_dynamic(path, tmp_path / "small.onnx")
    digits = data.load().test.images(range(16))
    expected = np.array(
        [[*x.activations.values()] for x in training.predict(f"pretrained:{name}", digits)]
    )
    network = cv2.dnn.readNetFromONNX(str(path))
    network.setInput(digits)
    assert_close(network.forward("activations"), expected, 1e-3)
    session = onnxruntime.InferenceSession(tmp_path / "small.onnx")
    (found,) = session.run(["activations"], {"images": digits})
    assert (found.argmax(-1) == expected.argmax(-1)).all()
