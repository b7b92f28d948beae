import json

import numpy as np
import pytest
from PIL import Image

from capsjax import cli, data, training
from experiments.studies import ship
from experiments.studies._lab import RESULTS
from tests.helpers import TINY, stripes

NAMES = [f"pretrained:{preset}" for preset in ship.PRESETS]


@pytest.fixture(scope="module", params=NAMES)
def run(request):
    return training.load_run(request.param)


@pytest.mark.whole
def test_it_reads_the_bundled_digits(run):
    found = training.evaluate(run)
    assert found.examples == 2000
    is_blind_to_angles = run.settings.preset == "oriented"  # Upright, that costs about a point.
    assert found.accuracy > (0.975 if is_blind_to_angles else 0.985)


def test_it_is_the_network_of_its_study(run):
    result = json.loads((RESULTS / f"cpu/{ship.PRESETS[run.settings.preset]}.json").read_text())
    assert run.result.items() <= result.items()
    assert run._spec.data.place.data_dir is None


def test_the_networks_fit_in_their_space(run):
    sizes = {x.name: sum(y.stat().st_size for y in x.iterdir()) for x in run.path.parent.iterdir()}
    assert sizes.pop("oriented") < 500_000 and sum(sizes.values()) <= 2_000_000


@pytest.mark.whole
def test_the_commands_need_no_data_and_leave_the_package_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    digit = data.load().test.images([0])[0, ..., 0]
    Image.fromarray(np.uint8(255 * digit)).save("seven.png")
    name = "pretrained:efficient"
    for arguments in (["predict", name, "seven.png", "--format", "csv"], ["inspect", name]):
        cli.main(arguments)
    cli.main(["export", name])
    assert "seven.png,7," in capsys.readouterr().out
    written = {x.name for x in (tmp_path / "runs/pretrained-efficient").rglob("*.*")}
    assert written >= {"reconstructions.png", "pose_sweeps.png", "model.stablehlo"}
    stored = {x.name for x in training.load_run(name).path.iterdir()}
    assert stored == {"config.json", "result.json", "weights.npz"}


def test_an_unknown_name_lists_the_known():
    with pytest.raises(ValueError, match="pretrained:efficient, pretrained:matrix-small"):
        training.load_run("pretrained:capsnet")


def test_packing_keeps_the_classifier_exactly_and_the_decoder_closely(tmp_path, monkeypatch):
    run = training.train(stripes(), tmp_path / "run", progress=False, **TINY)
    monkeypatch.setattr("capsjax._runs._pretrained._FOLDER", tmp_path)
    ship.pack(run, tmp_path / "tiny")
    packed = training.load_run("pretrained:tiny")
    images = stripes(4)[0][..., None] / np.float32(255)
    capsules = run.model(images)
    assert np.array_equal(packed.model(images).poses, capsules.poses)
    drawn, expected = (x.model.decoder(capsules) for x in (packed, run))
    assert np.abs(drawn - expected).max() < 0.2 * np.ptp(expected)
