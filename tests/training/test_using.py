import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from capsjax import data, training
from tests.helpers import TINY, assert_close, run_python, stripes, write_folder

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run-format-1"


def test_evaluate_counts_every_example(trained):
    found = training.evaluate(trained.path)
    assert (found.accuracy, found.examples) == (trained.result["test_accuracy"], 9)
    assert found.confusion.tolist() == (3 * np.eye(3)).tolist()
    assert training.evaluate(trained, split="train").examples == 72


def test_other_data_is_matched_by_name_and_used_whole(trained):
    images, labels = stripes(37, seed=5)
    names = np.array(trained.class_names)[np.where(labels == 0, 1, labels)]
    found = training.evaluate(trained, (images, names))
    assert found.confusion.tolist() == [[0, 0, 0], [13, 12, 0], [0, 0, 12]]
    assert list(found.per_class.values()) == [None, 12 / 25, 1]
    assert found.accuracy == 24 / 37
    with pytest.raises(ValueError, match="which the run does not know"):
        training.evaluate(trained, (images, labels))
    with pytest.raises(ValueError, match="trained on crops"):
        training.evaluate(trained, multi_crop=True)


def test_moved_training_data_is_split_as_it_was(trained, tmp_path):
    shutil.copytree(trained.path.parent / "data", tmp_path / "moved")
    assert training.evaluate(trained, tmp_path / "moved").examples == 9


def test_multimnist_is_scored_by_the_top_two(tmp_path):
    dataset = data.load("multimnist:sample", image_size=18)
    run = training.train(dataset, tmp_path, progress=False, **TINY | {"batch_size": 50, "steps": 3})
    predictions = training.predict(run, dataset.test.images(range(2000)))
    truths = [set(map(str, np.flatnonzero(row))) for row in dataset.test.labels]
    right = [set(x.labels) == truth for x, truth in zip(predictions, truths, strict=True)]
    found = training.evaluate(run, dataset)
    assert found.accuracy == np.mean(right) == run.result["test_accuracy"]
    assert found.confusion.sum(1).tolist() == dataset.test.labels.sum(0).tolist()


def test_predict_preprocesses_as_in_training(trained, tmp_path):
    images, labels = stripes(3, seed=9)

    def save(image, stem):
        Image.fromarray(image).resize((60, 45)).convert("RGB").save(f"{stem}.JPG")

    found = training.predict(trained, write_folder(tmp_path, images, labels, save=save))
    assert [x.label for x in found] == list(trained.class_names)
    assert [x.path.name for x in found] == ["000.JPG", "001.JPG", "002.JPG"]
    for same in (images / 255, images[:, None], list(images)):
        assert training.predict(trained, same) == training.predict(trained, images)
    assert training.predict(trained, images[1])[0].label == trained.class_names[1]


def test_inspect_draws_and_measures(trained, tmp_path):
    found = training.inspect(trained, out=tmp_path)
    assert [x.name for x in found.layers] == ["conv", "primary", "classes", "decoder"]
    assert sum(x.parameters for x in found.layers) == trained.result["parameters"]
    assert 0 <= found.layers[2].entropy < 1
    assert [x.name for x in found.pictures] == [
        "reconstructions.png",
        "pose_sweeps.png",
        "routing.png",
    ]
    for path in found.pictures:
        with Image.open(path) as picture:
            assert np.asarray(picture).std() > 10


def test_uniform_couplings_have_entropy_one(tmp_path):
    settings = {"routing": "uniform", "types": (2, 2, 2), "head": "max_pool", "steps": 1}
    run = training.train(
        stripes(shape=(21, 25)), tmp_path, axes="nhw", progress=False, batch_size=4, **settings
    )
    found = training.inspect(run, stripes(2)[0])
    assert_close([x.entropy for x in found.layers[2:]], [1.0] * 3)
    assert [x.name for x in found.pictures] == ["routing.png"]
    assert "--reconstruction-weight" in found.notes[0]


RUN_EXPORT = """
import json, sys, jax, numpy as np
exported = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
images = np.load(sys.argv[2])
outputs = [exported.call(images[:n])["activations"].tolist() for n in (1, len(images))]
print(json.dumps([exported.platforms, "capsjax" in sys.modules, outputs]))
"""


@pytest.mark.parametrize("network", ["capsnet", "matrix"])
@pytest.mark.whole
def test_an_export_runs_any_batch_size_without_capsjax(network, trained, tmp_path):
    run = trained if network == "capsnet" else training.load_run(FIXTURE)
    path = training.export(run, tmp_path / "model.stablehlo")
    np.save(tmp_path / "x.npy", images := np.float32(stripes(7)[0][..., None] / 255))
    output = run_python("-c", RUN_EXPORT, path, tmp_path / "x.npy")
    platforms, imported, (one, seven) = json.loads(output.splitlines()[-1])
    assert (platforms, imported) == (["cpu", "cuda", "tpu"], False)
    expected = np.array([list(x.activations.values()) for x in training.predict(run, images)])
    assert_close((np.array(one), np.array(seven)), (expected[:1], expected))
    assert json.loads(Path(f"{path}.json").read_bytes())["class_names"] == list(run.class_names)


def test_an_export_overwrites_no_other_file(trained, tmp_path):
    (tmp_path / "thesis").write_text("precious")
    with pytest.raises(ValueError, match="capsjax did not write it"):
        training.export(trained, tmp_path / "thesis")
    assert (tmp_path / "thesis").read_text() == "precious"
