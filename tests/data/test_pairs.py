"""How images find their masks, and that each refusal shows a command that works."""

import json
import re
import shlex

import numpy as np
import pytest
from PIL import Image

from capsjax import data
from tests.helpers import discs

IMAGES, MASKS = discs(20)


def write(root, pattern, arrays, rows=range(20)):
    for k in rows:
        path = root / pattern.format(k=k, patient=k // 2, split=("train", "val")[k >= 16])
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(arrays[k]).save(path)


def assert_paired(dataset, count=20, masks=MASKS):
    splits = [x for x in (dataset.train, dataset.validation, dataset.test) if len(x)]
    assert sum(map(len, splits)) == count
    for split in splits:
        for image, mask in zip(split.images(range(len(split))), split.labels, strict=True):
            row = np.abs(IMAGES - 255 * image[..., 0]).sum((1, 2)).argmin()
            np.testing.assert_array_equal(mask, masks[row])


def as_advised(*args, **options):
    with pytest.raises(ValueError, match="--data") as refusal:
        data.load(*args, **options)
    words = shlex.split(re.findall("--data .*", str(refusal.value))[0])
    return data.load(**{name[2:]: x for name, x in zip(words[::2], words[1::2], strict=True)})


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("2{k}_training.tif", "2{k}_manual1.gif"),
        ("city_{k:03}_leftImg8bit.png", "city_{k:03}_gtFine_labelIds.png"),
        ("img{k}.png", "label{k:03}.png"),
        ("{patient}/frame_{k}.bmp", "{patient}/truth_{k}.png"),
    ],
)
def test_files_are_paired_by_what_their_names_share(image, mask, tmp_path):
    write(tmp_path / "x", image, IMAGES)
    write(tmp_path / "y", mask, MASKS)
    assert_paired(data.load(tmp_path / "x", masks=tmp_path / "y"))


def test_several_masks_of_one_image_are_united(tmp_path):
    left = np.arange(18) < np.where(np.arange(20) % 3, 18, 9)[:, None, None]
    write(tmp_path, "case ({k}).png", IMAGES)
    write(tmp_path, "case ({k})_mask.png", MASKS * left)
    write(tmp_path, "case ({k})_mask_1.png", MASKS * ~left, range(0, 20, 3))
    assert_paired(data.load(tmp_path, masks=tmp_path))


def test_folders_of_masks_beside_their_splits(tmp_path):
    write(tmp_path, "{split}/{k}.png", IMAGES)
    write(tmp_path, "{split}annot/{k}.png", MASKS)
    dataset = as_advised(tmp_path)
    assert_paired(dataset)
    assert len(dataset.validation) == 4


def test_images_without_masks(tmp_path):
    write(tmp_path, "x/{k}.png", IMAGES)
    write(tmp_path, "y/{k}.png", MASKS, range(12))
    assert_paired(as_advised(tmp_path / "x", masks=tmp_path / "y"), 12)
    dataset = data.load(tmp_path / "x", masks=tmp_path / "y", unmasked="background")
    assert_paired(dataset, masks=MASKS * (np.arange(20) < 12)[:, None, None])


def test_a_spare_mask_is_never_given_to_an_image_that_lacks_its_own(tmp_path):
    write(tmp_path, "x/scan_{k}_t1.png", IMAGES, range(19))
    write(tmp_path, "y/scan_{k}_truth.png", MASKS, range(1, 20))
    write(tmp_path, "y/scan_{k}_truth.png", MASKS[:, 1:], [5])
    assert_paired(as_advised(tmp_path / "x", masks=tmp_path / "y"), 17)


@pytest.mark.parametrize("stray", ["x/ISIC_{k}_superpixels.png", "y/ISIC_{k}_color.png"])
def test_pictures_of_another_kind(stray, tmp_path):
    write(tmp_path, "x/ISIC_{k}.bmp", IMAGES)
    write(tmp_path, "y/ISIC_{k}_labelIds.png", MASKS)
    write(tmp_path, stray, 255 - IMAGES)
    assert_paired(as_advised(tmp_path / "x", masks=tmp_path / "y"))


def test_a_pattern_keeps_a_patients_files_in_one_split(tmp_path):
    write(tmp_path, "x/p{patient}/{k}.png", IMAGES)
    write(tmp_path, "y/p{patient}/{k}.png", MASKS)
    write(tmp_path, "classes/a/p{patient}_{k}.png", IMAGES, range(10))
    write(tmp_path, "classes/b/p{patient}_{k}.png", IMAGES, range(10, 20))
    for source, masks in ((tmp_path / "x", tmp_path / "y"), (tmp_path / "classes", None)):
        dataset = data.load(source, masks=masks, group_pattern=r"p(\d+)[/_]")
        for split in (dataset.train, dataset.validation, dataset.test):
            rows = {int(x.stem.split("_")[-1]) for x in split.sources}
            assert rows and rows == {k ^ 1 for k in rows}
    with pytest.raises(ValueError, match="finds no group in"):
        data.load(tmp_path / "classes", group_pattern="(nobody)")


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("t.csv", "ImageId,EncodedPixels\n" + "1.png,3 2 20 5 40 1\n" * 9, "run lengths"),
        ("t.json", json.dumps({"images": [], "annotations": []}), "COCO JSON"),
        ("labels/1.txt", "0 0.1 0.1 0.5 0.1 0.3 0.6\n", "YOLO text"),
    ],
)
def test_outlines_are_refused_by_their_format(name, text, kind, tmp_path):
    write(tmp_path, "images/{k}.png", IMAGES)
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    with pytest.raises(ValueError, match=kind):
        data.load(tmp_path / "images", masks=tmp_path / name.partition("/")[0])
    with pytest.raises(ValueError, match=kind):
        data.load(tmp_path if "/" in name else path)


def test_a_folder_with_a_mask_for_each_object_can_be_one_class(tmp_path):
    images, masks = discs(10)
    for k, (image, mask) in enumerate(zip(images, masks, strict=True)):
        parts = {f"images/n{k}": image, "masks/ab": mask == 1, "masks/cd": mask == 2}
        for name, values in parts.items():
            (path := tmp_path / f"n{k}/{name}.png").parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(path)
    with pytest.raises(ValueError, match="is one class") as refusal:
        data.load(tmp_path, masks=tmp_path)
    pattern = str(refusal.value).split("is one class, add --label-pattern '")[1].partition("'")[0]
    train = data.load(tmp_path, masks=tmp_path, label_pattern=pattern).train
    np.testing.assert_array_equal(train.labels[0], masks[int(train.sources[0].stem[1:])] > 0)
