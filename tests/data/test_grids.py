"""Signals, volumes, recordings and scans keep their shapes and their values."""

import sys

import nibabel
import numpy as np
import pydicom
import pytest
import soundfile
import tifffile
from PIL import Image

from capsjax import data
from tests.helpers import discs, stripes

RANDOM = np.random.default_rng(0)
LABELS = np.arange(20) % 2


def first(dataset):
    """A training example, and its place in the source."""
    source = dataset.train.sources[0]
    row = source if isinstance(source, int) else int(source.name.partition(".")[0])
    return dataset.train.images([0])[0], row


@pytest.mark.parametrize(
    ("shape", "axes", "order"),
    [
        ((1, 4097), "ncl", (1, 0)),
        ((1024, 3), "nlc", (0, 1)),
        ((128, 768), "nlc", (0, 1)),
        ((11, 15, 200), "nhwc", (0, 1, 2)),
        ((28, 48, 32), "ndhw", (0, 1, 2)),
        ((2, 9, 10, 11), "NCDHW", (1, 2, 3, 0)),
        ((64,), "nl", (0,)),
        ((1024,), "l", (0,)),
    ],
)
def test_an_array_is_refused_until_its_axes_are_named_and_is_then_kept(shape, axes, order):
    arrays = RANDOM.integers(-300, 3000, (20, *shape)).astype(np.int16)
    with pytest.raises(ValueError, match="--axes"):
        data.load((arrays, LABELS))
    example, row = first(data.load((arrays, LABELS), axes=axes))
    expected = arrays[row].transpose(order)
    np.testing.assert_array_equal(example, expected if "c" in axes.lower() else expected[..., None])


def test_resizing_padding_and_cutting_are_said():
    images = stripes(20, 2, (80, 80))[0]
    text = data.load((images.reshape(20, -1), LABELS), axes="nhw").describe()
    assert "stretched to 48x48" in text
    dataset = data.load(([np.arange(20.0 + k) for k in range(20)], LABELS), axes="nl", crop_size=30)
    assert (
        "10 examples are padded to 30" in dataset.notes[0]
        and "9 examples are taken in windows" in dataset.notes[1]
    )
    example, row = first(dataset)
    assert np.isfinite(example).sum() == min(20 + row, 30) and not np.isnan(example[0, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axes": "nxy"}, "axes must be"),
        ({"axes": "ndhw"}, "does not fit --axes"),
        ({"axes": "nl", "image_size": 20}, "Only pictures are resized"),
        ({"axes": "nl", "task": "segmentation"}, "size of mask|does not fit"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        data.load((RANDOM.random((20, 50)), LABELS), **options)


SIGNALS = RANDOM.standard_normal((20, 64)).cumsum(1).round(3)
TABLES = {
    "label first": lambda k, x: "\t".join([str(2 * (k % 2) - 1), *x]),
    "label last": lambda k, x: ",".join([*x, f"{k % 2:.18e}"]),
    "names": lambda k, x: ";".join([*(y.replace(".", ",") for y in x), "ab"[k % 2]]),
    "spaces": lambda k, x: "  " + "  ".join([f"{k % 2:.7e}", *x]),
    "header": lambda k, x: (
        ("" if k else ",".join(["", *(f"X{n}" for n in range(64)), "y\n"]))
        + ",".join([str(k), *x, str(k % 2)])
    ),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_has_a_row_for_each_signal(kind, tmp_path):
    rows = (TABLES[kind](k, [*map(str, x)]) for k, x in enumerate(SIGNALS))
    (tmp_path / "t.csv").write_text("\n".join(rows))
    dataset = data.load(tmp_path / "t.csv")
    example, row = first(dataset)
    np.testing.assert_allclose(example[:, 0], SIGNALS[row], 1e-6)
    np.testing.assert_array_equal(dataset.train.labels, LABELS[dataset.train.sources])
    assert all(len(name) <= 2 for name in dataset.class_names)


@pytest.mark.parametrize("comma", [".", ","])
def test_measurements_are_no_classes(comma, tmp_path):
    angles = np.linspace(-0.9, 0.93, 20).round(3)
    for k, image in enumerate(stripes(20)[0]):
        Image.fromarray(image).save(tmp_path / f"{k}.png")
    rows = (f"{k}.png;{str(x).replace('.', comma)}\n" for k, x in enumerate(angles))
    (tmp_path / "t.csv").write_text("image;angle\n" + "".join(rows))
    for source in (tmp_path / "t.csv", (stripes(20)[0], angles)):
        with pytest.raises(ValueError, match="--task regression"):
            data.load(source)
    dataset = data.load(tmp_path / "t.csv", task="regression")
    assert (
        dataset.class_names == ("angle",) and dataset.train.labels[0] == angles[first(dataset)[1]]
    )


def write_classes(root, ending, write):
    for k in range(20):
        (root / str(k % 2)).mkdir(exist_ok=True)
        write(root / str(k % 2) / f"{k}{ending}", k)
    return root


@pytest.mark.parametrize("dtype", [">i2", ">f4", "i1", "f8"])
def test_a_tiff_has_its_stored_values(dtype, tmp_path):
    images = (stripes(20)[0] // 2 - np.int16(3)).astype(dtype)
    write_classes(
        tmp_path, ".tif", lambda path, k: tifffile.imwrite(path, images[k], compression="lzw")
    )
    example, row = first(data.load(tmp_path, pixel_range=(-3, 125)))
    np.testing.assert_allclose(128 * example[..., 0] - 3, images[row], atol=1e-4)


def test_a_tiff_stack_is_a_volume_or_slices(tmp_path):
    stacks = RANDOM.integers(0, 255, (20, 5, 12, 14), np.uint8)
    write_classes(tmp_path, ".tif", lambda path, k: tifffile.imwrite(path, stacks[k]))
    with pytest.raises(ValueError, match="5 pages; give --axes"):
        data.load(tmp_path)
    example, row = first(data.load(tmp_path, axes="ndhw"))
    np.testing.assert_array_equal(example[..., 0], stacks[row])
    slices = data.load(tmp_path, axes="nhw")
    assert len(slices.test) == 10 and len({k // 5 for k in slices.test.sources}) == 2


def test_a_png_whose_tags_follow_its_pixels_is_upright(tmp_path):
    images, tags = stripes(20, 2, (17, 25))[0], Image.Exif()
    tags[274] = 6

    def write(path, k):
        Image.fromarray(np.rot90(images[k])).save(path, exif=tags)
        content = path.read_bytes()
        start, end = content.index(b"eXIf") - 4, content.index(b"IDAT") - 4
        path.write_bytes(content[:start] + content[end:-12] + content[start:end] + content[-12:])

    example, row = first(data.load(write_classes(tmp_path, ".png", write)))
    np.testing.assert_allclose(255 * example[..., 0], images[row], atol=1e-3)


def test_a_scan_that_peaks_far_above_the_rest_is_named_and_each_can_be_scaled_alone():
    images = discs(20, (16, 16))[0] * np.where(np.arange(20) == 7, 40.0, 1.0)[:, None, None]
    assert "Example 7 peaks" in data.load((images, LABELS)).describe()
    dataset = data.load((images, LABELS), scale_each=True)
    examples = dataset.train.images(range(16))
    assert (
        not dataset.notes
        and set(examples.max((1, 2, 3))) == {1}
        and not examples.min((1, 2, 3)).any()
    )


def test_volumes_are_turned_alike_and_padded(tmp_path):
    volumes = [RANDOM.random((6 + k % 3, 7, 8), np.float32) for k in range(20)]

    def write(path, k):
        affine = np.diag([-1.0, 1, 1, 1])[:, [1, 0, 2, 3]]
        nibabel.Nifti1Image(volumes[k][::-1].swapaxes(0, 1), affine).to_filename(path)

    dataset = data.load(write_classes(tmp_path, ".nii.gz", write))
    example, row = first(dataset)
    assert example.shape == (8, 7, 8, 1)
    np.testing.assert_array_equal(example[~np.isnan(example)], volumes[row].ravel())


@pytest.mark.parametrize(("sense", "ending"), [("MONOCHROME2", ".dcm"), ("MONOCHROME1", "")])
def test_dicom_slices_are_rescaled_and_grouped_by_patient(sense, ending, tmp_path):
    images = np.uint16(stripes(20)[0]) * 4

    def write(path, k):
        header = pydicom.Dataset()
        header.set_pixel_data(images[k] if ending else 4095 - images[k], sense, 12)
        header.SOPClassUID, header.PatientID, header.PatientName = (
            pydicom.uid.CTImageStorage,
            f"p{k // 4}",
            "Secret",
        )
        header.RescaleSlope, header.RescaleIntercept = 2, -1024
        header.save_as(path, enforce_file_format=True)

    dataset = data.load(write_classes(tmp_path, ending, write), pixel_range=(-1024, 1024))
    example, row = first(dataset)
    np.testing.assert_allclose(1024 * example[..., 0], images[row], atol=1e-3)
    assert len({int(x.stem) // 4 for x in dataset.test.sources}) == 1 < len(dataset.test) == 4
    assert "Secret" not in dataset.describe()


def test_recordings_are_brought_to_one_rate(tmp_path, monkeypatch):
    def write(path, k):
        rate, channels = (16_000, 2) if k < 4 else (8_000, 1)
        tone = np.sin(np.arange(rate // 4) * 2000 / rate + k)[:, None].repeat(channels, 1)
        soundfile.write(path.with_suffix(".flac") if k % 3 else path, tone / 2, rate)

    dataset = data.load(write_classes(tmp_path, ".wav", write))
    assert "4 recordings are resampled to 8,000 Hz." in dataset.notes
    for example, path in zip(dataset.train.images(range(16)), dataset.train.sources, strict=True):
        expected = np.sin(np.arange(2000) / 4 + int(path.stem)) / 2
        np.testing.assert_allclose(example[20:-20, 0], expected[20:-20], atol=2e-3)
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(ValueError, match=r"pip install 'capsjax\[audio\]'"):
        data.load(tmp_path)
