"""Runs the manual's commands and code, on small data with the names that the pages use."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import nibabel
import numpy as np
import pytest
import soundfile
import trimesh
from PIL import Image

import capsjax
from capsjax import training
from capsjax._spec import DATA_SETTINGS, Request
from capsjax.cli import main
from capsjax.data._source import Source
from capsjax.data._sources._builtin import read_sample
from capsjax.training._plan import early_settings, open_parent
from tests.helpers import TINY, discs, stripes, write_folder, write_pairs

pytestmark = pytest.mark.whole

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TRAIN = training.train


def blocks(page):
    return re.findall(r"```(sh|python|toml)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def train_briefly(source=None, out=None, *, masks=None, **settings):
    """Check the settings as they are, then train a far smaller network in their place."""
    source = settings.pop("data", source)
    request = Request.of(Source(source, None, masks), settings)
    early_settings(request, open_parent(request))
    network = TINY if masks is None else {"preset": "unet", "channels": 2, "steps": 1}
    if "axes" in settings or str(source).startswith(("ecg", "spoken")):
        network = {"preset": "cnn", "steps": 1}
    if settings.get("preset") == "points":
        network = {"preset": "points", "depth": 0, "routing": "uniform", "steps": 1}
    kept = {k: x for k, x in settings.items() if k in (*DATA_SETTINGS, "folds")}
    return TRAIN(source, out, masks=masks, progress=False, **network | kept)


def write_other_kinds(root):
    for folder in ("ecg", "hippocampus/images", "hippocampus/labels"):
        (root / folder).mkdir(parents=True)
    waves = np.sin(np.arange(1, 21)[:, None] * np.arange(90) / 30)
    np.savetxt(root / "ecg/beats.tsv", np.column_stack([np.arange(20) % 2, waves]), delimiter="\t")
    for k, wave in enumerate(waves):
        soundfile.write(root / f"{k}.wav", wave, 8000)
        for folder, values in (("images", wave), ("labels", np.float64(wave > 0.5))):
            volume = nibabel.Nifti1Image(values.reshape(3, 5, 6), np.eye(4))
            volume.to_filename(root / f"hippocampus/{folder}/hippocampus_{k:03}.nii.gz")
    (root / "spoken.csv").write_text("".join(f"{k}.wav,{k % 2}\n" for k in range(20)))
    for k in range(8):
        (folder := root / "solids" / str(k % 2)).mkdir(parents=True, exist_ok=True)
        trimesh.creation.box((1, 2, 3 + k)).export(folder / f"{k}.stl")
    rows = (f"photos/{k % 3}/{k:03}.png,{1.5 * k},{k // 3}\n" for k in range(60))
    (root / "eth80.csv").write_text("file,elevation,object\n" + "".join(rows))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root, (images, labels) = tmp_path_factory.mktemp("manual"), stripes(60)
    for folder in ("photos", "new-photos", "more-digits", "skin"):
        write_folder(root / folder, images, labels, ("0", "1", "2"))
    for folder in ("Training", "Testing"):
        write_folder(root / "brain" / folder, images, labels, ("glioma", "no_tumor", "other"))
    for name in ("seven.png", "new.jpg", "photo.jpg"):
        Image.fromarray(images[0]).save(root / name)
    rows = (f"L{k // 2},{k:03},{y},50\n" for k, y in enumerate(labels))
    (root / "skin/metadata.csv").write_text("lesion_id,image_id,dx,age\n" + "".join(rows))
    cells, masks = discs(12)
    write_pairs(root / "cells", cells, map(Image.fromarray, masks))
    write_other_kinds(root)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        train_briefly("photos", "runs/demo")
    return root


@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x)], ids=lambda x: x.name)
def test_the_page_runs(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    if "train --out runs/demo" in page.read_text("utf-8"):
        shutil.rmtree("runs")
    monkeypatch.setattr(training, "train", train_briefly)
    monkeypatch.setattr("jax.distributed.initialize", lambda *_, **__: None)
    monkeypatch.setattr("capsjax.data._load.read_published", lambda *_: read_sample())
    names = {"capsjax": capsjax, "model": None, "batch": None}
    names["step"] = lambda *_: (np.zeros(()), None)
    for language, text in blocks(page):
        if language == "toml":
            train_briefly(
                out="runs/toml", **{k.replace("-", "_"): x for k, x in tomllib.loads(text).items()}
            )
        elif snippet := re.fullmatch(r'--8<-- "(.*)"\n', text):
            assert (ROOT / snippet[1]).is_file()  # test_examples.py runs it.
        elif language == "python":
            exec(text, names)
        else:
            for line in text.replace("\\\n", "").splitlines():
                # test_device_check.py runs the check.
                if line.startswith("capsjax ") and "check-device" not in line:
                    assert main(shlex.split(line, comments=True)[1:]) == 0, line


def test_every_flag_that_the_manual_names_exists(capsys):
    for command in (
        "data",
        "train",
        "evaluate",
        "predict",
        "embed",
        "inspect",
        "compare",
        "export",
        "check-device",
    ):
        with pytest.raises(SystemExit):
            main([command, "--help"])
    known = set(re.findall(r"--[a-z-]+", capsys.readouterr().out))
    of_other_programs = {"--budget", "--only", "--rounds", "--runs", "--force-reinstall"}
    for page in PAGES:
        named = set(re.findall(r"`(--[a-z][a-z-]+)", page.read_text("utf-8")))
        assert named - known - of_other_programs == set(), page.name


def test_every_example_is_shown():
    shown = re.findall(r'--8<-- "examples/(.*)"', "".join(x.read_text("utf-8") for x in PAGES))
    assert sorted(shown) == sorted(x.name for x in (ROOT / "examples").glob("*.py"))
