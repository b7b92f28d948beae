"""Runs that start from trained weights: a backbone's, or another run's."""

import functools

import jax
import numpy as np
import pydicom
import pytest
from flax import nnx
from safetensors.numpy import save_file

from capsjax import training
from capsjax._runs import RunFolder, arrays_of
from capsjax.models import _resnet
from capsjax.models._backbones import BACKBONES
from capsjax.training import _job
from tests.helpers import TINY, assert_close, discs, stripes
from tests.training.steps import configure

QUICK = TINY | {"reconstruction_weight": 0, "progress": False}


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return training.train(stripes(), tmp_path_factory.mktemp("parent"), **QUICK)


def moved(run, parent):
    theirs = arrays_of(parent.model)
    pairs = ((name, x, theirs[name]) for name, x in arrays_of(run.model).items())
    return {
        name.split("/")[0] for name, x, y in pairs if x.shape != y.shape or abs(x - y).max() > 1e-6
    }


def test_a_finished_run_is_extended_with_init_from(parent, tmp_path):
    with pytest.raises(ValueError, match="for longer, add --init-from"):
        training.train(stripes(), parent.path, **QUICK | {"steps": 9})
    settings = {"init_from": parent.path, "steps": 2, "learning_rate": 1e-12, "progress": False}
    run = training.train(stripes(), tmp_path, **settings)
    assert (run.settings.preset, run.settings.types, moved(run, parent)) == ("capsnet", (2,), set())
    assert training.train(stripes(), tmp_path, **settings).result == run.result


def test_other_classes_get_a_new_class_layer_and_freezing_spares_the_rest(parent, tmp_path, capsys):
    images, labels = stripes()
    source = (images, np.array(["x", "y", "z"])[labels])
    run = training.train(source, tmp_path, init_from=parent, freeze=True, steps=2)
    said = capsys.readouterr().err
    assert f"Kept from {parent.path}: conv, primary (" in said and "Started anew: classes (" in said
    assert moved(run, parent) == {"primary", "classes"}


def test_slices_that_were_scaled_alone_still_are_after_init_from(tmp_path):
    for k, (image, label) in enumerate(zip(*stripes(30), strict=True)):
        header = pydicom.Dataset()
        header.set_pixel_data(np.uint16(image) * (1 + k), "MONOCHROME2", 16)
        header.SOPClassUID = pydicom.uid.MRImageStorage
        (folder := tmp_path / "scans" / str(label)).mkdir(parents=True, exist_ok=True)
        header.save_as(folder / f"{k}.dcm", enforce_file_format=True)
    before = training.train(tmp_path / "scans", tmp_path / "before", **QUICK)
    after = training.train(out=tmp_path / "after", init_from=before, steps=1, progress=False)
    assert before.preprocessing.scale_each
    assert after.preprocessing.scale_each


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """A file laid out as PyTorch's, of a ResNet-18 with one block in each stage."""
    with pytest.MonkeyPatch.context() as patch:
        build = functools.partial(_resnet.ResNet, (1, 1, 1, 1), False)
        patch.setitem(BACKBONES, "resnet18", BACKBONES["resnet18"]._replace(build=build))
        shapes = nnx.state(nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0))))
        random, arrays = np.random.default_rng(0), {}
        for (*path, kind), x in nnx.to_flat_state(shapes):
            name = {"kernel": "weight", "scale": "weight", "bias": "bias"}.get(
                kind, f"running_{kind}"
            )
            value = random.uniform(0.5, 1, x.shape) - (kind in ("bias", "mean")) * 0.75
            if kind == "kernel":
                value = random.normal(0, np.prod(x.shape[:3]) ** -0.5, x.shape).transpose(
                    3, 2, 0, 1
                )
            arrays[".".join(map(str, (*path, name)))] = np.ascontiguousarray(value, np.float32)
        save_file(arrays, path := tmp_path_factory.mktemp("weights") / "model.safetensors")
        yield path, arrays


BACKBONE = {"image_size": 32, "types": 2, "iterations": 1, "steps": 3, "batch_size": 4}
BACKBONE |= {"log_every": 1, "freeze": True}


@pytest.mark.whole
def test_a_frozen_backbone_runs_once_and_stays_in_the_run(weights, tmp_path, capsys, monkeypatch):
    (path := tmp_path / "own.safetensors").symlink_to(weights[0])
    once = training.train(stripes(), tmp_path / "once", backbone=path, **BACKBONE)
    assert "features, once" in capsys.readouterr().err
    monkeypatch.setattr(_job, "sees_fixed_features", lambda _: False)
    each = training.train(stripes(), tmp_path / "each", backbone=path, **BACKBONE)
    assert "features, once" not in capsys.readouterr().err
    assert_close(*(RunFolder(x.path).read_metrics() for x in (once, each)), 1e-4)

    path.unlink()
    backbone = (run := training.load_run(once.path)).model.backbone
    expected = weights[1]["layer2.0.conv1.weight"].transpose(2, 3, 1, 0)
    np.testing.assert_array_equal(backbone.layer2[0].conv1.kernel[...], expected)
    np.testing.assert_array_equal(backbone.bn1.var[...], weights[1]["bn1.running_var"])
    assert training.evaluate(run, stripes()).accuracy == once.result["test_accuracy"]


@pytest.mark.parametrize(
    ("options", "learns"),
    [({"freeze": True}, False), ({"head": "plain"}, True)],
    ids=["frozen-capsules", "unfrozen-plain"],
)
@pytest.mark.whole
def test_a_backbone_segments(weights, tmp_path, options, learns):
    images, masks = discs(12)
    settings = {"image_size": 32, "steps": 2, "batch_size": 2, "progress": False} | options
    run = training.train(images, tmp_path, masks=masks, backbone=weights[0], **settings)
    assert run.settings.preset == "backbone-masks"
    first = weights[1]["conv1.weight"].transpose(2, 3, 1, 0)
    assert (run.model.backbone.conv1.kernel[...] != first).any() == learns
    assert training.predict(run, images[:1])[0].mask.shape == masks[0].shape


def test_the_backbones_pooling_is_flaxs():
    x = np.random.default_rng(0).random((2, 7, 6, 3))
    assert_close(_resnet._max_pool(x), nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1))))


def test_an_unfrozen_backbone_learns_at_a_tenth_of_the_rate(weights):
    _, network, learner = configure(backbone=weights[0], steps=10)
    params = {x: np.ones(1, np.float32) for x in ("backbone", "primary")}
    params = {name: {"conv1": {"kernel": x}} for name, x in params.items()}
    updates, _ = learner.optimizer.update(params, learner.optimizer.init(params), params)
    slow, fast = jax.tree.leaves(updates)
    assert_close(slow / fast, np.array([0.1]))
    assert "backbone/conv1/kernel" in learner.trained & network.shapes.keys()


def test_unusable_weights_are_named_and_leave_no_folder(weights, tmp_path, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    save_file({"other": np.ones(1)}, tmp_path / "other.safetensors")
    for name, message in (
        (
            "resnet18",
            r"huggingface\.co/timm/resnet18\.a1_in1k/resolve/[0-9a-f]{40}/model\.safetensors",
        ),
        ("resnet19", "backbone must be resnet18, resnet50 or a"),
        (__file__, "is no safetensors file"),
        (tmp_path / "other.safetensors", "weights of none of resnet18, resnet50"),
    ):
        with pytest.raises((ValueError, OSError), match=message):
            training.train(stripes(), tmp_path / "run", backbone=name, **BACKBONE)
    assert not (tmp_path / "run").exists()
