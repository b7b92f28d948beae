"""ONNX Runtime gives what JAX gives, for every preset, rule and task."""

import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import soundfile
from flax import nnx

import capsjax
from capsjax import data, nn, training
from capsjax._onnx import to_onnx
from capsjax._spec import PRESETS
from capsjax.cli import main
from capsjax.data._augment import apply_model
from capsjax.routing import RULES
from tests.helpers import assert_close, run_python, stripes, whole_except
from tests.training.steps import configure

RANDOM = np.random.default_rng(0)
LABELS = np.arange(10) % 2


def answers(model, images):
    session = onnxruntime.InferenceSession(model)
    names = [x.name for x in session.get_outputs()]
    return dict(zip(names, session.run(names, {"images": images}), strict=True))


def assert_same(function, images):
    model = to_onnx(function, images.shape[1:], {})
    with capsjax.implementation("jax"):
        expected = jax.device_get(jax.jit(function)(images))
    for count in (1, len(images)):
        assert_close(
            answers(model, images[:count]), {k: x[:count] for k, x in expected.items()}, 1e-4
        )


def check(dataset=None, **settings):
    dataset, network, learner = configure(dataset, **settings)
    arrays = {
        name: np.float32(
            RANDOM.uniform(0.1, 0.9, x.shape)
            if x.ndim < 2
            else RANDOM.normal(0, np.prod(x.shape[:-1]) ** -0.5, x.shape)
        )
        for name, x in network.shapes.items()
    }

    def function(images):
        model = network.skeleton.fill(jax.tree.map(jax.numpy.asarray, arrays))
        return learner.task.exported(apply_model(model, images, network.preprocessing))

    assert_same(function, dataset.train.images(range(3)))


# These differ from another only in their sizes. Points have a test of their own.
EXPORTED = sorted(PRESETS.keys() - {"demo", "matrix", "capsnet", "points"})


@pytest.mark.parametrize("preset", whole_except(EXPORTED, "efficient"))
def test_every_preset(preset):
    check(preset=preset, **{"segcaps": {"width": 0.15, "iterations": 1}}.get(preset, {}))


@pytest.mark.parametrize("routing", whole_except(RULES, "em"))
def test_every_rule(routing):
    check(preset="residual", routing=routing, channels=2, types=(2, 3), depth=0)


def test_signals_volumes_and_numbers():
    signals, volumes = [RANDOM.random(90 + 3 * k) for k in range(10)], RANDOM.random((10, 9, 7, 11))
    small = {"preset": "matrix-small", "channels": 4, "types": (2, 2, 2), "iterations": 1}
    check(data.load((signals, LABELS), axes="nl"), head="max_pool", **small)
    check(data.load((signals, RANDOM.random((10, 2))), axes="nl", task="regression"), **small)
    check(data.load(volumes, masks=volumes > 0.5, axes="ndhw"), preset="unet", channels=2)


def test_recordings(tmp_path):
    for k in range(10):
        (tmp_path / str(k % 2)).mkdir(exist_ok=True)
        soundfile.write(tmp_path / f"{k % 2}/{k}.wav", RANDOM.random(700 + 50 * k) - 0.5, 8000)
    check(data.load(tmp_path), preset="cnn")


def test_a_model_of_your_own_is_written_or_its_operation_is_named():
    embed = nnx.Embed(9, 4, rngs=nnx.Rngs(0))

    def function(x):
        pooled = nnx.max_pool(x, (3, 2), (2, 2), "SAME") + nnx.avg_pool(x[:, ::-1], (2, 2), (2, 2))
        return {"logits": jax.nn.gelu(embed((9 * pooled).astype(int) // 2), False).mean((1, 2, 3))}

    assert_same(function, RANDOM.random((3, 6, 8, 1), np.float32))
    with pytest.raises(ValueError, match="JAX's sort"):
        to_onnx(lambda x: {"logits": x.sort(-1)}, (4,), {})


def test_integers_and_nans_mean_what_they_do_in_jax():
    def function(x):
        whole, small = (200 * x - 50).astype(int), (200 * x).astype(np.uint8)
        gaps = jnp.log(x - 0.2)
        outputs = [
            (whole & 6) + (whole | 6) + (whole ^ 5) * ~whole,
            ~small * np.uint8(3) + np.uint8(200),
            jnp.take(jnp.arange(20.0), whole // 4),
            jnp.arange(20.0)[whole // 4],
            jnp.log(jax.nn.sigmoid(60 * x - 30)) + jax.nn.log_sigmoid(300 * x - 150),
            gaps.max(-1, keepdims=True),
            gaps.argmax(-1, keepdims=True),
        ]
        return {"logits": jnp.nan_to_num(jnp.concatenate(outputs, -1, np.float32), nan=-7)}

    assert_same(function, np.random.default_rng(0).random((5, 6), np.float32))


def test_the_command_writes_a_file_with_its_metadata(trained, tmp_path, capsys):
    command, images = ["export", str(trained.path), "--out"], stripes(5)[0]
    assert (
        main([*command, str(tmp_path / "m.onnx")])
        == main([*command, str(tmp_path / "m.onnx")])
        == 0
    )
    found = answers(tmp_path / "m.onnx", np.float32(images[..., None] / 255))
    expected = [[*x.activations.values()] for x in training.predict(trained, images)]
    assert_close(found["activations"], np.array(expected), 1e-4)
    metadata = onnxruntime.InferenceSession(tmp_path / "m.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["class_names"]) == list(trained.class_names)
    assert json.loads(metadata["preprocessing"])["pixel_range"] == [0, 255]
    assert (
        main([*command, str(tmp_path / "m.tflite")]) == 1
        and "cannot write" in capsys.readouterr().err
    )
    assert [x.name for x in tmp_path.iterdir()] == ["m.onnx"]


def test_the_standard_form_has_no_primitive_of_ours():
    layer = nn.ConvCapsules(2, 3, (3,), padding="SAME", rngs=nnx.Rngs(0))
    children = nn.Capsules(np.ones((2, 5, 2, 4, 4), np.float32), np.ones((2, 5, 2), np.float32))
    with capsjax.implementation("standard"):
        assert "capsjax_" not in str(jax.make_jaxpr(layer)(children))


THROUGH_JAX2ONNX = """
import capsjax, jax2onnx, numpy as np, onnxruntime
from capsjax import nn
from flax import nnx
rngs, x = nnx.Rngs(0), np.random.default_rng(0).random((3, 4, 4, 2), np.float32)
primary, classes = nn.PrimaryCapsules(2, 2, (1, 1), rngs=rngs), nn.ClassCapsules(2, 3, rngs=rngs)
window = nn.ConvCapsules(2, 2, (3, 3), routing=nn.DynamicRouting(iterations=2), rngs=rngs)
function = lambda x: classes(window(primary(x))).activations
expected = function(x)
with capsjax.implementation("standard"):
    model = jax2onnx.to_onnx(function, [("batch", 4, 4, 2)], input_names=["x"])
found = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]
np.testing.assert_allclose(found, expected, atol=1e-4)
"""


@pytest.mark.whole
def test_jax2onnx_converts_the_standard_form():
    if "JAX2ONNX" not in os.environ:
        pytest.skip("make test-whole installs jax2onnx")
    run_python("-c", THROUGH_JAX2ONNX, PYTHONPATH=os.environ["JAX2ONNX"])
