import gzip
import unicodedata

import numpy as np
import pytest
from PIL import Image

from capsjax import data
from capsjax.data import _decoder
from tests.data.formats import assert_same, write_idx
from tests.helpers import stripes, write_folder

IMAGES, LABELS = stripes(shape=(18, 22))
ROWS = [(f"clean/{'abc'[y]}/{k:03}.png", "abc"[y]) for k, y in enumerate(LABELS)]


@pytest.fixture
def clean(tmp_path):
    return data.load(write_folder(tmp_path / "clean", IMAGES, LABELS))


def test_a_folder_is_split_by_class_without_overlap(clean):
    splits = (clean.train, clean.validation, clean.test)
    assert [np.bincount(x.labels).tolist() for x in splits] == [[8] * 3, [1] * 3, [1] * 3]
    assert clean.class_names == ("a", "b", "c")
    seen = {
        (np.round(image * 255).astype(np.uint8).tobytes(), label)
        for split in splits
        for image, label in zip(split.images(range(len(split))), split.labels, strict=True)
    }
    assert seen == {(image.tobytes(), label) for image, label in zip(IMAGES, LABELS, strict=True)}


def exif_rotated(image, stem):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(image)).save(f"{stem}.png", exif=exif)


def black_with_alpha(image, stem):
    Image.fromarray(np.dstack([0 * image] * 3 + [255 - image])).save(f"{stem}.png")


SAVERS = {
    "rgb": lambda x, stem: Image.fromarray(x).convert("RGB").save(f"{stem}.bmp"),
    "rgba": lambda x, stem: Image.fromarray(x).convert("RGBA").save(f"{stem}.png"),
    "palette": lambda x, stem: Image.fromarray(x).convert("P").save(f"{stem}.gif"),
    "16-bit": lambda x, stem: Image.fromarray(x.astype(np.uint16) * 257).save(f"{stem}.png"),
    "float": lambda x, stem: Image.fromarray(x / np.float32(255)).save(f"{stem}.tiff"),
    "upper case": lambda x, stem: Image.fromarray(x).save(f"{stem} é copy.PNG"),
    "exif": exif_rotated,
    "transparent": black_with_alpha,
}


@pytest.mark.parametrize("kind", SAVERS)
def test_every_kind_of_file_equals_the_clean_one(kind, clean, tmp_path):
    assert_same(data.load(write_folder(tmp_path / "x", IMAGES, LABELS, save=SAVERS[kind])), clean)


def test_clutter_is_ignored(clean, tmp_path):
    root = tmp_path / "clean"
    for name in ("a/._000.png", "a/Thumbs.db", ".DS_Store", "notes.txt", "__MACOSX/a/1.png"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"clutter")
    write_folder(root / "b", IMAGES[:1], [0], [".thumbnails"])
    (root / "c" / "loop").symlink_to(root / "c")
    assert_same(data.load(root), clean)


def test_mixed_sizes_and_colour(tmp_path):
    write_folder(tmp_path, np.zeros((9, 150, 200), np.uint8), LABELS[:9])
    Image.new("RGB", (30, 70), "red").save(tmp_path / "a" / "red.jpg")
    assert data.load(tmp_path).preprocessing.input_shape == (36, 48, 3)
    assert data.load(tmp_path, image_size=20).train.images([0, 1]).shape == (2, 20, 20, 3)


def test_given_splits_are_kept(tmp_path):
    for name, count in (("Train", 30), ("val", 6), ("test", 4)):
        write_folder(tmp_path / name, *stripes(count, seed=count), ("10", "2", "e\u0301"))
    loaded = data.load(tmp_path)
    assert [len(x) for x in (loaded.train, loaded.validation, loaded.test)] == [30, 6, 4]
    assert loaded.class_names == ("10", "2", "é")


def test_a_class_may_be_called_train(clean, tmp_path):
    names = ("bus", "car", "train")
    assert_same(data.load(write_folder(tmp_path / "x", IMAGES, LABELS, names)), clean, names)


def test_a_folder_larger_than_the_cache_streams(clean, tmp_path, monkeypatch):
    monkeypatch.setattr("capsjax.data._survey.CACHE_BYTES", 1)
    streamed = data.load(tmp_path / "clean")
    assert_same(streamed, clean)
    for path in tmp_path.rglob("*.png"):
        path.unlink()
    with pytest.raises(ValueError, match=r"Cannot read .*No such file"):
        streamed.train.images(range(3))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: (x / "a/bad.png").write_bytes(b"junk"), r"bad.png: it is corrupt"),
        (lambda x: (x / "a/cut.png").write_bytes((x / "a/000.png").read_bytes()[:99]), "cut.png"),
        (lambda x: (x / "a/phone.HEIC").write_bytes(b"junk"), "phone.HEIC"),
        (lambda x: (x / "empty").mkdir(), "empty has no images"),
        (lambda x: Image.new("F", (9, 9), np.nan).save(x / "a/n.tif"), "n.tif: it has NaN"),
        (lambda x: Image.new("1", (9000, 9000)).save(x / "a/big.png"), "64 million pixels"),
        (lambda x: Image.new("L", (9, 9)).save(x / "loose.png"), "loose.png is in no class"),
        (lambda x: write_folder(x / "train", IMAGES, LABELS), "'a' does not belong there"),
    ],
)
def test_bad_folders_are_named(spoil, message, tmp_path):
    spoil(write_folder(tmp_path, IMAGES, LABELS))
    with pytest.raises(ValueError, match=message):
        data.load(tmp_path)


def lines(header, row):
    return header + "".join(row.format(*x) for x in ROWS)


TABLES = {
    "plain": lines("path,label\n", "{},{}\n").encode(),
    "no header": lines("", "{},{}\n").encode(),
    "excel": lines("sep=;\r\nMy images;;\r\n;;\r\nFile;Class;\r\n", "{};{};\r\n;;\r\n").encode(
        "utf-8-sig"
    ),
    "utf-16 tabs": lines("étiquette\tfichier\n", "{1}\t{0}\n").encode("utf-16"),
    "windows": lines("path,label,note\n", '"{}", {} ,é\n').replace("/", "\\").encode("cp1252"),
    "reversed": "".join(f"{path},{label}\n" for path, label in reversed(ROWS)).encode(),
}


@pytest.mark.parametrize("kind", TABLES)
def test_every_kind_of_table_equals_the_folder(kind, clean, tmp_path):
    (tmp_path / "t.CSV").write_bytes(TABLES[kind])
    assert_same(data.load(tmp_path / "t.CSV"), clean)


@pytest.mark.parametrize(
    "text",
    [
        lines("path,labels\n", "{},{};z\n"),
        lines("path,label 1,label 2\n", "{},{},z\n"),
        lines("", "{0},{1}\n{0},z\n"),
    ],
    ids=["semicolons", "columns", "rows"],
)
def test_several_labels_per_image(text, clean, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    loaded = data.load(tmp_path / "t.csv")
    assert loaded.class_names == ("a", "b", "c", "z")
    assert loaded.test.labels.tolist() == [[1, 0, 0, 1], [0, 1, 0, 1], [0, 0, 1, 1]]


def test_a_split_column_numbers_and_decomposed_accents(tmp_path):
    write_folder(tmp_path, IMAGES[:9], [0] * 9, [unicodedata.normalize("NFD", "é")])
    rows = (f"é/{k:03}.png,{k % 3 * 5 + 1}.0,{'test' if k < 2 else 'train'}\n" for k in range(9))
    (tmp_path / "t.csv").write_text("path,label,split\n" + "".join(rows), encoding="utf-8")
    loaded = data.load(tmp_path / "t.csv")
    assert (loaded.class_names, loaded.test.labels.tolist()) == (("1", "6", "11"), [0, 1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs rows with an image's path and a label"),
        (lines("path,label\n", "{},{}\n") + "gone.png,a", "line 32: there is no file .*gone.png"),
        (lines("path,label\n", "{},{}\n") + "Total,30", "line 32: 'Total' is not the path"),
        (lines("path,x,y\n", "{},{},1\n"), "cannot tell which column"),
        (lines("clean/a/000.png,cat\nclean/a/003.png,Cat\n", "{},{}\n"), "differ only in case"),
    ],
    ids=range(5),
)
def test_bad_tables_are_named(text, message, clean, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        data.load(tmp_path / "t.csv")


@pytest.mark.parametrize("ending", ["", ".gz"])
def test_idx_files(ending, tmp_path):
    write_idx(tmp_path, {"train": (IMAGES, LABELS), "t10k": (IMAGES[:6], LABELS[:6])}, ending)
    expected = data.load({"train": (IMAGES, LABELS), "test": (IMAGES[:6], LABELS[:6])}, axes="nhw")
    assert_same(data.load(tmp_path), expected)

    path = tmp_path / f"train-images-idx3-ubyte{ending}"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"train-images.* is corrupt"):
        data.load(tmp_path)
    path.write_bytes(gzip.compress(b"<html>"))
    with pytest.raises(ValueError, match="is not an IDX file"):
        data.load(tmp_path)
    path.unlink()
    with pytest.raises(ValueError, match="one is missing"):
        data.load(tmp_path)


def test_a_file_is_decoded_once_and_gives_what_a_second_decoding_would(tmp_path, monkeypatch):
    images, labels = stripes(9, shape=(70, 90))
    colours = np.stack([images, images[:, ::-1], images], -1)
    write_folder(tmp_path, [colours[0], *images[1:]], labels)
    with monkeypatch.context() as patch:
        patch.setattr("capsjax.data._survey.CACHE_BYTES", 0)
        uncached = data.load(tmp_path)
        expected = [
            x.images(range(3)) for x in (uncached.train, uncached.validation, uncached.test)
        ]
    dataset = data.load(tmp_path)
    monkeypatch.setattr(_decoder, "opened", None)
    found = [x.images(range(3)) for x in (dataset.train, dataset.validation, dataset.test)]
    np.testing.assert_array_equal(found, expected)
