import json

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image
from sklearn.metrics import f1_score, jaccard_score

from capsjax import data, nn, training
from capsjax._tasks import Objective, Segmentation
from capsjax.cli import main
from capsjax.data._augment import Augmentation, augment
from capsjax.data._dataset import Batch, drawn_batch
from capsjax.data._masks import Masks
from tests.helpers import assert_close, discs, write_pairs
from tests.training import own

IMAGES, MASKS = discs()
LEVELS = np.uint8([0, 128, 255])


def targets(count):
    return Masks(names=tuple(map(str, range(count))), values=tuple(range(count)))


class Shallow(nnx.Module):
    def __init__(self, input_shape, num_classes, *, rngs):
        self.primary = nn.PrimaryCapsules(1, 2, (1, 1), pose_shape=(1, 4), rngs=rngs)
        self.classes = nn.ConvCapsules(
            2, num_classes, (1, 1), sum_window=True, pose_shape=(1, 4),
            routing=nn.DynamicRouting(iterations=2), rngs=rngs,
        )  # fmt: skip

    def __call__(self, images):
        return self.classes(self.primary(4 * images - 2))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("discs")
    images, masks = write_pairs(root, IMAGES, map(Image.fromarray, LEVELS[MASKS]))
    settings = {"preset": "unet", "channels": 4, "steps": 80, "learning_rate": 0.02}
    return training.train(images, root / "run", masks=masks, progress=False, **settings)


def test_dice_and_iou_are_those_of_the_predicted_masks(run):
    images, masks = discs(5, seed=1)
    found = training.evaluate(run, images, masks=LEVELS[masks])
    predicted = np.ravel([x.mask for x in training.predict(run, images)])
    for ours, theirs in ((found.dice, f1_score), (found.iou, jaccard_score)):
        expected = theirs(LEVELS[masks].ravel(), predicted, average=None)
        assert_close(np.array([ours[name] for name in ("0", "128", "255")]), expected)
    assert_close(found.mean_dice, (found.dice["128"] + found.dice["255"]) / 2)
    assert training.evaluate(run.path).mean_dice == run.result["test_dice"] > 0.9


def test_the_commands_write_masks_at_the_original_size(run, tmp_path, capsys):
    Image.fromarray(IMAGES[0]).resize((55, 31)).save(tmp_path / "big.jpg")
    for command, *rest in (["predict", tmp_path / "big.jpg"], ["inspect"], ["evaluate"]):
        assert main([command, *map(str, (run.path, *rest, "--out", tmp_path))]) == 0
    assert "Mean Dice 0.9" in capsys.readouterr().out
    with (
        Image.open(tmp_path / "big_mask.png") as mask,
        Image.open(tmp_path / "big_overlay.png") as x,
    ):
        assert mask.size == x.size == (55, 31)
        assert np.unique(mask).tolist() == [0, 128, 255]
    assert (tmp_path / "masks.png").exists() and (tmp_path / "examples.csv").exists()


def test_the_export_gives_the_same_masks(run, tmp_path):
    exported = jax.export.deserialize(bytearray(training.export(run, tmp_path / "m").read_bytes()))
    values = np.array(json.loads((tmp_path / "m.json").read_text())["mask_values"]["values"])
    found = values[exported.call(np.float32(IMAGES[:2, ..., None] / 255))["activations"].argmax(-1)]
    np.testing.assert_array_equal(found, [x.mask for x in training.predict(run, IMAGES[:2])])


@pytest.mark.whole
def test_capsules_learn_masks_from_arrays_resume_and_export(tmp_path):
    settings = {"model": Shallow, "masks": MASKS, "steps": 150, "learning_rate": 0.05}
    own.train_until(20, IMAGES, tmp_path, batch_size=4, progress=False, **settings)
    run = training.train(IMAGES, tmp_path, batch_size=4, progress=False, **settings)
    assert run.result["test_dice"] > 0.9
    assert 0 < training.inspect(run).layers[-1].entropy <= 1
    exported = jax.export.deserialize(bytearray(training.export(run).read_bytes()))
    images = np.float32(IMAGES[:3, ..., None] / 255)
    assert_close(exported.call(images)["activations"], run.model(images).activations)


def test_the_segcaps_recipe_steps_alike_in_every_direction_of_a_kernel(tmp_path):
    settings = {"model": Shallow, "preset": "segcaps", "masks": MASKS, "steps": 1}
    training.train(IMAGES, tmp_path, progress=False, **settings)
    before = Shallow((15, 18, 1), 3, rngs=nnx.Rngs(0)).classes.kernel[...]
    moved = training.load_run(tmp_path, model=Shallow).model.classes.kernel[...] - before
    sizes = np.linalg.svd(moved[0, 0, 0].swapaxes(0, 1).reshape(4, 12), compute_uv=False)
    # Grey levels span two directions. Muon scales the rate by the root of outputs over inputs.
    np.testing.assert_allclose(sizes[:2], 0.05 * np.sqrt(12 / 4), rtol=0.35)


def test_masks_move_with_their_images_and_are_never_blended():
    how = Augmentation(shift=3, rotate=30, zoom=0.2, flip=True)
    keys, shape = (
        jax.random.split(jax.random.key(0), 8),
        data.Preprocessing(size=(15, 18), channels=1),
    )
    change = jax.vmap(lambda key, x: augment(key, x, how, shape))
    batch = Batch(np.float32(MASKS[:8, ..., None]), 3 * MASKS[:8])
    images, masks, _ = Segmentation(targets(7), Objective("dice")).augmented(
        batch, lambda x: change(keys, x)
    )
    assert np.unique(masks).tolist() == [0, 3, 6, 7]  # What comes from outside is ignored.
    masks = masks % 7
    assert (
        (masks != batch.labels).mean() > 0.1 > 0.03 > (masks != 3 * images[..., 0].round()).mean()
    )


def test_missing_a_small_foreground_costs_as_much_as_missing_a_large_one():
    labels = np.int32(np.arange(10_000).reshape(1, 100, 100) < np.array([[[20]], [[3000]]]))
    nothing = np.broadcast_to([9.0, -9.0], (2, 100, 100, 2))
    dice, plain = (
        Segmentation(targets(2), Objective(x)).loss(None, nothing, Batch(None, labels), 0)
        for x in ("dice", "cross-entropy")
    )
    assert_close(dice - plain, np.array([20 / 21, 1]), 1e-3)


@pytest.mark.parametrize(
    ("source", "preset", "message"),
    [
        ((IMAGES, MASKS), "cnn", "use segcaps or unet"),
        ((IMAGES[..., None], np.arange(30) % 2), "segcaps", "--masks"),
    ],
)
def test_a_preset_for_the_other_task_is_refused(source, preset, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        training.train(source, tmp_path, preset=preset)


def test_ignored_pixels_have_no_part_in_the_loss_or_its_gradient():
    task, labels = Segmentation(targets(2), Objective("dice")), np.int32(MASKS[:2])
    logits = np.random.default_rng(0).standard_normal((*labels.shape, 2), np.float32)

    def loss(logits, labels):
        return task.loss(None, logits, Batch(None, labels), 0).sum()

    value, gradient = jax.value_and_grad(loss)(logits, labels)
    np.testing.assert_array_equal(np.abs(gradient).sum(-1) == 0, labels == 2)
    kept = [
        loss(x[y < 2][None, None], y[y < 2][None, None])
        for x, y in zip(logits, labels, strict=True)
    ]
    assert_close(value, sum(kept))


class Threshold(nnx.Module):
    """Right about `discs` from the start, pixel by pixel, whatever it sees of them."""

    def __init__(self, input_shape, num_classes, *, rngs):
        self.scale, self.levels = nnx.Param(np.float32(50)), tuple(range(num_classes))

    def __call__(self, images):
        centres = (100 * np.float32(self.levels) + 25) / 255
        return -self.scale[...] * (images - centres[None, None, None]) ** 2


QUICK = {"model": Threshold, "steps": 1, "batch_size": 2, "progress": False}


def test_figures_are_at_the_masks_resolution_with_a_mean_over_images_and_a_baseline(tmp_path):
    images, masks = discs(20, (40, 48))
    masks[:, :4] = 9
    options = {"image_size": 12, "ignore_label": 9, "background": "none"}
    run = training.train(images, tmp_path, masks=masks, **options, **QUICK)
    images = images + 1  # The weights have not seen these.
    found = training.evaluate(run, images[:5], masks=masks[:5], out=tmp_path / "out")
    predicted = np.stack([x.mask for x in training.predict(run, images[:5])])[:, 4:].reshape(5, -1)
    truth = masks[:5, 4:].reshape(5, -1)
    each = [f1_score(x, y, average="macro") for x, y in zip(truth, predicted, strict=True)]
    assert_close(found.mean_iou, jaccard_score(truth.ravel(), predicted.ravel(), average="macro"))
    assert_close(found.mean_image_dice, np.mean(each))
    assert_close(found.baseline_iou, (truth == 0).mean() / 3)
    table = np.genfromtxt(tmp_path / "out/examples.csv", delimiter=",", names=True)
    assert_close(table["mean_dice"], np.array(each))
    assert run.result["test_iou"] == training.evaluate(run).mean_iou < 0.99


def test_a_dice_over_nothing_is_undefined_and_finding_nothing_is_said(tmp_path):
    dark, lesions = IMAGES // 8, MASKS == 2
    splits = {"train": (dark[:20], lesions[:20]), "test": (dark[20:], 0 * lesions[20:])}
    run = training.train(splits, tmp_path / "empty", **QUICK)
    assert run.result["test_dice"] is None and "says nothing" in run.result["warnings"][0]
    assert training.train(splits, tmp_path / "empty", **QUICK).result == run.result
    run = training.train(dark, tmp_path / "blind", masks=lesions, **QUICK)
    assert "no better than answering one class" in run.result["warnings"][0]


def cracks(count, shape):
    masks = np.zeros((count, *shape), np.uint8)
    for k, mask in enumerate(masks):
        mask[20 + 7 * k, -60:] = 1
    return 100 * masks + 25, masks


def test_thin_structures_keep_their_resolution_and_tiles_leave_no_seams(tmp_path):
    images, masks = cracks(10, (300, 700))
    run = training.train(images, tmp_path, masks=masks, **QUICK)
    assert run.preprocessing.tiles and run.result["test_dice"] == 1
    for shape in ((257, 601), (90, 70)):
        other, expected = cracks(1, shape)
        np.testing.assert_array_equal(training.predict(run, other)[0].mask, expected[0])
    large = discs(10, (300, 700))
    assert not data.load(large[0], masks=large[1]).preprocessing.tiles


def test_crops_show_rare_foreground_and_match_their_masks():
    images, masks = cracks(10, (400, 900))
    train = data.load(images, masks=masks, crop_size=32).train
    batch = drawn_batch(train, np.arange(100) % 8, ([0, k] for k in range(100)))
    assert 30 < batch.labels.any((1, 2)).sum() < 70
    np.testing.assert_array_equal(batch.images[..., 0] > 0.3, batch.labels)
