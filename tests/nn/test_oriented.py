"""Capsules that turn with the image."""

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image

import capsjax
from capsjax import nn, training
from capsjax.testing import check_equivariance
from tests.helpers import RULES, assert_close, build, rule_name, stripes, write_folder

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.random((2, 5, 5, 2), np.float32)


def shaken(module):
    """As after training: no weight has a special value."""
    shake = lambda x: x + np.float32(0.3 * RANDOM.standard_normal(x.shape))  # noqa: E731
    nnx.update(module, jax.tree.map(shake, jax.device_get(nnx.state(module, nnx.Param))))
    call = jax.jit(lambda module, x: module(x))
    return lambda x: call(module, x)


class Stack(nnx.Module):
    def __init__(self, rngs, routing=RULES[0], **options):
        self.first = nn.OrientedConv(2, 2, 5, from_image=True, **options, rngs=rngs)
        self.second = nn.OrientedConv(2, 3, 3, padding="VALID", **options, rngs=rngs)
        self.primary = nn.OrientedPrimaryCapsules(3, 2, columns=4, **options, rngs=rngs)
        routed = {"pose_shape": self.primary.pose_shape, "routing": routing, "rngs": rngs}
        self.classes = nn.ClassCapsules(2, 3, **routed)
        self.dense = nn.DenseCapsules(3, 2, **routed)

    def __call__(self, images):
        features = jax.nn.tanh(self.second(jax.nn.relu(self.first(images))) / 4)
        primary = self.primary(features)
        classes = self.classes(primary)
        return features, primary, nn.max_pool(primary), classes, self.dense(classes)


@pytest.mark.parametrize("rule", RULES, ids=rule_name)
def test_every_rule_keeps_the_property(rule):
    check_equivariance(shaken(build(lambda rngs: Stack(rngs, rule, orientations=4))), IMAGES)


@pytest.mark.parametrize(("orientations", "mirrors"), [(12, False), (8, True)])
def test_other_orientations_mirrors_and_oblong_images(orientations, mirrors):
    stack = shaken(build(lambda rngs: Stack(rngs, orientations=orientations, mirrors=mirrors)))
    check_equivariance(stack, IMAGES[:, 1:], mirrors=mirrors)
    poses, turned = (stack(np.rot90(IMAGES, k, (1, 2)))[3].poses for k in (0, 3))
    assert_close(
        capsjax.angle_between(poses, turned, mirrors=mirrors), np.full((2, 3), 270.0), 1e-4
    )


def test_the_check_finds_an_ordinary_convolution_an_uneven_stride_and_no_mirrors():
    rngs = nnx.Rngs(0)
    oriented = nn.OrientedConv(2, 2, 3, from_image=True, rngs=rngs)
    for function in (nnx.Conv(2, 2, (3, 3), rngs=rngs), lambda x: oriented(x)[:, 1::3, 1::2]):
        with pytest.raises(AssertionError, match="does not follow a turn of 90"):
            check_equivariance(function, IMAGES)
    with pytest.raises(AssertionError, match="a mirror image"):
        check_equivariance(lambda x: oriented(x).max(-2), IMAGES, mirrors=True)


def test_the_symmetry_travels_through_sequential_beside_a_mask():
    rngs = nnx.Rngs(0)
    options = {"pose_shape": (4, 4), "routing": nn.DynamicRouting(), "rngs": rngs}
    stem = nnx.Sequential(
        nn.OrientedConv(2, 2, 3, orientations=4, from_image=True, rngs=rngs),
        nn.OrientedPrimaryCapsules(2, 2, columns=4, orientations=4, rngs=rngs),
    )
    head = shaken(
        nnx.Sequential(nn.ConvCapsules(2, 2, (1, 1), **options), nn.ClassCapsules(2, 3, **options))
    )

    def model(inputs):
        capsules = stem(inputs[0]).replace(mask=inputs[1])
        return capsules, head(capsules)

    check_equivariance(model, (IMAGES, RANDOM.random((2, 5, 5)) < 0.7))


def test_a_constant_proves_nothing():
    with pytest.raises(AssertionError, match="do not depend on the input"):
        check_equivariance(lambda x: np.ones((len(x), 3)), IMAGES)


def test_what_cannot_turn_is_refused_or_warned_of():
    rngs = nnx.Rngs(0)
    capsules = nn.OrientedPrimaryCapsules(1, 2, rngs=rngs)(np.ones((3, 3, 8, 1), np.float32))
    with pytest.raises(ValueError, match="does not turn with the object"):
        nn.ConvCapsules(2, 2, (3, 3), pose_shape=(8, 8), rngs=rngs)(capsules)
    with pytest.warns(UserWarning, match="no longer turn"):
        capsules.flatten()
    with pytest.raises(ValueError, match="from_image=True"):
        nn.OrientedConv(2, 2, 3, rngs=rngs)(IMAGES)


@pytest.mark.parametrize("rows", [7, 8])
def test_the_angle_lies_between_the_rows(rows):
    def pose(degrees):
        angles = 2 * np.pi * np.arange(rows)[:, None] / rows - np.radians(degrees)[..., None, None]
        return np.cos(angles * np.array([[[1, 2, 3]]]) + np.array([[[0.3, 1, 2]]])) + 5

    angles = np.array([0, 0.4, 33.3, 181, 359.5])
    np.testing.assert_allclose(
        capsjax.angle_between(pose(0 * angles), pose(angles)), angles, atol=0.01
    )
    assert capsjax.angle_between(np.zeros((8, 2)), np.zeros((8, 2))) == 0


@pytest.mark.parametrize(("head", "side"), [("shared", None), ("average_pool", 24)])
@pytest.mark.whole
def test_a_turned_file_gets_the_same_answer(head, side, tmp_path):
    images, labels = stripes(30, shape=(20, 25, 3))
    settings = {
        "preset": "oriented",
        "channels": 2,
        "head": head,
        "steps": 4,
        "batch_size": 4,
        "image_size": side,
    }
    run = training.train(
        write_folder(tmp_path / "data", images, labels),
        tmp_path / "run",
        progress=False,
        **settings,
    )
    photo, paths = (
        RANDOM.integers(0, 255, (41, 30, 3), np.uint8),
        [tmp_path / f"{k}.png" for k in range(4)],
    )
    for k, path in enumerate(paths):
        Image.fromarray(np.rot90(photo, k)).save(path)
    first, *others = training.predict(run.path, paths)
    assert_close([x.activations for x in others], [first.activations] * 3)
    if head == "shared":
        poses = training.embed(run, paths)[:, 0]
        np.testing.assert_allclose(
            capsjax.angle_between(poses[0], poses), [0, 90, 180, 270], atol=0.01
        )
        assert "turns.png" in [x.name for x in training.inspect(run).pictures]
