"""Folders, archives and arrays in the layouts in which they are published."""

import csv
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from capsjax import data
from tests.data.formats import write_idx
from tests.helpers import read_back, stripes, write_folder

IMAGES, LABELS = stripes()


def write(root, *folders):
    """Three new images in each folder."""
    for k, folder in enumerate(folders):
        write_folder(root, stripes(3, seed=k)[0], [0] * 3, [folder])
    return root


def each(outer, inner):
    return [f"{x}/{y}" for x in outer.split() for y in inner.split()]


@pytest.mark.parametrize(
    "folders",
    [
        each("training_set test_set", "cats dogs"),
        each("seg_train/seg_train seg_test/seg_test", "cats dogs"),
        each("archive/Data/Training archive/Data/Testing", "cats dogs"),
        each("cats dogs", "train test"),
    ],
)
def test_splits_are_taken_as_given(folders, tmp_path):
    dataset = data.load(write(tmp_path, *folders))
    assert dataset.class_names == ("cats", "dogs")
    assert len(dataset.test) == 6
    assert all("test" in str(x.relative_to(tmp_path)).lower() for x in dataset.test.sources)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (each("x40 x100 x400", "sick well"), "same subfolders.*--label-column 2"),
        ([*each("train test", "a b"), "train", "test"], r"/000\.png is in no class"),
        (each("sick well", "images masks"), "sick/masks seems to hold masks"),
        (each("sick well", "scans masks"), "sick/masks seems to hold masks"),
    ],
)
def test_an_ambiguous_tree_is_refused(folders, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        data.load(write(tmp_path, *folders))


def test_the_level_of_the_classes_settles_it(tmp_path):
    folds = data.load(write(tmp_path / "a", *each("fold_0 fold_1", "sick well")), label_column=2)
    masked = data.load(write(tmp_path / "b", *each("sick well", "images masks")), label_column=1)
    assert folds.class_names == masked.class_names == ("sick", "well")
    assert len(read_back(folds)) == 12 and len(read_back(masked)) == 6


def test_what_is_left_out_is_said(tmp_path):
    write(tmp_path, *each("train", "fist palm thumbs"), "test")
    (tmp_path / "train/fist/000.png").rename(tmp_path / "train/fist/no ending")
    write_folder(tmp_path / "train", IMAGES[:1], [0], ["fist"])
    dataset = data.load(tmp_path)
    assert dataset.class_names == ("fist", "palm", "thumbs")
    assert "unlabelled" in dataset.notes[0]
    assert "Left out 1 files" in dataset.notes[1] and "no ending" in dataset.notes[1]


def test_mask_may_be_a_class(tmp_path):
    dataset = data.load(write(tmp_path, *each("train test", "mask no_mask")))
    assert dataset.class_names == ("mask", "no_mask")


def test_a_broken_link_is_refused(tmp_path):
    (write(tmp_path, "a", "b") / "c").symlink_to(tmp_path / "gone")
    with pytest.raises(ValueError, match=r"c is a link to .*gone"):
        data.load(tmp_path)


def test_copies_of_held_out_examples_leave_the_training_split(tmp_path):
    write_folder(tmp_path / "train", IMAGES, LABELS)
    write_folder(tmp_path / "val", *stripes(3, seed=1))
    write_folder(tmp_path / "test", IMAGES[:4], LABELS[:4])
    dataset = data.load(tmp_path)
    assert sorted(int(x.stem) for x in dataset.train.sources) == list(range(4, 30))
    assert len(dataset.test) == 4 and "Left out 4 training examples" in dataset.describe()
    kept = data.load(tmp_path, holdout="random")
    assert "4 test examples are duplicates of train examples" in kept.describe()


def test_copies_never_straddle_the_splits_that_are_made():
    dataset = data.load((np.tile(IMAGES, (3, 1, 1)), np.tile(LABELS, 3)))
    splits = (dataset.train, dataset.validation, dataset.test)
    assert [len({k % 30 for k in x.sources}) for x in splits] == [24, 3, 3]
    assert [len(x) for x in splits] == [72, 9, 9]


def test_there_need_be_no_test_split():
    splits = {"train": stripes(80, 2), "val": stripes(20, 2, seed=1)}
    assert (len(data.load(splits).train), len(data.load(splits, test_share=0).train)) == (72, 80)


def test_no_array_is_dropped_without_a_word(tmp_path):
    held = dict(zip(("x_eval", "y_eval"), stripes(6, seed=1), strict=True))
    np.savez(tmp_path / "d.npz", x_train=IMAGES, y_train=LABELS, **held, ages=LABELS)
    dataset = data.load(tmp_path / "d.npz")
    assert len(dataset.validation) == 6
    assert "Left out the arrays ages" in dataset.describe()


def test_of_qmnists_label_columns_the_first_is_the_class(tmp_path):
    write_idx(tmp_path, {"train": (IMAGES, np.stack([LABELS, *[LABELS + 7] * 7], -1))})
    assert data.load(tmp_path).class_names == ("0", "1", "2")


def test_the_description_counts_each_class_in_each_split():
    lines = data.load((IMAGES[:-1], np.array(["a", "b\x1b", "c"])[LABELS[:-1]])).describe()
    lines = lines.splitlines()
    assert "one label per example" in lines[0] and "17x17x1" in lines[0] and "0 to 255" in lines[0]
    assert [x.split() for x in lines[2:5]] == [
        ["a", "8", "1", "1"],
        [r"b\x1b", "8", "1", "1"],
        ["c", "7", "1", "1"],
    ]


def as_folders(root, examples, draw):
    spelling = draw(st.sampled_from(["{0}/{1}", "{0}_set/{1}", "{1}/{0}", "wrapper/{0}/{1}"]))
    for k, (image, name, split) in enumerate(examples):
        (folder := root / spelling.format(split, name)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{k}.{draw(st.sampled_from(['png', 'BMP', 'tif']))}")
    return root


def as_archive(root, examples, draw):
    return shutil.make_archive(root / "d", "zip", as_folders(root / "d", examples, draw))


def as_table(root, examples, draw):
    (root / "images").mkdir()
    cell = draw(st.sampled_from(["images/x{}.png", "x{}.png", "x{}", "images\\x{}.png"]))
    names, is_one_hot = sorted({x[1] for x in examples}), draw(st.booleans())
    rows = [
        ["file", draw(st.sampled_from(["split", "phase"])), *(names if is_one_hot else ["label"])]
    ]
    for k, (image, name, split) in enumerate(examples):
        Image.fromarray(image).save(root / "images" / f"x{k}.png")
        labels = [int(x == name) for x in names] if is_one_hot else [name]
        rows.append([cell.format(k), split, *labels])
    order, encoding = draw(st.permutations(range(len(rows[0])))), draw(ENCODINGS)
    with (root / "t.csv").open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter=draw(st.sampled_from(",;\t")))
        writer.writerows([row[k] for k in order] for row in rows)
    return draw(st.sampled_from([root, root / "t.csv"]))


def as_npz(root, examples, draw):
    keys = draw(st.sampled_from([("x_{}", "y_{}"), ("{}_images", "{}_labels")]))
    arrays = {
        key.format(split): [x[role] for x in examples if x[2] == split]
        for split in ("train", "test")
        for role, key in enumerate(keys)
    }
    np.savez(root / "d.npz", **arrays)
    return root / "d.npz"


ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
NAMES = st.sampled_from(["cat", "No Finding", "été", "猫", "a.b", "x-ray", "B_2", "it's"])


@settings(max_examples=60)
@given(
    st.sampled_from([as_folders, as_archive, as_table, as_npz]),
    st.lists(NAMES, min_size=2, max_size=4, unique=True),
    st.sampled_from([(5, 7), (9, 6, 3)]),
    st.data(),
)
def test_any_layout_is_read_back(layout, names, shape, choices):
    splits = ["train"] * 3 + ["test"] * choices.draw(st.integers(1, 2))
    random = np.random.default_rng(0)
    examples = [
        (random.integers(256, size=shape, dtype=np.uint8), x, y) for x in names for y in splits
    ]
    with tempfile.TemporaryDirectory() as root:
        dataset = data.load(
            layout(Path(root), examples, choices.draw), axes="nhw" if layout is as_npz else None
        )
        assert read_back(dataset) == {x.tobytes(): {name} for x, name, _ in examples}
        tested = {x.tobytes() for x, _, split in examples if split == "test"}
        assert read_back(dataset, "test").keys() == tested


def test_twins_with_another_ending_are_chosen_by_a_pattern(tmp_path):
    images, labels = stripes()

    def save(image, stem):
        Image.fromarray(image).save(f"{stem}.bmp")
        Image.fromarray(image > 99).save(f"{stem}.png")

    write_folder(tmp_path, images, labels, save=save)
    Image.fromarray(images[0]).save(tmp_path / "cover.bmp")
    with pytest.raises(ValueError, match="a mask or a copy") as refusal:
        data.load(tmp_path)
    pattern = re.search(r"--data '(.*?)'", str(refusal.value))[1]
    wanted = {x.tobytes(): {"abc"[k]} for x, k in zip(images, labels, strict=True)}
    assert read_back(data.load(pattern)) == wanted


def test_a_picture_may_be_named_like_a_document(tmp_path):
    write_folder(tmp_path, IMAGES, LABELS)
    for path in (tmp_path / "a").iterdir():
        path.rename(path.with_name(f"license_{path.name}"))
    dataset = data.load(tmp_path)
    assert len(dataset.train) + len(dataset.validation) + len(dataset.test) == len(IMAGES)


def test_files_beside_a_wrapper_are_named(tmp_path):
    write_folder(tmp_path / "images", IMAGES, LABELS)
    (tmp_path / "boxes.txt").write_text("1 2")
    assert "boxes.txt" in data.load(tmp_path).describe()
