"""One pixel scale for a data set, and pixels as a viewer shows them."""

import numpy as np
import pytest
from PIL import Image, ImageOps, TiffImagePlugin

from capsjax import data
from capsjax.data._readers import ReadOptions, opened
from tests.helpers import assert_close, stripes, write_folder

IMAGES, LABELS = stripes()
UNIT = IMAGES / IMAGES.max()


def train_images(dataset):
    return dataset.train.images(range(len(dataset.train)))[..., 0]


def test_a_dimmer_split_keeps_the_training_scale():
    splits = {"train": (np.uint16(1000 * UNIT), LABELS), "test": (np.uint16(250 * UNIT), LABELS)}
    dataset = data.load(splits)
    assert dataset.preprocessing.pixel_range == (0, 1023)
    assert_close(dataset.test.images(range(30)).max(), 250 / 1023)


@pytest.mark.parametrize(
    ("pixels", "ending", "white"),
    [
        (np.float32(UNIT * np.where(LABELS, 0.9, 1.1)[:, None, None]), "tif", None),
        (np.uint16(4095 * UNIT), "png", 4095),
        (np.int32(255 * UNIT), "tif", 255),
    ],
)
def test_files_share_the_range_of_their_set(pixels, ending, white, tmp_path):
    write_folder(
        tmp_path, pixels, LABELS, save=lambda x, to: Image.fromarray(x).save(f"{to}.{ending}")
    )
    dataset = data.load(tmp_path)
    expected = pixels[[int(x.stem) for x in dataset.train.sources]]
    assert_close(train_images(dataset), expected / (white or expected.max()))


@pytest.mark.parametrize(("black", "white"), [(-1, 1), (-0.42, 2.8), (-1024, 3071)])
def test_signed_pixels_load(black, white):
    pixels = black + UNIT * (white - black)
    dataset = data.load((pixels.reshape(30, -1), LABELS), axes="nhw")
    assert_close(dataset.preprocessing.pixel_range, (black, white))
    assert_close(train_images(dataset), UNIT[dataset.train.sources])


def test_a_given_range_clips_and_says_so():
    dataset = data.load((IMAGES, LABELS), pixel_range=(20, 120))
    assert_close(train_images(dataset), ((IMAGES[dataset.train.sources] - 20.0) / 100).clip(0, 1))
    assert "clipped" in dataset.describe()


def decoded(path, least_side=None):
    with opened(path, ReadOptions(least_side=least_side), {}) as (_, decode):
        return decode()[..., 0]


@pytest.mark.parametrize("ending", ["tif", "png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_upright(orientation, ending, tmp_path):
    image = Image.fromarray(np.uint8([[10, 20, 30], [40, 50, 60]]))
    image.getexif()[0x0112] = orientation
    image.save(path := tmp_path / f"x.{ending}", exif=image.getexif())
    assert decoded(path).tolist() == np.asarray(ImageOps.exif_transpose(image)).tolist()


def test_a_tiff_may_say_that_zero_is_white(tmp_path):
    Image.fromarray(np.uint16([[0, 60000]])).save(path := tmp_path / "x.tif", tiffinfo={262: 0})
    assert decoded(path).tolist() == [[65535, 5535]]


def test_an_odd_exif_tag_does_no_harm(tmp_path):
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.tagtype[282] = 2  # The resolution, as text.
    tags[274], tags[282] = 6, "72"
    exif = b"Exif\0\0II*\0\x08\0\0\0" + tags.tobytes(8)
    Image.new("L", (8, 16)).save(path := tmp_path / "x.jpg", exif=exif)
    assert decoded(path).shape == (8, 16)


def test_a_photograph_is_decoded_at_a_reduced_size(tmp_path):
    Image.new("RGB", (1600, 1200), "red").save(path := tmp_path / "x.jpg")
    assert decoded(path, 96).shape == (150, 200)
