"""`predict` and `evaluate` read new files as the run's own were read."""

import shutil
import tomllib

import nibabel
import numpy as np
import pytest
from flax import nnx
from PIL import Image

from capsjax import data, training
from capsjax.cli import main
from tests.data.formats import assert_same
from tests.data.test_scans import boxes, save
from tests.data.test_signal_tables import NAMES, SIGNALS
from tests.data.test_signal_tables import save as save_table
from tests.helpers import assert_close, stripes, write_folder


class Linear(nnx.Module):
    def __init__(self, input_shape, num_classes, *, rngs):
        self.layer = nnx.Linear(int(np.prod(input_shape)), num_classes, rngs=rngs)

    def __call__(self, x):
        return self.layer(x.reshape(len(x), -1))


class Threshold(nnx.Module):
    def __init__(self, input_shape, num_classes, *, rngs):
        self.offset = nnx.Param(np.zeros(2, np.float32))

    def __call__(self, x):
        return (x[..., :1] - 30) * np.float32([[[[[-1, 1]]]]]) + self.offset[...][
            None, None, None, None
        ]


QUICK = {"model": Linear, "steps": 1, "batch_size": 4, "progress": False}


def answers(run, inputs):
    found = training.predict(run, inputs)
    return np.array([[*(getattr(x, "values", None) or x.activations).values()] for x in found])


@pytest.mark.parametrize("counts_rows", [False, True])
def test_a_table_with_no_header_is_read_as_in_training(counts_rows, tmp_path):
    signals = SIGNALS[..., 0]
    counts = np.arange(20)[:, None][:, :counts_rows]
    rows = np.c_[counts, 1000 + 37.5 * np.arange(20), signals]
    table = save_table(tmp_path / "t.csv", rows)
    run = training.train(
        table, tmp_path / "run", task="regression", label_column=1 + counts_rows, **QUICK
    )
    expected = answers(run, signals)
    assert_close(answers(run, table), expected)
    assert_close(answers(run, save_table(tmp_path / "one.csv", rows[:1])), expected[:1])
    assert_close(answers(run, save_table(tmp_path / "bare.csv", np.c_[counts, signals])), expected)
    with pytest.raises(ValueError, match="whether its rows hold a target"):
        training.predict(run, save_table(tmp_path / "short.csv", rows[:, :-5]))


def test_rows_of_instants_and_files_of_signals(tmp_path):
    rows = [[k, t, *x, NAMES[k]] for k, xs in enumerate(SIGNALS) for t, x in enumerate(xs)]
    rows.insert(0, ["trial", "time", *"uvw", "kind"])
    table = save_table(tmp_path / "t.csv", rows)
    run = training.train(table, tmp_path / "a", example_column="trial", **QUICK)
    for width in (6, 5):
        new = save_table(tmp_path / "new.csv", [x[:width] for x in rows[:41]])
        assert_close(answers(run, new), answers(run, SIGNALS[:2]))
    for k, signal in enumerate(SIGNALS):
        save_table(tmp_path / f"files/{NAMES[k]}{k:02}.csv", [[*"uvw"], *signal])
    run = training.train(tmp_path / "files", tmp_path / "b", label_pattern="^([ab])", **QUICK)
    assert_close(answers(run, tmp_path / "files/b03.csv"), answers(run, SIGNALS[3]))
    assert training.evaluate(run).examples == 2


def test_several_columns_of_files_resume_and_predict(tmp_path):
    images, labels = stripes(12)
    for k, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{k}.png")
    rows = [
        ["left", "right", "label"],
        *([f"{k}.png", f"{11 - k}.png", y] for k, y in enumerate(labels)),
    ]
    table = save_table(tmp_path / "t.csv", rows)
    run = training.train(table, tmp_path / "run", path_column=["left", "right"], **QUICK)
    assert training.evaluate(run).accuracy == run.result["test_accuracy"]
    assert_close(answers(run, table), answers(run, np.stack([images, images[::-1]], -1)))


def test_a_file_that_does_not_fit_is_named(trained, tmp_path):
    Image.new("F", (17, 17), np.nan).save(tmp_path / "empty.tif")
    save(tmp_path / "scan.nii", boxes(0)[0])
    for name, message in (("empty.tif", "it has NaN"), ("scan.nii", "not go with the pictures")):
        with pytest.raises(ValueError, match=f"{name}.*{message}"):
            training.predict(trained, tmp_path / name)


def test_modalities_at_another_spacing_get_a_mask_on_their_own_grid(tmp_path):
    for k in range(10):
        scan, mask = boxes(k)
        for name, values in (
            ("imagesTr/c{}_0000", scan),
            ("imagesTr/c{}_0001", 0 * scan),
            ("labelsTr/c{}", mask),
        ):
            save(tmp_path / "set" / f"{name.format(k)}.nii.gz", values)
    run = training.train(tmp_path / "set", tmp_path / "run", **QUICK | {"model": Threshold})
    assert run.result["test_dice"] == training.evaluate(run).mean_dice == 1
    fine = np.diag([0.75, 1.5, 1.5, 1])
    scan, mask = (x.repeat(2, 0).repeat(2, 2) for x in boxes(3))
    save(tmp_path / "new/x_0000.nii.gz", scan, fine)
    with pytest.raises(ValueError, match="has no 0001"):
        training.predict(run, tmp_path / "new")
    save(tmp_path / "new/x_0001.nii.gz", 0 * scan, fine)
    (found,) = training.predict(run, tmp_path / "new", out=tmp_path / "out")
    written = nibabel.load(found.files[0])
    np.testing.assert_array_equal(written.get_fdata(), mask)
    assert_close(written.affine, fine)


def test_what_was_understood_is_saved_for_config_and_an_edit_is_kept(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    images, labels = stripes(30, shape=(70, 90))
    for k, image in enumerate(images):
        Image.fromarray(image).save(f"{k}.png")
    save_table(
        tmp_path / "t.csv", [["file", "class"], *([f"{k}.png", y] for k, y in enumerate(labels))]
    )
    command = ["data", "t.csv", "--test-share", "0.2", "--save", "t.toml"]
    assert main(command) == main(command) == 0
    text = capsys.readouterr().out
    assert "Given: --test-share 0.2." in text
    assert "Read from headers: --path-column file, --label-column class." in text
    assert "Defaults: --task classification, --image-size 37 48" in text
    saved = (tmp_path / "t.toml").read_text()
    assert_same(data.load(**tomllib.loads(saved)), data.load("t.csv", test_share=0.2))
    (tmp_path / "t.toml").write_text(edited := saved.replace("37,", "20,"))
    assert main(command) == 1 and (tmp_path / "t.toml").read_text() == edited
    assert main(["data", "--config", "t.toml"]) == 0 and "20x48x1" in capsys.readouterr().out


def test_predict_takes_a_pattern_an_archive_and_an_npz_file(trained, tmp_path):
    images, labels = stripes(4, seed=3)
    write_folder(tmp_path / "new", images, [0] * 4)
    shutil.make_archive(tmp_path / "new", "zip", tmp_path / "new")
    np.savez(tmp_path / "new.npz", images=images, labels=labels)
    expected = [x.activations for x in training.predict(trained, tmp_path / "new")]
    for name in ("new/*/*.png", "new.zip", "new.npz"):
        assert_close([x.activations for x in training.predict(trained, tmp_path / name)], expected)
    np.savez(tmp_path / "two.npz", x_train=images, x_test=images)
    with pytest.raises(ValueError, match=r"two\.npz: it holds x_train, x_test"):
        training.predict(trained, tmp_path / "two.npz")


def test_other_arrays_need_not_have_the_runs_ids(tmp_path):
    images, labels = stripes(30)
    np.savez(tmp_path / "own.npz", images=images, labels=labels, site=np.arange(30) // 3)
    np.savez(tmp_path / "other.npz", images=stripes(30, seed=1)[0], labels=labels)
    run = training.train(tmp_path / "own.npz", tmp_path / "run", group_column="site", **QUICK)
    assert training.evaluate(run, tmp_path / "other.npz").examples == 30


def test_columns_of_classes_that_are_named_by_digits_stay_classes(tmp_path):
    images, labels = stripes(30)
    write_folder(tmp_path, images, [0] * 30)
    rows = [
        f"a/{k:03}.png,{','.join(str(int(y == n)) for n in range(3))}" for k, y in enumerate(labels)
    ]
    (tmp_path / "t.csv").write_text("\n".join(["path,0,1,2", *rows]))
    run = training.train(tmp_path / "t.csv", tmp_path / "run", **QUICK)
    relabelled = training.evaluate(run, tmp_path / "t.csv", label_column=["0", "1", "2"])
    np.testing.assert_array_equal(relabelled.confusion, training.evaluate(run).confusion)
