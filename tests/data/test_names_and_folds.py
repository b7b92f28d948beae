"""Labels in files' names, and a data set's own folds."""

import shutil

import numpy as np
import pytest
from PIL import Image

from capsjax import data
from capsjax.data._options import Options
from tests.helpers import read_back, stripes

IMAGES, LABELS = stripes(30)
TRUTH = {image.tobytes(): {str(y)} for image, y in zip(IMAGES, LABELS, strict=True)}


def write(root, pattern):
    names = [pattern.format(k=k, y=y, fold=k // 6 + 1) for k, y in enumerate(LABELS)]
    for name, image in zip(names, IMAGES, strict=True):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / name)
    return root


def folds_of(split):
    return {int(x.stem.split("_")[-1]) // 6 + 1 for x in split.sources}


@pytest.mark.parametrize("folder", ["", "Actor_0{fold}/", "fold{fold}/"])
def test_the_class_or_the_number_is_in_the_name(folder, tmp_path):
    write(tmp_path, folder + "{y}_{k}.png")
    with pytest.raises(ValueError, match="--label-pattern"):
        data.load(tmp_path)
    assert read_back(data.load(tmp_path, label_pattern=r"^(\d)_")) == TRUTH
    train = data.load(tmp_path, label_pattern=r"_(\d+)\.", task="regression").train
    assert train.labels[:, 0].tolist() == [int(x.stem[2:]) for x in train.sources]
    with pytest.raises(ValueError, match=r"finds no label in .*2_"):
        data.load(tmp_path, label_pattern=r"^([01])_")


@pytest.mark.parametrize(
    ("files", "table"),
    [
        ("fold{fold}/{y}/{k}.png", None),
        ("audio/{k}.png", "meta/set.csv"),
        ("audio/fold{fold}/{k}.png", "metadata/set.csv"),
        ("fold{fold}/{k}.png", "set.csv"),
    ],
)
def test_a_sets_own_folds_are_used(files, table, tmp_path):
    write(tmp_path, files)
    if table:
        (tmp_path / table).parent.mkdir(exist_ok=True)
        rows = (f"{k}.png,{k // 6 + 1},{y}\n" for k, y in enumerate(LABELS))
        (tmp_path / table).write_text("filename,fold,target\n" + "".join(rows))
    for source in (tmp_path, tmp_path / (table or "")):
        dataset = data.load(source)
        assert read_back(dataset) == TRUTH
        assert [folds_of(x) for x in (dataset.test, dataset.validation)] == [{5}, {4}]
    first = dataset.metadata.divide(Options(fold=(0, 5)))
    assert [folds_of(x) for x in (first.test, first.validation, first.train)] == [
        {1},
        {5},
        {2, 3, 4},
    ]
    with pytest.raises(ValueError, match="5 folds of its own"):
        dataset.metadata.divide(Options(fold=(0, 3)))
    assert len(data.load(tmp_path, split_column="none").test) == 3


def test_several_columns_of_files_are_channels(tmp_path):
    for k, image in enumerate(IMAGES):
        Image.fromarray(image).save(tmp_path / f"a{k}.png")
        Image.fromarray(image.T).save(tmp_path / f"b{k}.png")
    rows = (f"a{k}.png,b{k}.png,{y}\n" for k, y in enumerate(LABELS))
    (tmp_path / "t.csv").write_text("left,right,label\n" + "".join(rows))
    with pytest.raises(ValueError, match="--path-column left right"):
        data.load(tmp_path)
    train = data.load(tmp_path, path_column=["right", "left"]).train
    image = IMAGES[int(train.sources[0].stem[1:])]
    np.testing.assert_allclose(255 * train.images([0])[0], np.dstack([image.T, image]), atol=1e-3)


def test_a_refused_archive_leaves_nothing_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPSJAX_CACHE", str(tmp_path / "cache"))
    archive = shutil.make_archive(tmp_path / "d", "zip", write(tmp_path / "d", "{y}_{k}.png"))
    with pytest.raises(ValueError, match="no subfolders"):
        data.load(archive)
    assert not list((tmp_path / "cache/unpacked").iterdir())
    assert read_back(data.load(archive, label_pattern=r"(\d)_")) == TRUTH
