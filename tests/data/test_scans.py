"""Scans, bands and recordings are read by their headers."""

import gzip
import os
import resource
import struct

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
import scipy.io
import soundfile
import tifffile
from PIL import Image

from capsjax import data
from tests.helpers import discs, stripes

RANDOM = np.random.default_rng(0)
SCAN = np.diag([1.5, 1.5, 3, 1])


def boxes(k):
    mask = np.zeros((10, 12, 8), np.uint8)
    mask[1:4, 2 : 5 + k % 4, 1:5] = 1
    return np.float32(mask * 50 + k), mask


def save(path, values, affine=SCAN):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(values, affine), path)


def in_classes(root, ending, write, count=12):
    for k in range(count):
        (root / str(k % 2)).mkdir(exist_ok=True)
        write(root / str(k % 2) / f"{k}{ending}", k)
    return root


def first(dataset):
    return dataset.train.images([0])[0], int(dataset.train.sources[0].name.partition(".")[0])


@pytest.mark.parametrize(
    ("scans", "mask", "places"),
    [
        (["imagesTr/c_{k:03}_0000", "imagesTr/c_{k:03}_0001"], "labelsTr/c_{k:03}", [""]),
        (["x/c_{k:03}_0000", "x/c_{k:03}_0001"], "y/c_{k:03}", ["x", "y"]),
        (["p{k}/p{k}_flair", "p{k}/p{k}_t1"], "p{k}/p{k}_seg", ["", ""]),
        (["p{k}/flair", "p{k}/t1"], "p{k}/seg", ["", ""]),
        (["imagesTr/c_{k}"], "labelsTr/c_{k}", [""]),
    ],
)
def test_modalities_are_one_examples_channels(scans, mask, places, tmp_path):
    for k in range(10):
        scan, ids = boxes(k)
        both = np.stack([scan, -scan], -1)
        for name, values in zip(scans, [both] if len(scans) == 1 else [scan, -scan], strict=True):
            save(tmp_path / f"{name.format(k=k)}.nii.gz", values)
        save(tmp_path / f"{mask.format(k=k)}.nii.gz", ids)
    (tmp_path / "dataset.json").write_text("{}")
    images, *masks = (tmp_path / x for x in places)
    train = data.load(images, masks=next(iter(masks), None), scale_each=False).train
    assert len(train) == 8
    for example, ids in zip(train.images(range(8)), train.labels, strict=True):
        scan, truth = boxes(int(example[0, 0, 0, 0]))
        np.testing.assert_array_equal(example, np.stack([scan, -scan], -1))
        np.testing.assert_array_equal(ids, truth)


def test_a_missing_modality_is_named(tmp_path):
    in_classes(tmp_path, "_t1.nii", lambda path, k: save(path, boxes(k)[0]))
    in_classes(tmp_path, "_t2.nii", lambda path, k: save(path, boxes(k)[0]))
    assert data.load(tmp_path).preprocessing.channels == 2
    (tmp_path / "1/3_t2.nii").unlink()
    with pytest.raises(ValueError, match=r"3_t1\.nii has no t2"):
        data.load(tmp_path)


FLIPPED = SCAN @ [[-1, 0, 0, 9], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
MASKS = {
    "flipped": lambda x: (x[::-1], FLIPPED),
    "swapped": lambda x: (x.swapaxes(0, 2), SCAN[:, [2, 1, 0, 3]]),
    "cropped": lambda x: (x[1:6], SCAN @ nibabel.affines.from_matvec(np.eye(3), [1, 0, 0])),
    "no affine of its own": lambda x: (x, np.eye(4)),
    "floats": lambda x: (np.float32(x * 1.000015), SCAN),
}


@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_is_laid_on_its_scan(kind, tmp_path):
    for k in range(10):
        save(tmp_path / f"x/{k}.nii", boxes(k)[0])
        save(tmp_path / f"y/{k}.nii", *MASKS[kind](boxes(k)[1]))
    dataset = data.load(tmp_path / "x", masks=tmp_path / "y")
    np.testing.assert_array_equal(dataset.train.labels[0], boxes(first(dataset)[1])[1])


def test_a_mask_that_its_header_does_not_place_is_refused(tmp_path):
    for k in range(10):
        save(tmp_path / f"x/{k}.nii", boxes(k)[0], FLIPPED)
        save(tmp_path / f"y/{k}.nii", boxes(k)[1], np.eye(4))
    with pytest.raises(ValueError, match=r"y/0\.nii .* RAS.* LAS.* do not place"):
        data.load(tmp_path / "x", masks=tmp_path / "y")


def test_scans_are_brought_to_one_spacing(tmp_path):
    def write(path, k):
        step = 2 if k % 3 == 0 else 1
        places = np.indices((16 // step,) * 3)[0] * step + step / 2
        save(path, np.float32(places + 20 * k), np.diag([step, step, step, 1]))

    dataset = data.load(in_classes(tmp_path, ".nii", write), scale_each=False)
    assert (
        dataset.preprocessing.spacing == (1, 1, 1) and "4 scans are resampled" in dataset.notes[0]
    )
    for example, path in zip(dataset.train.images(range(8)), dataset.train.sources, strict=True):
        np.testing.assert_allclose(example[1:-1, 0, 0, 0], np.arange(1.5, 15) + 20 * int(path.stem))


@pytest.mark.parametrize("name", ["{k}_{organ}.png", "{k}_mask_{number}.png", "{organ}/{k}.png"])
def test_a_mask_file_for_each_organ(name, tmp_path):
    images, masks = discs(10)
    for k, number in np.ndindex(10, 2):
        path = tmp_path / "y" / name.format(k=k, organ=("cell", "core")[number], number=number)
        for file, values in ((tmp_path / f"x/{k}.png", images[k]), (path, masks[k] == number + 1)):
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(file)
    with pytest.raises(ValueError, match=r"several kinds.*--label-pattern") as refusal:
        data.load(tmp_path / "x", masks=tmp_path / "y")
    assert str(refusal.value).count("--masks") == 2
    pattern = str(refusal.value).split("--label-pattern '")[1].partition("'")[0]
    dataset = data.load(tmp_path / "x", masks=tmp_path / "y", label_pattern=pattern)
    assert dataset.class_names[1:] in (("cell", "core"), ("0", "1"))
    np.testing.assert_array_equal(dataset.train.labels[0], masks[first(dataset)[1]])


def test_a_mask_among_the_arrays_of_a_mat_file(tmp_path):
    images, masks = discs(10)
    for k in range(10):
        Image.fromarray(images[k]).save(tmp_path / f"{k}.png")
        truth = {"Segmentation": masks[k], "Boundaries": masks[k] == 1}
        scipy.io.savemat(tmp_path / f"{k}.mat", {"groundTruth": truth})
    with pytest.raises(ValueError, match="--label-column: Segmentation, Boundaries"):
        data.load(tmp_path / "*.png", masks=tmp_path / "*.mat")
    dataset = data.load(tmp_path / "*.png", masks=tmp_path / "*.mat", label_column="Segmentation")
    np.testing.assert_array_equal(dataset.train.labels[0], masks[first(dataset)[1]])


def test_colour_nifti_and_analyze_pairs(tmp_path):
    colours = RANDOM.integers(0, 255, (12, 6, 7, 8, 3), np.uint8)
    packed = colours.view([(x, "u1") for x in "RGB"])[..., 0]
    (tmp_path / "a").mkdir()
    example, row = first(
        data.load(in_classes(tmp_path / "a", ".nii", lambda x, k: save(x, packed[k])))
    )
    np.testing.assert_array_equal(example, colours[row])
    (tmp_path / "b").mkdir()
    in_classes(
        tmp_path / "b",
        ".hdr",
        lambda x, k: nibabel.AnalyzeImage(colours[k, ..., 0], None).to_filename(x),
    )
    dataset = data.load(tmp_path / "b")
    example, row = first(dataset)
    np.testing.assert_array_equal(example[::-1], colours[row, ..., :1])
    assert not dataset.notes


def test_more_scans_than_files_may_be_open(tmp_path):
    in_classes(tmp_path, ".nii", lambda path, k: save(path, boxes(k)[0]), 120)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 40, limits[1]))  # noqa: PTH208
    try:
        assert len(data.load(tmp_path).train.images(range(96))) == 96
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


BANDS = RANDOM.integers(0, 255, (12, 4, 3, 17, 19), np.uint8)
PICTURES = {
    "2 bands": (
        ".tif",
        lambda x: x[:2, 0],
        lambda p, x: tifffile.imwrite(p, np.dstack(x), planarconfig="contig"),
    ),
    "4 bands": (".tif", lambda x: x[:, 0], lambda p, x: tifffile.imwrite(p, np.dstack(x))),
    "CYX": (
        ".tif",
        lambda x: x[:, 0],
        lambda p, x: tifffile.imwrite(p, x, imagej=True, metadata={"axes": "CYX"}),
    ),
    "16-bit colour": (
        ".png",
        lambda x: np.uint16(x[0]) * 4,
        lambda p, x: p.write_bytes(imagecodecs.png_encode(np.dstack(x).copy())),
    ),
}


@pytest.mark.parametrize("kind", PICTURES)
def test_a_picture_has_its_stored_bands(kind, tmp_path):
    ending, bands, write = PICTURES[kind]
    dataset = data.load(in_classes(tmp_path, ending, lambda path, k: write(path, bands(BANDS[k]))))
    example, row = first(dataset)
    white = dataset.preprocessing.pixel_range[1]
    np.testing.assert_allclose(white * example, np.dstack(bands(BANDS[row])), atol=1e-3)


def test_a_tiff_that_names_its_depth_is_a_volume(tmp_path):
    in_classes(
        tmp_path,
        ".tif",
        lambda x, k: tifffile.imwrite(x, BANDS[k], imagej=True, metadata={"axes": "ZCYX"}),
    )
    example, row = first(data.load(tmp_path))
    np.testing.assert_array_equal(example, np.moveaxis(BANDS[row], 1, -1))


SLICES = np.int16(stripes(12)[0]) * 4 - 100


def write_slice(path, k, modality="CT", encoding=None, padding=None):
    tags, pixels = pydicom.Dataset(), SLICES[k].copy()
    if padding:
        pixels[0] = padding
        tags.add_new("PixelPaddingValue", "SS", padding)
    tags.set_pixel_data(pixels, "MONOCHROME2", 16)
    tags.SOPClassUID, tags.Modality = pydicom.uid.SecondaryCaptureImageStorage, modality
    tags.PatientID = f"p{k // 2}" if k else ""
    if encoding:
        tags.file_meta.TransferSyntaxUID, encode = encoding
        tags.PixelData = pydicom.encaps.encapsulate([encode(pixels.view(np.uint16))])
        tags["PixelData"].is_undefined_length = True
    tags.save_as(path, enforce_file_format=True)


@pytest.mark.parametrize(
    "options",
    [
        {"modality": "PT"},
        {"padding": -2000},
        {"encoding": (pydicom.uid.JPEGLosslessSV1, imagecodecs.ljpeg_encode)},
        {"encoding": (pydicom.uid.JPEGLSLossless, imagecodecs.jpegls_encode)},
    ],
    ids=["PET", "padding", "JPEG-Lossless", "JPEG-LS"],
)
def test_dicom_is_read_by_its_header(options, tmp_path):
    in_classes(tmp_path, "", lambda path, k: write_slice(path, k, **options))
    write_slice(tmp_path / "DICOMDIR", 0)
    Image.new("RGB", (9, 9)).save(tmp_path / "0/preview.jpg")
    dataset = data.load(tmp_path)
    example, row = first(dataset)
    low, high = dataset.preprocessing.pixel_range
    assert low == -100 and "preview.jpg" in dataset.notes[0] and "7 groups" in dataset.notes[1]
    np.testing.assert_allclose(example[1:, :, 0] * (high - low) + low, SLICES[row, 1:], atol=1e-2)


def test_mri_is_scaled_slice_by_slice_whatever_its_lowest_value(tmp_path):
    in_classes(tmp_path, ".dcm", lambda path, k: write_slice(path, k, "MR", padding=-2000))
    assert data.load(tmp_path).preprocessing.scale_each


@pytest.mark.parametrize("shape", [(20, 20), (20, 30, 3), (20, 30, 5)])
def test_an_array_is_the_same_in_any_type(shape):
    images = RANDOM.integers(0, 256, (12, *shape))
    whole, floats = (
        data.load((x, np.arange(12) % 2), axes="nhwc")
        for x in (np.uint8(images), np.float32(images))
    )
    assert whole.preprocessing == floats.preprocessing
    np.testing.assert_array_equal(whole.train.images(range(8)), floats.train.images(range(8)))


def tone(hertz, rate):
    return np.sin(2 * np.pi * hertz * np.arange(rate // 2) / rate) / 2


def test_opposite_channels_are_heard_and_a_higher_rate_leaves_no_alias(tmp_path):
    def write(path, k):
        if k % 3:
            soundfile.write(path, np.c_[tone(300 + k, 8000), -tone(300 + k, 8000)], 8000)
        else:
            soundfile.write(path, tone(300 + k, 44_100) + tone(4200, 44_100) * 0.9, 44_100)

    train = data.load(in_classes(tmp_path, ".wav", write)).train
    for example, path in zip(train.images(range(8)), train.sources, strict=True):
        expected = tone(300 + int(path.stem), 8000)
        np.testing.assert_allclose(example[300:-300, 0], expected[300:-300], atol=1e-3)


@pytest.mark.parametrize(
    ("ending", "rate"), [(".ogg", 16_000), (".mp3", 16_000), (".wav", 384_000)]
)
def test_other_recordings(ending, rate, tmp_path):
    in_classes(
        tmp_path, ending, lambda path, k: soundfile.write(path, tone(300 + 50 * k, rate), rate)
    )
    example, row = first(data.load(tmp_path))
    spectrum = np.abs(np.fft.rfft(np.nan_to_num(example[:, 0]), rate))
    assert abs(spectrum.argmax() - (300 + 50 * row)) <= 2


def huge_scan(path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((640, 640, 640))
    path.write_bytes(gzip.compress(header.binaryblock + bytes(100)))


def huge_stack(path):
    with tifffile.TiffWriter(path) as file:
        tile = np.zeros((4096, 4096), np.uint8)
        strips = iter([imagecodecs.zlib_encode(tile)] * 30)
        file.write(
            strips,
            shape=(30, 4096, 4096),
            dtype="u1",
            compression="zlib",
            rowsperstrip=4096,
            metadata={"axes": "ZYX"},
        )


def at_rate(rate):
    def write(path):
        soundfile.write(path, np.zeros(50_000), 8000)
        content = path.read_bytes()
        path.write_bytes(content[:24] + struct.pack("<I", rate) + content[28:])

    return write


@pytest.mark.parametrize(
    ("ending", "write", "limit"),
    [
        (".nii.gz", huge_scan, "250 million"),
        (".tif", huge_stack, "250 million"),
        (".wav", at_rate(1), "limits are 100 and"),
        (".wav", at_rate(2 * 10**9), "limits are 100 and"),
    ],
)
def test_a_huge_size_is_refused_from_the_header(ending, write, limit, tmp_path, monkeypatch):
    in_classes(tmp_path, ending, lambda path, _: write(path), 2)
    monkeypatch.setattr("capsjax.data._assemble.survey", None)
    with pytest.raises(ValueError, match=rf"0/0\{ending}.*{limit}"):
        data.load(tmp_path)
