"""With no options, what belongs together stays in one split."""

import numpy as np
import pytest
from PIL import Image

from capsjax import data
from tests.helpers import stripes, write_folder

IMAGES = stripes(96, shape=(8, 8))[0]


def write(root, pattern):
    """24 patients of four images each, in two classes."""
    names = []
    for k, image in enumerate(IMAGES):
        fields = {"k": k, "patient": k // 4, "name": "ab"[k // 4 % 2], "sex": "fm"[k // 8 % 2]}
        names.append(pattern.format(**fields))
        (root / names[-1]).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / names[-1])
    return root


def table(root, header, cells):
    rows = (f"{k}.png,{'ab'[k // 4 % 2]},{cells(k)}\n" for k in range(96))
    (write(root, "{k}.png") / "t.csv").write_text(f"path,label,{header}\n" + "".join(rows))
    return root / "t.csv"


def groups_in(dataset, size):
    splits = (dataset.train, dataset.validation, dataset.test)
    return [{int(x.stem) // size for x in split.sources} for split in splits]


def assert_whole(dataset, size=4):
    assert sum(map(len, groups_in(dataset, size))) == 96 // size
    assert all("in whole groups" in x.origin for x in (dataset.validation, dataset.test))


@pytest.mark.parametrize(
    ("header", "cells", "size"),
    [
        ("patient_id,age", lambda k: f"{k // 4},{k % 37}", 4),
        ("patientid", lambda k: k // 16, 16),
        ("code_patient", lambda k: k // 16, 16),
        ("group", lambda k: k // 4, 4),
        ("Speaker", lambda k: f"s{k // 16}", 16),
        ("lesion_id,patient", lambda k: f"L{k // 2},P{k // 8}", 8),
        ("donor,sex", lambda k: f"D{k // 4},{'fm'[k % 2]}", 4),
    ],
)
def test_a_column_of_groups_is_found(header, cells, size, tmp_path):
    path = table(tmp_path, header, cells)
    assert_whole(data.load(path), size)
    assert "groups" not in data.load(path, group_column="none").test.origin


def test_folders_of_patients_are_groups_and_two_sexes_are_none(tmp_path):
    assert_whole(data.load(write(tmp_path / "a", "{name}/p{patient}/{k}.png")))
    assert_whole(
        data.load(write(tmp_path / "b", "{name}/{sex}/p{patient}/{k}.png"), label_column=1)
    )
    by_sex = data.load(write(tmp_path / "c", "{name}/{sex}/{k}.png"), label_column=1)
    assert "groups" not in by_sex.test.origin
    images = write(tmp_path / "x", "p{patient}/{k}.png")
    masks = write(tmp_path / "y", "p{patient}/{k}.png")
    for path in masks.rglob("*.png"):
        Image.fromarray(np.eye(8, dtype=np.uint8)).save(path)
    assert_whole(data.load(images, masks=masks))


@pytest.mark.parametrize(
    "pattern",
    [
        "{name}/patient{patient:03}_slice{k}.png",
        "{name}/sub-{patient}_{k}.png",
        "{name}/{k}_case {patient}.png",
    ],
)
def test_an_id_in_the_files_names_is_a_group(pattern, tmp_path):
    dataset = data.load(write(tmp_path, pattern))
    names = [pattern.format(name="ab"[k // 4 % 2], patient=k // 4, k=k) for k in range(96)]
    splits = (dataset.train, dataset.validation, dataset.test)
    held = [{names.index(str(x.relative_to(tmp_path))) // 4 for x in y.sources} for y in splits]
    assert sum(map(len, held)) == 24
    assert "The 24 groups in the files' paths" in dataset.describe()


def test_an_id_in_a_tables_paths_is_a_group(tmp_path):
    write(tmp_path, "images/patient{patient}/{k}.png")
    rows = (f"images/patient{k // 4}/{k}.png,{'ab'[k // 4 % 2]}\n" for k in range(96))
    (tmp_path / "t.csv").write_text("path,label\n" + "".join(rows))
    assert_whole(data.load(tmp_path / "t.csv"))


@pytest.mark.parametrize("pattern", ["{name}/patient{k}.png", "{name}/staircase{patient}_{k}.png"])
def test_other_numbers_in_names_are_no_groups(pattern, tmp_path):
    assert "groups" not in data.load(write(tmp_path, pattern)).test.origin


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        ({"subjects": np.arange(96) % 12}, {}),
        ({"groups_train": np.char.add("P", (np.arange(96) % 12).astype(str))}, {}),
        ({"site": np.arange(96) % 12, "session": np.arange(96) % 7}, {"group_column": "site"}),
    ],
)
def test_an_array_of_ids_gives_the_groups(arrays, options, tmp_path):
    np.savez(tmp_path / "d.npz", images=IMAGES, labels=np.arange(96) % 2, **arrays)
    dataset = data.load(tmp_path / "d.npz", **options)
    splits = (dataset.train, dataset.validation, dataset.test)
    assert sum(len({k % 12 for k in x.sources}) for x in splits) == 12
    assert "groups" not in data.load(tmp_path / "d.npz", group_column="none").test.origin
    with pytest.raises(ValueError, match="no array 'ward'"):
        data.load(tmp_path / "d.npz", group_column="ward")


def test_a_patient_with_a_folder_in_each_class_is_one_group(tmp_path):
    write_folder(tmp_path, IMAGES, range(96), [f"{'ab'[k % 2]}/patient{k // 4}" for k in range(96)])
    assert_whole(data.load(tmp_path))


def test_groups_that_cut_across_each_other_are_asked_about(tmp_path):
    path = table(tmp_path, "speaker,session", lambda k: f"{k // 4},{k % 7}")
    with pytest.raises(ValueError, match=r"speaker, the column session.*--group-column"):
        data.load(path)


def test_groups_that_are_too_few_for_three_splits_ask(tmp_path):
    path = table(tmp_path, "patient", lambda k: k // 48)
    with pytest.raises(ValueError, match="only two groups in the column patient"):
        data.load(path)
    dataset = data.load(path, validation_share=0)
    assert (len(dataset.train), len(dataset.test)) == (48, 48)


def test_a_found_group_in_two_given_splits_is_reported(tmp_path):
    path = table(tmp_path, "patient,split", lambda k: f"P{k // 4},{'test' if k < 10 else 'train'}")
    dataset = data.load(path)
    assert len(dataset.test) == 10 and "The groups P2 are in both" in dataset.describe()


def test_frames_are_held_out_in_runs(tmp_path):
    images = stripes(400, shape=(8, 8))[0]
    write_folder(
        tmp_path,
        images,
        np.arange(400) // 200,
        save=lambda x, to: Image.fromarray(x).save(to.with_name(f"frame{int(to.name)}.png")),
    )

    def ends_of_runs(dataset):
        held = {int(x.stem[5:]) for x in dataset.test.sources}
        assert len(held) == 40
        return sum(k + 1 not in held for k in held)

    assert ends_of_runs(data.load(tmp_path)) == 4
    assert ends_of_runs(data.load(tmp_path, holdout="random")) > 30


def test_the_named_sets_keep_their_scattered_splits():
    assert data.load().validation.sources[:4] == data.load(holdout="random").validation.sources[:4]


@pytest.mark.parametrize(("values", "background"), [((0, 0, 0, 9), "0"), ((0, 1, 2, 3), "none")])
def test_the_background_is_the_lowest_value_only_if_that_is_most_of_the_pixels(values, background):
    masks = np.broadcast_to(np.repeat(values, 2), IMAGES.shape)
    assert f"background: {background};" in data.load(IMAGES, masks=masks).describe()


def test_signals_keep_their_levels():
    signals = np.arange(20)[:, None] % 2 + np.random.default_rng(0).random((20, 30))
    assert not data.load((signals, np.arange(20) % 2), axes="nl").preprocessing.scale_each
