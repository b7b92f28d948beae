"""Signals and numbers in tables, as they are published."""

import numpy as np
import pytest
import scipy.io
from PIL import Image

from capsjax import data
from tests.helpers import stripes

RANDOM = np.random.default_rng(0)
SIGNALS = RANDOM.standard_normal((20, 20, 3)).cumsum(1).round(2)
NAMES = ["ab"[k % 2] for k in range(20)]
STEPS = [f"t{k}" for k in range(20)]


def save(path, rows, delimiter=","):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(delimiter.join(map(str, row)) + "\n" for row in rows), "utf-8")
    return path


def assert_signals(dataset, signals, names=NAMES):
    """Each signal is there once, with its own class."""
    found = []
    for split in (dataset.train, dataset.validation, dataset.test):
        for example, label in zip(split.images(range(len(split))), split.labels, strict=True):
            example = example[~np.isnan(example).all(-1)]
            is_it = [
                x.shape == example.shape and np.allclose(x, example, atol=1e-5) for x in signals
            ]
            found.append(is_it.index(True))
            assert dataset.class_names[label] == names[found[-1]]
    assert sorted(found) == list(range(len(signals)))


ONE = SIGNALS[..., :1]
PLAIN = [[*x[:, 0], y] for x, y in zip(ONE, NAMES, strict=True)]
COUNTED = [[k + 1, *row] for k, row in enumerate(PLAIN)]
ONE_CHANNEL = {
    "a count of the rows": COUNTED,
    "wavelengths": [[*range(400, 440, 2), "class"], *PLAIN],
    "wavelengths and names": [["sample", *np.arange(20) / 8 + 1, "kind"], *COUNTED],
    "a title": [["My signals, 2024"], [], [*STEPS, "label"], *PLAIN],
    "sep": [["sep=,"], *PLAIN],
    "R's row names": [[*STEPS, "y"], *([f'"{k}"', *row] for k, *row in COUNTED)],
    "one cell": [["signal", "label"], *([f'"{[*map(float, x)]}"', y] for *x, y in PLAIN)],
    "a true minus": [[str(x).replace("-", "\u2212") for x in row] for row in PLAIN],
}


@pytest.mark.parametrize("kind", ONE_CHANNEL)
def test_it_equals_the_clean_table(kind, tmp_path):
    assert_signals(data.load(save(tmp_path / "t.csv", ONE_CHANNEL[kind])), ONE)


@pytest.mark.parametrize("heading", ["{c}_{t}", "ch{k}_t{t}", "t{t}_ch{k}"])
def test_series_of_headings_are_channels(heading, tmp_path):
    header = [heading.format(c=c, k=k, t=t) for k, c in enumerate("xyz") for t in range(20)]
    rows = [[*x.T.ravel(), y] for x, y in zip(SIGNALS, NAMES, strict=True)]
    assert_signals(data.load(save(tmp_path / "t.csv", [[*header, "label"], *rows])), SIGNALS)


def test_a_row_for_each_instant_or_channel(tmp_path):
    instants = [
        [k, t, *x, NAMES[k]] for k, signal in enumerate(SIGNALS) for t, x in enumerate(signal)
    ]
    channels = [
        [k, c, *x, NAMES[k]]
        for k, xs in enumerate(SIGNALS)
        for c, x in zip("xyz", xs.T, strict=True)
    ]
    for header, rows, axes in (
        (["trial", "time", "ch0", "ch1", "ch2", "label"], instants, "nlc"),
        (["trial", "channel", *STEPS, "label"], channels, "ncl"),
    ):
        path = save(tmp_path / "t.csv", [header, *(rows[k] for k in RANDOM.permutation(len(rows)))])
        with pytest.raises(ValueError, match=r"--axes nl\b.*--example-column"):
            data.load(path)
        assert_signals(data.load(path, example_column="trial", axes=axes), SIGNALS)
        assert_signals(data.load(path, example_column="trial"), SIGNALS)
        with pytest.raises(ValueError, match="Name more columns in --example-column"):
            data.load(path, example_column="label", label_column="label")


def test_each_stretch_of_a_label_is_an_example(tmp_path):
    rows = [[t, *x, NAMES[t // 20]] for t, x in enumerate(SIGNALS.reshape(-1, 3))]
    path = save(tmp_path / "t.csv", [["time", "ch0", "ch1", "ch2", "label"], *rows])
    assert_signals(data.load(path, example_column="label"), SIGNALS)


def test_a_length_that_is_a_square_is_no_picture(tmp_path):
    sines = np.round(100 + 90 * np.sin(np.arange(324) / np.arange(3, 23)[:, None]))
    path = save(tmp_path / "t.csv", [[y, *x] for x, y in zip(sines, NAMES, strict=True)])
    with pytest.raises(ValueError, match=r"t\.csv.*18x18 picture.*--axes nl or --axes nhw"):
        data.load(path)
    assert_signals(data.load(path, axes="nl"), sines[..., None])
    assert data.load(path, axes="nhw").preprocessing.size == (18, 18)


@pytest.mark.parametrize(("length", "gap", "delimiter"), [(361, "NaN", ","), (10_000, None, " ")])
@pytest.mark.parametrize("label_first", [True, False])
def test_rows_of_unequal_length_are_signals(length, gap, delimiter, label_first, tmp_path):
    signals = [RANDOM.integers(0, 255, (length - 7 * k, 1)) for k in range(8)]
    rows = [[*x[:, 0], *[gap] * (length - len(x)) * bool(gap)] for x in signals]
    rows = [[y, *x] if label_first else [*x, y] for x, y in zip(rows, NAMES, strict=False)]
    assert_signals(data.load(save(tmp_path / "t.txt", rows, delimiter), crop_size=length), signals)


def write_ts(path, rows):
    lines = [":".join([*(",".join(map(str, x)) for x in SIGNALS[k].T), NAMES[k]]) for k in rows]
    path.write_text("# A set.\n@problemName T\n@classLabel true a b\n@data\n" + "\n".join(lines))


def write_arff(path, rows):
    steps = "".join(f"@attribute {t} numeric\n" for t in STEPS)
    lines = [
        "'" + "\\n".join(",".join(map(str, x)) for x in SIGNALS[k].T) + f"',{NAMES[k]}"
        for k in rows
    ]
    head = f"@relation T\n@attribute s relational\n{steps}@end s\n@attribute y {{a,b}}\n@data\n"
    path.write_text(head + "\n".join(lines))


@pytest.mark.parametrize(("ending", "write"), [("ts", write_ts), ("arff", write_arff)])
def test_the_archives_formats(ending, write, tmp_path):
    write(tmp_path / f"T_TRAIN.{ending}", range(14))
    write(tmp_path / f"T_TEST.{ending}", range(14, 20))
    save(tmp_path / "T_TRAIN.txt", PLAIN)
    dataset = data.load(tmp_path)
    assert_signals(dataset, SIGNALS)
    assert len(dataset.test) == 6 and "T_TRAIN.txt" in dataset.describe()
    assert f"Left out T_TEST.{ending}" in data.load(tmp_path / f"T_TRAIN.{ending}").describe()


FILES = {
    "txt": (ONE, lambda path, x: np.savetxt(path, x)),
    "csv": (SIGNALS, lambda path, x: save(path, [["time", *"xyz"], *np.c_[np.arange(20) / 50, x]])),
    "npy": (ONE, lambda path, x: np.save(path, x[:, 0])),
    "mat": (ONE, lambda path, x: scipy.io.savemat(path, {"val": x.T, "rate": 50})),
}


@pytest.mark.parametrize("ending", FILES)
def test_a_file_for_each_signal(ending, tmp_path):
    signals, write = FILES[ending]
    for k, (signal, name) in enumerate(zip(signals, NAMES, strict=True)):
        (tmp_path / "set" / name).mkdir(parents=True, exist_ok=True)
        write(tmp_path / "set" / name / f"{k}.{ending}", signal)
    (tmp_path / "set/README.txt").write_text("Twenty signals.")
    dataset = data.load(tmp_path / "set")
    assert_signals(dataset, signals)
    assert {"csv": "each file's time", "mat": "each file's rate"}.get(
        ending, "README"
    ) in dataset.describe()
    table = save(tmp_path / "t.csv", [(f"{k}.{ending}", name) for k, name in enumerate(NAMES)])
    assert_signals(data.load(table), signals)


def test_sets_in_npy_and_mat_files(tmp_path):
    np.save(tmp_path / "X.npy", SIGNALS)
    np.save(tmp_path / "y.npy", NAMES)
    with pytest.raises(ValueError, match=r"--axes nhw .* --axes ncl"):
        data.load(tmp_path)
    assert_signals(data.load(tmp_path, axes="nlc"), SIGNALS)
    scipy.io.savemat(tmp_path / "s.mat", {"X": SIGNALS.T, "y": np.arange(20)[:, None] % 2})
    assert_signals(data.load(tmp_path / "s.mat", axes="cln"), SIGNALS, "01" * 10)


@pytest.fixture
def targets(tmp_path):
    for k, image in enumerate(stripes(12)[0]):
        Image.fromarray(image).save(tmp_path / f"{k:02}.png")

    def load(cells, delimiter=",", **options):
        rows = [("file", "target"), *((f"{k:02}.png", cells[k % len(cells)]) for k in range(12))]
        return data.load(save(tmp_path / "t.csv", rows, delimiter), **options)

    return load


@pytest.mark.parametrize(
    ("cells", "delimiter", "values"),
    [
        (['"1,200"', "950"], ",", {1200, 950}),
        (['"1,200"', "0.5"], ",", {1200, 0.5}),
        (["1,200", "0,5"], ";", {1.2, 0.5}),
        (["1.200", "1.234,5"], ";", {1200, 1234.5}),
        (["\u22120.5", "2"], ",", {-0.5, 2}),
        (["(3)", "1 000", "$4"], ",", {-3, 1000, 4}),
    ],
)
def test_numbers_as_they_are_typed(cells, delimiter, values, targets):
    assert set(targets(cells, delimiter, task="regression").train.labels[:, 0]) == values


def test_numbers_that_can_be_read_two_ways_are_named(targets):
    with pytest.raises(ValueError, match=r"line \d+: 1,200 may have a decimal mark"):
        targets(["1,200", "950"], ";", task="regression")


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_rows_with_no_target_are_left_out_and_counted(task, targets):
    dataset = targets(["", "1", "2", "2", "1", "2"], task=task)
    assert len(dataset.train) + len(dataset.validation) + len(dataset.test) == 10
    assert "Left out 2 rows of t.csv with no target: line 2, 8." in dataset.notes


def test_a_comma_parts_labels_only_if_each_also_stands_alone(targets):
    assert targets(['"cat, big"', '"cat, small"']).class_names == ("cat, big", "cat, small")
    both = targets(['"cat, dog"', "cat", "dog"])
    assert both.class_names == ("cat", "dog") and both.multi_label


def test_ids_index_class_names_that_are_numbers():
    names = sorted(map(str, range(12)))
    train = data.load((stripes(48)[0], np.arange(48) % 12), class_names=names).train
    np.testing.assert_array_equal(train.labels, np.array(train.sources) % 12)


@pytest.mark.parametrize(
    ("header", "first_cell", "axes"),
    [
        (",0,1,2", "{k},", "nlc"),  # As pandas saves a frame, and then with no index.
        ("0,1,2", "", "nlc"),
        ("'Elapsed time','I','II','III'", "{k}.5,", None),
    ],
)
def test_a_signals_own_file_loses_its_header_and_its_index(header, first_cell, axes, tmp_path):
    signals = np.random.default_rng(0).random((12, 20, 3)).round(3)
    for number, signal in enumerate(signals):
        rows = (first_cell.format(k=k) + ",".join(map(str, x)) for k, x in enumerate(signal))
        path = tmp_path / "ab"[number % 2] / f"{number}.csv"
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join([header, *rows]))
    train = data.load(tmp_path, axes=axes).train
    np.testing.assert_allclose(train.images([0])[0], signals[int(train.sources[0].stem)], 1e-6)
