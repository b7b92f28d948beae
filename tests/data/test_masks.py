import numpy as np
import pytest
from PIL import Image

from capsjax import data
from capsjax.data._internal import about
from tests.helpers import discs, write_pairs

IMAGES, MASKS = discs(10, (40, 48))
COLOURS = np.uint8([[0, 0, 0], [0, 200, 0], [250, 0, 0]])


def indexed(mask):
    (image := Image.fromarray(mask)).putpalette(COLOURS[[2, 0, 1]].tobytes())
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
    back = about(dataset).targets.picture(MASKS[0])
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
