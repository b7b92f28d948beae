import numpy as np
import pytest
from PIL import Image

from capsjax import data
from tests.data.formats import assert_same
from tests.helpers import stripes

IMAGES, LABELS = stripes(shape=(18, 18))
CLEAN = data.load((IMAGES, LABELS))

SAME = {
    "0-1": (IMAGES / 255, LABELS),
    "0-255 as floats": (IMAGES.astype(np.float32), LABELS.astype(float)),
    "16-bit": (IMAGES.astype(np.uint16) * 257, LABELS.tolist()),
    "channels last": (IMAGES[..., None], LABELS[:, None]),
    "grey as colour": (np.stack([IMAGES] * 3, -1), LABELS),
    "pillow": ([*map(Image.fromarray, IMAGES)], LABELS),
    "palette": ([Image.fromarray(x).convert("RGB").quantize(256) for x in IMAGES], LABELS),
    "opaque": ([Image.fromarray(x).convert("RGBA") for x in IMAGES], LABELS),
    "one-hot": (IMAGES, np.eye(3)[LABELS]),
    "list": (list(IMAGES), LABELS),
    "pairs": list(zip(IMAGES, LABELS, strict=True)),
    "dictionaries": [
        {"image": x[..., None], "label": y} for x, y in zip(IMAGES, LABELS, strict=True)
    ],
}


@pytest.mark.parametrize("kind", SAME)
def test_every_kind_of_array_equals_the_clean_one(kind):
    assert_same(data.load(SAME[kind]), CLEAN)


def test_labels_that_are_strings_or_start_at_one():
    assert_same(data.load((IMAGES, LABELS + 1)), CLEAN, ("1", "2", "3"))
    assert_same(data.load((IMAGES, np.array([b"x", b"y", b"z"])[LABELS])), CLEAN, ("x", "y", "z"))
    assert_same(data.load((IMAGES, LABELS + 1), class_names="zyx"), CLEAN, ("z", "y", "x"))


def test_colour_channels_first_equals_channels_last():
    colour = np.random.default_rng(0).random((30, 18, 22, 3))
    assert_same(
        data.load((np.moveaxis(colour, -1, 1), LABELS), axes="nchw"), data.load((colour, LABELS))
    )


@pytest.mark.parametrize("keys", [("images", "labels"), ("X", "y"), ("x_train", "y_train")])
def test_npz(keys, tmp_path):
    arrays = dict(zip(keys, (IMAGES, LABELS), strict=True))
    np.savez(tmp_path / "d.npz", **arrays, class_names=["p", "q", "r"])
    assert_same(data.load(tmp_path / "d.npz"), CLEAN, ("p", "q", "r"))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_npz_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "d.npz", images=IMAGES, labels=np.array([Trap(tmp_path / "sprung")] * 30))
    with pytest.raises(ValueError, match="never unpickled"):
        data.load(tmp_path / "d.npz")
    assert not (tmp_path / "sprung").exists()


def test_bad_npz_is_named(tmp_path):
    np.savez(tmp_path / "d.npz", pictures=IMAGES, labels=LABELS)
    with pytest.raises(ValueError, match=r"holds \['pictures', 'labels'\], but needs"):
        data.load(tmp_path / "d.npz")
    (tmp_path / "d.npz").write_bytes(b"junk")
    with pytest.raises(ValueError, match="is corrupt"):
        data.load(tmp_path / "d.npz")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (
            (np.where(np.arange(30)[:, None, None] == 7, np.nan, IMAGES), LABELS),
            {},
            "Example 7: it has NaN",
        ),
        ((IMAGES.reshape(30, -1), LABELS), {}, "--axes nl"),
        ((np.ones((30, 8, 8, 8)), LABELS), {}, "--axes nchw or --axes nhwc .* --axes ndhw"),
        ((IMAGES, LABELS[:-1]), {}, "30 examples and 29 labels"),
        ((IMAGES, LABELS + 0.5), {}, "whole number, not 0.5"),
        ((IMAGES, 0 * LABELS), {}, "at least two classes"),
        ((IMAGES[:3], LABELS[:3]), {}, "too few examples"),
        (
            {"train": (IMAGES, LABELS), "test": (IMAGES, LABELS + 1)},
            {},
            r"\['3'\] have no training",
        ),
        ((IMAGES, LABELS), {"class_names": "abcd"}, r"\['d'\] have no training"),
        ((IMAGES, LABELS), {"image_size": 10**5}, "between 1 and 512"),
        (iter([]), {}, "it is a list_iterator"),
        ("mnsit", {}, "none of the named sets: sample, mnist"),
        ("sample", {"data_dir": "."}, "--data-dir goes with"),
    ],
)
def test_bad_data_is_named(source, options, message):
    with pytest.raises(ValueError, match=message):
        data.load(source, **options)
