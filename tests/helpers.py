import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image

from capsjax import nn, routing

RULES = [rule() for rule in routing.RULES.values()]

# The quickest run that has every part: routing, a decoder, validation and checkpoints.
TINY = {
    "preset": "capsnet",
    "channels": 4,
    "types": 2,
    "iterations": 2,
    "batch_size": 8,
    "steps": 6,
    "log_every": 1,
    "checkpoint_every": 3,
}


def whole_except(cases, *quick):
    """Parameters of which `make test` runs those named, and `make test-whole` the others."""
    assert set(quick) <= set(cases)
    return [pytest.param(x, marks=() if x in quick else pytest.mark.whole) for x in cases]


def rule_name(rule):
    return type(rule).__name__


def assert_close(actual, expected, tolerance=1e-5):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(x) == np.shape(y)
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_finite(tree):
    for x in jax.tree.leaves(tree):
        assert np.isfinite(x).all()


def assert_gradient_matches_differences(function, args, step=1e-6):
    """Compare a scalar function's gradient with central differences, argument by argument."""
    leaves, structure = jax.tree.flatten(args)
    flat = jax.jit(lambda *xs: function(*jax.tree.unflatten(structure, xs)))
    grads = jax.jit(jax.grad(flat, range(len(leaves))))(*leaves)
    random = np.random.default_rng(1)
    for k, grad in enumerate(grads):
        direction = random.standard_normal(grad.shape)
        ahead, behind = (
            float(flat(*leaves[:k], np.asarray(leaves[k]) + h * direction, *leaves[k + 1 :]))
            for h in (step, -step)
        )
        assert_close((np.asarray(grad) * direction).sum(), (ahead - behind) / (2 * step))


def weigh(tree):
    """A scalar that depends on every entry differently."""
    return sum(
        (x * np.cos(np.arange(x.size)).reshape(x.shape)).sum() for x in jax.tree.leaves(tree)
    )


def build(make):
    """Make a module in one compiled call, which is quicker than one per operation."""
    return jax.jit(lambda: make(nnx.Rngs(0)))()


def random_capsules(*shape, pose_shape=(2, 3), seed=0):
    random = np.random.default_rng(seed)
    return nn.Capsules(random.standard_normal((*shape, *pose_shape)), random.uniform(0.1, 1, shape))


def stripes(count=30, classes=3, shape=(17, 17), seed=0):
    """Noisy uint8 images whose class is the place of a bright band."""
    labels = np.arange(count) % classes
    images = np.random.default_rng(seed).integers(0, 60, (count, *shape), dtype=np.uint8)
    for image, label in zip(images, labels, strict=True):
        image[3 + 4 * label : 6 + 4 * label] += 180
    return images, labels


def write_folder(root, images, labels, names=("a", "b", "c"), save=None):
    for k, (image, label) in enumerate(zip(images, labels, strict=True)):
        folder = root / names[label]
        folder.mkdir(parents=True, exist_ok=True)
        if save is None:
            Image.fromarray(image).save(folder / f"{k:03}.png")
        else:
            save(image, folder / f"{k:03}")
    return root


def read_back(dataset, *splits):
    """Each image's bytes, and the names of its classes."""
    found, names = {}, np.array(dataset.class_names)
    for split in (getattr(dataset, x) for x in splits or ("train", "validation", "test")):
        for image, label in zip(split.images(range(len(split))), split.labels, strict=True):
            ids = np.flatnonzero(label) if label.ndim else [label]
            found[np.uint8(np.round(255 * image)).tobytes()] = set(names[ids].tolist())
    return found


def discs(count=30, shape=(15, 18), seed=0):
    """Noisy uint8 images of a grey disc with a bright middle, and masks of 0, 1 and 2."""
    random = np.random.default_rng(seed)
    centres = random.uniform(0.3, 0.7, (count, 2, 1, 1)) * np.reshape(shape, (2, 1, 1))
    distances = np.linalg.norm(np.indices(shape) - centres, axis=1) / min(shape)
    masks = np.uint8(distances < 0.35) + np.uint8(distances < 0.18)
    return 100 * masks + random.integers(0, 50, masks.shape, dtype=np.uint8), masks


def write_pairs(root, images, masks, ending=".png"):
    """Save arrays as images and pictures as their masks; return the two folders."""
    for name in ("images", "masks"):
        (root / name).mkdir(parents=True)
    for k, (image, mask) in enumerate(zip(images, masks, strict=True)):
        Image.fromarray(image).save(root / "images" / f"{k}.png")
        mask.save(root / "masks" / f"{k}{ending}")
    return root / "images", root / "masks"


def flags(settings):
    return [word for k, v in settings.items() for word in (f"--{k.replace('_', '-')}", str(v))]


def start_python(*args, devices=1, **env):
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)} | env
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *map(str, args)], env=env, **pipes)


def finish(process, status=0, timeout=500):
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def run_python(*args, **options):
    return finish(start_python(*args, **options))
