import numpy as np
import pytest
import tifffile
from PIL import Image

from capsjax import data
from tests.helpers import discs, write_pairs

IMAGES, MASKS = discs(10, (40, 48))
COLOURS = np.uint8([[0, 0, 0], [0, 200, 0], [250, 0, 0]])


def indexed(mask):
    (image := Image.fromarray(mask)).putpalette(COLOURS[[2, 0, 1]].tobytes().ljust(768))
    return image


KINDS = {
    "ids": (Image.fromarray, ("0", "1", "2")),
    "levels": (lambda x: Image.fromarray(np.uint8([0, 128, 255])[x]), ("0", "128", "255")),
    "grey as RGB": (lambda x: Image.fromarray(x * 100).convert("RGB"), ("0", "100", "200")),
    "colours": (lambda x: Image.fromarray(COLOURS[x]), ("#000000", "#00c800", "#fa0000")),
    "indexed": (indexed, ("0", "1", "2")),
}


@pytest.mark.parametrize("kind", KINDS)
def test_masks_become_ids_and_come_back_in_their_own_values(kind, tmp_path):
    picture, names = KINDS[kind]
    images, masks = write_pairs(tmp_path, IMAGES, map(picture, MASKS))
    dataset = data.load(images, masks=masks)
    assert dataset.class_names == names
    rows = [int(x.stem) for x in dataset.train.sources]
    np.testing.assert_array_equal(dataset.train.labels, MASKS[rows])
    back = dataset.metadata.targets.picture(MASKS[0])
    np.testing.assert_array_equal(back.convert("RGB"), picture(MASKS[0]).convert("RGB"))


def test_jpeg_noise_leaves_two_classes(tmp_path):
    pictures = (Image.fromarray(np.uint8(255 * (x > 0))) for x in MASKS)
    images, masks = write_pairs(tmp_path, IMAGES, pictures, "_mask.jpg")
    dataset = data.load(images, masks=masks)
    assert dataset.class_names == ("0", "255")
    rows = [int(x.stem) for x in dataset.train.sources]
    np.testing.assert_array_equal(dataset.train.labels, MASKS[rows] > 0)


def test_resized_masks_are_not_blended():
    dataset = data.load(IMAGES, masks=np.uint8([0, 7, 200])[MASKS], image_size=(20, 16))
    assert dataset.class_names == ("0", "7", "200")
    np.testing.assert_array_equal(dataset.train.labels, MASKS[dataset.train.sources, 1::2, 1::3])


def test_patterns_tell_apart_the_files_of_one_folder(tmp_path):
    for k, (image, mask) in enumerate(zip(IMAGES, MASKS, strict=True)):
        Image.fromarray(image).save(tmp_path / f"{k}.bmp")
        Image.fromarray(mask).save(tmp_path / f"{k}.png")
    assert len(data.load(f"{tmp_path}/*.bmp", masks=f"{tmp_path}/*.png").train) == 8
    with pytest.raises(ValueError, match="Tell them apart with patterns"):
        data.load(tmp_path, masks=tmp_path)


def test_a_missing_or_misfitting_mask_is_named(tmp_path):
    images, masks = write_pairs(tmp_path, IMAGES, map(Image.fromarray, MASKS))
    Image.fromarray(MASKS[3, 1:]).save(masks / "3.png")
    with pytest.raises(ValueError, match=r"size of .*masks/3\.png is \(39, 48\)"):
        data.load(images, masks=masks)
    (masks / "3.png").unlink()
    with pytest.raises(ValueError, match=r"has no mask for .*images/3\.png"):
        data.load(images, masks=masks)


def loaded(root, masks, ending=".png", **options):
    """The data set of some masks, and its training masks' places among them."""
    pictures = (x if isinstance(x, Image.Image) else Image.fromarray(x) for x in masks)
    images, folder = write_pairs(root, IMAGES, pictures, ending)
    dataset = data.load(images, masks=folder, **options)
    return dataset, [int(x.stem) for x in dataset.train.sources]


def test_a_rim_of_255_is_ignored_unless_it_is_named_a_class(tmp_path):
    rimmed = np.where(np.arange(48) == 5, np.uint8(255), MASKS)
    dataset, rows = loaded(tmp_path, map(indexed, rimmed))
    assert dataset.class_names == ("0", "1", "2") and "255 is ignored" in dataset.describe()
    np.testing.assert_array_equal(dataset.train.labels, np.minimum(rimmed[rows], 3))
    assert len(data.load(IMAGES, masks=rimmed, ignore_label="none").class_names) == 4


def test_the_background_and_the_ignored_value_can_be_named():
    dataset = data.load(IMAGES, masks=COLOURS[MASKS], ignore_label="#FA0000", background="none")
    assert "background: none; ignored: #fa0000" in dataset.describe()
    with pytest.raises(ValueError, match="background is 7, but the masks hold only: 0, 1, 2"):
        data.load(IMAGES, masks=MASKS, background=7)
    with pytest.raises(ValueError, match="for data with masks"):
        data.load((IMAGES, np.arange(10) % 2), axes="nhw", ignore_label=0)


@pytest.mark.parametrize(("values", "ground"), [([255, 255, 0], "255"), ([2, 3, 1], "2")])
def test_a_background_that_is_a_small_minority_is_asked_about(values, ground):
    masks = np.uint8(values)[MASKS]
    with pytest.raises(ValueError, match=f"--background '{ground}'"):
        data.load(IMAGES, masks=masks)
    assert not data.load(IMAGES, masks=masks, background=ground).notes


def test_every_split_gets_some_of_a_rare_class():
    images, masks = discs(30)
    dataset = data.load(images, masks=(masks == 2) & (np.arange(30) % 10 == 4)[:, None, None])
    for split in (dataset.train, dataset.validation, dataset.test):
        assert split.labels.any((1, 2)).sum() == 1


@pytest.mark.parametrize("levels", [(0, 220, 230, 240), (0, 1, 128, 254), (10, 250, 251, 252, 253)])
def test_a_clean_mask_keeps_its_values(levels, tmp_path):
    ids = np.where(MASKS > 0, 1 + np.arange(48) // 4 % (len(levels) - 1), 0)
    masks = np.uint8(levels)[ids]
    for dataset in (loaded(tmp_path, masks)[0], data.load(IMAGES, masks=masks)):
        assert dataset.class_names == tuple(map(str, levels))


def test_blended_lines_are_two_classes_and_a_blended_file_of_three_is_named(tmp_path):
    lines = np.uint8(np.abs(np.subtract(*np.indices((130, 157))) % 23) < 5) * np.uint8(255)
    thin = Image.fromarray(lines).resize((48, 40), Image.Resampling.BILINEAR)
    dataset, _ = loaded(tmp_path / "lines", [thin] * 10)
    assert dataset.class_names == ("0", "255") and "blurred" in dataset.describe()
    assert abs(dataset.train.labels.mean() - 5 / 23) < 0.06
    masks = [Image.fromarray(COLOURS[x]) for x in MASKS]
    masks[4] = masks[4].resize((61, 53)).resize((48, 40))
    with pytest.raises(ValueError, match=r"masks/4\.png has .* blend"):
        loaded(tmp_path / "colours", masks)


@pytest.mark.parametrize(
    "values", [[False, True, True], np.int16([0, 300, 301]), np.float32([0, 1, 2])]
)
def test_a_tiff_mask_has_its_stored_values(values, tmp_path):
    images, masks = write_pairs(tmp_path, IMAGES, map(Image.fromarray, MASKS), ".tif")
    for k, mask in enumerate(MASKS):
        tifffile.imwrite(masks / f"{k}.tif", np.asarray(values)[mask])
    train = data.load(images, masks=masks).train
    expected = np.unique(values, return_inverse=True)[1][MASKS]
    np.testing.assert_array_equal(train.labels, expected[[int(x.stem) for x in train.sources]])
    tifffile.imwrite(masks / "3.tif", MASKS[:5], photometric="minisblack")
    with pytest.raises(ValueError, match=r"3\.tif.*5 pages"):
        data.load(images, masks=masks)
