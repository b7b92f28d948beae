"""Label tables in the shapes in which they are published."""

import numpy as np
import pytest
from PIL import Image

from capsjax import data
from tests.helpers import read_back, stripes

IMAGES, LABELS = stripes(shape=(18, 18))
NAMES = ("ash", "elm", "oak")
NUMBERS = ("0", "1", "2")


@pytest.fixture
def table(tmp_path):
    """Writes a table with one row per image. The images are `images/part N/idK.png`."""
    for k, image in enumerate(IMAGES):
        (folder := tmp_path / "images" / f"part {k % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"id{k}.png")

    def write(header, row, name="labels.csv", encoding="utf-8", rows=range(30)):
        lines = [header] * bool(header)
        for k in rows:
            fields = {"k": k, "y": (y := LABELS[k]), "name": NAMES[y], "patient": k // 2}
            fields |= {"path": f"images/part {k % 2}/id{k}.png", "id": f"id{k}"}
            fields |= {"hot": ",".join(str(int(y == n)) for n in range(3))}
            fields |= {"floats": ",".join(f"{y == n:e}" for n in range(3))}
            fields |= {"pixels": " ".join(map(str, IMAGES[k].ravel()))}
            fields |= {"columns": fields["pixels"].replace(" ", ",")}
            fields |= {"phase": "test" if k < 6 else "train", "is_valid": k < 6}
            lines.append(row(k, fields) if callable(row) else row.format(**fields))
        (tmp_path / name).write_text("\n".join(lines) + "\n", encoding=encoding)
        return tmp_path / name

    return write


def truth(names):
    return {image.tobytes(): {names[y]} for image, y in zip(IMAGES, LABELS, strict=True)}


PIXELS = ",".join(f"pixel{k}" for k in range(18 * 18))


@pytest.mark.parametrize(
    ("header", "row", "options", "names"),
    [
        ("image,class_0,class_1,class_2", "{path},{hot}", {}, ("class_0", "class_1", "class_2")),
        ("filename,ash,elm,oak", "{id}.png,{hot}", {}, NAMES),
        ("image,ash,elm,oak,UNK", "{id},{hot},0.0", {}, NAMES),
        ("id,ash,elm,oak", "{id},{floats}", {}, NAMES),
        ("id_code,diagnosis", "{id},{y}", {}, NUMBERS),
        ("lesion_id,image_id,dx,age", "L{k},{id},{name},5{k}", {"label_column": "dx"}, NAMES),
        ("path,class_id,class", "{path},{y},{name}", {}, NAMES),
        ("Image Index,Finding Labels,Age", "{id}.png,{name},5{k}", {}, NAMES),
        ("path,mask,label", "{path},masks/{id}.png,{name}", {}, NAMES),
        ("a,b,c", "id0.png,{id}.png,{name}", {"path_column": 2, "label_column": 3}, NAMES),
        ("path,label", "{path},\"['{name}']\"", {}, NAMES),
        ("path,label", "C:\\my data\\{path},{name}", {}, NAMES),
        ("path,label", "set-v1.0/{path},{name}", {}, NAMES),
        ("path,label", "ID{k}.PNG,{name}", {}, NAMES),
        ("path;label", "{path};{y},0", {}, NUMBERS),
        ("", "{path} {y}", {}, NUMBERS),
        (f"label,{PIXELS}", "{y},{columns}", {}, NUMBERS),
        ("", "{y},{columns}", {"axes": "nhw"}, NUMBERS),
        ("emotion,pixels,Usage", "{y},{pixels},{phase}", {}, NUMBERS),
    ],
    ids=range(19),
)  # fmt: skip
def test_it_is_read_back(header, row, options, names, table):
    path = table(header, row, "labels.csv" if header else "train.txt")
    for source in (path, path.parent):
        dataset = data.load(source, **options)
        assert read_back(dataset) == truth(names)
        assert not dataset.multi_label


@pytest.mark.parametrize(
    ("header", "row", "held"),
    [
        ("path,label,phase", "{path},{name},{phase}", "test"),
        ("path,label,fold name", "{path},{name},{phase}_set", "test"),
        ("path,label,is_valid", "{path},{name},{is_valid}", "validation"),
    ],
)
def test_a_column_of_splits_is_found_by_its_values(header, row, held, table):
    split = getattr(data.load(path := table(header, row)), held)
    assert sorted(x.stem for x in split.sources) == [f"id{k}" for k in range(6)]
    assert header.rpartition(",")[2] in split.origin
    assert len(getattr(data.load(path, split_column="none"), held)) == 3


def test_one_table_for_each_split(table):
    table("id,label", "{id},{name}", "train.csv", rows=range(6, 30))
    table("id,label", "{id},0", "sample_submission.csv", rows=range(6))
    folder = table("id,label", "{id},{name}", "test.csv", rows=range(6)).parent
    assert len(data.load(folder).test) == 6
    assert "Left out test.csv" in data.load(folder / "train.csv").describe()
    table("id", "{id}", "test.csv", rows=range(6))
    assert "test.csv, which has no labels" in data.load(folder).describe()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["\"['cat', 'dog']\"", "['cat']", "['dog']"], [{"cat", "dog"}, {"cat"}, {"dog"}]),
        (['"3,0"', '"1,2"', "2"], [{"3", "0"}, {"1", "2"}, {"2"}]),
        (["Mass|Edema", "No Finding", "Mass"], [{"Mass", "Edema"}, {"No Finding"}, {"Mass"}]),
    ],
)
def test_cells_with_several_labels(cells, expected, table):
    found = read_back(data.load(table("path,label", lambda k, x: f"{x['path']},{cells[k % 3]}")))
    assert [found[image.tobytes()] for image in IMAGES] == expected * 10


def test_a_path_with_a_second_label_is_pointed_out(table):
    with (path := table("path,label", "{path},{name}")).open("a") as file:
        file.write("images/part 0/id0.png,oak\n")
    text = data.load(path).describe()
    assert "line 32 (as on line 2)" in text and "several labels per example" in text


@pytest.mark.parametrize(
    ("names", "encoding"),
    [(("café", "naïve", "Größe"), x) for x in ("utf-8", "utf-8-sig", "utf-16", "cp1252")]
    + [(("ポンプ", "ボルト", "ナット"), x) for x in ("utf-8", "utf-16-le")],
)
def test_encodings_give_the_same_names(names, encoding, table):
    path = table("path,label", lambda _, x: f"{x['path']},{names[x['y']]}", encoding=encoding)
    assert read_back(data.load(path)) == truth(names)


@pytest.mark.parametrize(
    ("names", "encoding"),
    [
        (("ポンプ", "ボルト"), "shift_jis"),
        (("кошка", "собака"), "cp1251"),
        (("苹果", "香蕉"), "gbk"),
    ],
)
def test_other_encodings_are_refused(names, encoding, table):
    path = table("path,label", lambda k, x: f"{x['path']},{names[k % 2]}", encoding=encoding)
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        data.load(path)


@pytest.mark.parametrize(
    ("header", "row", "options", "message"),
    [
        ("lesion,image,dx,age", "L{k},{id},{name},5", {}, "--label-column: lesion, dx, age"),
        ("id,label", "{id},{name}", {"label_column": "dx"}, "no column 'dx'.*id, label"),
        ("id,label,a,b", "{id},{name},{phase},{phase}", {}, "a, b all look like.*--split-column"),
        ("id,label,set", "{id},{name},{k}", {}, "line 2: the split is '0'.*--split-column none"),
        ("id,label,set,g", "{id},{y},{phase},{y}", {"group_column": "g"}, "both the test and"),
    ],
)  # fmt: skip
def test_an_ambiguous_table_names_the_option(header, row, options, message, table):
    with pytest.raises(ValueError, match=message):
        data.load(table(header, row), **options)


@pytest.mark.parametrize(
    ("header", "row", "odd", "message"),
    [
        ("id,ash,elm,oak", "{id},{hot}", "id4,0,,0", "line 6: the class elm has '', not 0 or 1"),
        ("id,class_0,class_1,class_2", "{id},{hot}", "id4,-1,1,0", "line 6: the class class_0"),
        ("emotion,pixels", "{y},{pixels}", "#DIV/0!,{pixels}", "line 6: '#DIV/0!' is not a label"),
        ("id,label", "{id},{y}", "id4,\uff11", "differ only in case or width"),
    ],
)
def test_one_odd_cell_is_named(header, row, odd, message, table):
    with pytest.raises(ValueError, match=message):
        data.load(table(header, lambda k, fields: (odd if k == 4 else row).format(**fields)))


def test_a_patient_stays_in_one_split(table):
    path = table("id,label,patient_id,age", "{id},{name},{patient},5")
    text = data.load(path).describe()
    assert "Left out the column(s) patient_id, age" in text
    dataset = data.load(path, group_column="patient_id", validation_share=0.2, test_share=0.2)
    splits = (dataset.train, dataset.validation, dataset.test)
    patients = [{int(x.stem[2:]) // 2 for x in split.sources} for split in splits]
    assert sum(map(len, patients)) == len(set().union(*patients)) == 15
    assert all(np.unique(x.labels).size == 3 for x in splits)


def numbered(root, rows):
    for k, image in enumerate(stripes(len(rows))[0], 1):
        Image.fromarray(image).save(root / f"{k:03}.bmp")
    (root / "labels.csv").write_text(
        "id,label\n" + "".join(f"{k},{x}\n" for k, x in enumerate(rows, 1))
    )
    return root / "labels.csv"


@pytest.mark.parametrize("count", [12, 120])
def test_ids_match_files_with_leading_zeros(count, tmp_path):
    dataset = data.load(numbered(tmp_path, [1 + k % 2 for k in range(count)]))
    splits = (dataset.train, dataset.validation, dataset.test)
    labels = {
        int(path.stem): y for x in splits for path, y in zip(x.sources, x.labels, strict=True)
    }
    assert labels == {k + 1: k % 2 for k in range(count)}


def test_na_is_a_missing_label_except_among_codes(tmp_path):
    with pytest.raises(ValueError, match=r"line 4, 7.*NA stands for a missing label"):
        data.load(numbered(tmp_path, ["cat", "dog", "NA"] * 4))
    assert data.load(numbered(tmp_path, ["EU", "AS", "NA"] * 4)).class_names == ("AS", "EU", "NA")


def test_a_column_for_each_pixel_of_a_large_image(tmp_path):
    images, labels = stripes(9, shape=(128, 128))
    header = ",".join(["label", *(f"pixel{k}" for k in range(128 * 128))])
    table = np.column_stack([labels, images.reshape(9, -1)])
    np.savetxt(tmp_path / "wide.csv", table, "%d", ",", header=header, comments="")
    train = data.load(tmp_path / "wide.csv", image_size=128).train
    np.testing.assert_allclose(
        255 * train.images([0])[0, ..., 0], images[train.sources[0]], atol=1e-3
    )


@pytest.mark.parametrize(("no", "yes"), [("-1", "1"), ("", "1.0"), ("N", "Y"), ("", "x")])
def test_a_column_for_each_class_may_say_no_in_other_ways(no, yes, table):
    def row(k, fields):
        return ",".join([fields["path"], *(yes if LABELS[k] == n else no for n in range(3))])

    dataset = data.load(table("path,ash,elm,oak", row), label_column=NAMES)
    assert read_back(dataset) == truth(NAMES)


def test_minus_one_beside_zero_is_refused(table):
    path = table("path,ash,elm", lambda k, fields: f"{fields['path']},{k % 3 - 1},{k % 2}")
    with pytest.raises(ValueError, match="line 2: the class ash has '-1'"):
        data.load(path, label_column=["ash", "elm"])


def test_a_column_of_masks_is_no_column_of_labels(table):
    with pytest.raises(ValueError, match=r"column mask names files.*--masks"):
        data.load(table("image,mask", "{path},masks/{id}.png"))


def test_each_splits_folder_may_hold_its_own_table(tmp_path):
    for split, rows in {"train": range(24), "test": range(24, 30)}.items():
        (folder := tmp_path / split).mkdir()
        for k in rows:
            Image.fromarray(IMAGES[k]).save(folder / f"{k % 24}.png")
        lines = "".join(f"{k % 24}.png,{NAMES[LABELS[k]]}\n" for k in rows)
        (folder / "metadata.csv").write_text(f"file_name,label\n{lines}")
    dataset = data.load(tmp_path)
    assert len(dataset.test) == 6
    assert read_back(dataset) == truth(NAMES)


def test_paths_may_count_from_the_folder_above_the_table(table, tmp_path):
    path = table("path,label", "{path},{name}", name="images/part 0/labels.csv")
    path.write_text(path.read_text().replace("images/", ""))
    assert read_back(data.load(path)) == truth(NAMES)


def test_files_that_no_row_names_are_counted(table):
    assert (
        "Left out 6 files"
        in data.load(table("path,label", "{path},{name}", rows=range(24))).describe()
    )
    assert not data.load(table("path,label", "{path},{name}")).notes


def test_a_full_stop_makes_no_new_class(table):
    path = table("path,label", lambda k, fields: "{path},{name}".format(**fields) + "." * (k == 3))
    with pytest.raises(ValueError, match="full stop"):
        data.load(path)


def test_no_other_column_stands_in_for_empty_labels(table):
    with pytest.raises(ValueError, match="the column label is empty"):
        data.load(table("path,label,site", "{path},,{name}"))
