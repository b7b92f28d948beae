import csv
import json
import re

import jax
import numpy as np
import pytest

from capsjax import training
from capsjax._files import cache_folder
from capsjax.cli import main
from capsjax.cli._flags import read_config_file
from tests.helpers import TINY


@pytest.fixture
def capsjax(capsys):
    def call(*args, status=0):
        assert main(list(map(str, args))) == status
        return capsys.readouterr()

    return call


def test_flags_override_a_config_file(capsjax, stripes_file, tmp_path):
    lines = (
        f"{key.replace('_', '-')} = {value!r}\n" for key, value in (TINY | {"seed": 5}).items()
    )
    (tmp_path / "run.toml").write_text(f"data = '{stripes_file}'\n" + "".join(lines))
    output = capsjax(
        "train", "--config", tmp_path / "run.toml", "--out", tmp_path / "run", "--seed", 0
    )
    assert re.search(
        r"3 classes, one label.*\n  class +train +validation +test\n  0 +16", output.err
    )
    assert "examples/s" in output.err and "left" in output.err
    assert re.search(r"Training on .*, implementation (native|jax)", output.err)
    assert output.out.startswith("Test accuracy")
    settings = training.load_run(tmp_path / "run").settings
    assert (settings.preset, settings.steps, settings.seed) == ("capsnet", 6, 0)


def test_evaluate_prints_class_names_as_text(capsjax, trained):
    output = capsjax("evaluate", trained.path).out
    assert "Accuracy 100.00% on 9 examples" in output
    assert "[bold]é $x^$" in output and r"b\x1b[31m" in output and "\x1b" not in output
    found = json.loads(capsjax("evaluate", trained.path, "--format", "json").out)
    assert list(found["per_class"]) == list(trained.class_names)


def test_predict_in_every_format(capsjax, trained):
    arguments = ("predict", trained.path, trained.path.parent / "data" / "=1+1", "--format")
    assert capsjax(*arguments, "table").out.count("=1+1") == 60
    assert {x["label"] for x in json.loads(capsjax(*arguments, "json").out)} == {"=1+1"}
    rows = list(csv.DictReader(capsjax(*arguments, "csv").out.splitlines()))
    assert [row["label"] for row in rows] == ["'=1+1"] * 30


def test_every_classs_score_as_csv(capsjax, trained):
    image = trained.path.parent / "data/=1+1/000.png"
    output = capsjax("predict", trained.path, image, "--format", "csv", "--scores").out
    (row,) = csv.DictReader(output.splitlines())
    assert len(row) == 6 and row["score =1+1"] == row["activation"]


def test_data_describes_and_draws(capsjax, trained, tmp_path):
    arguments = ("--image-size", 20, "--test-share", 0, "--out", tmp_path / "sheet.png")
    output = capsjax("data", trained.path.parent / "data", *arguments).out
    assert "20x20x1" in output and "Test: none." in output and "\x1b" not in output
    assert (tmp_path / "sheet.png").read_bytes().startswith(b"\x89PNG")


def test_embed_and_compare(capsjax, trained, tmp_path):
    capsjax("embed", trained.path, trained.path.parent / "data", "--out", tmp_path / "poses.npz")
    with np.load(tmp_path / "poses.npz") as file:
        assert (file["poses"].shape, len(file["paths"])) == ((90, 3, 1, 16), 90)
    output = capsjax(
        "compare", trained.path, "pretrained:efficient", "--out", tmp_path / "c.png"
    ).out
    assert re.search(r"preset +capsnet +efficient", output)


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["--flip", "True", "--coordinate-addition", "False"], (True, False, None)),
        (["--no-flip", "--coordinate-addition=true"], (False, True, None)),
        (["--flip", "--class-weights", "balanced"], (True, None, "balanced")),
        (["--class-weights", "1,2", "0.5"], (None, None, [1, 2, 0.5])),
    ],
)
def test_switches_and_weights_as_people_type_them(args, expected, capsjax, trained, monkeypatch):
    seen = {}
    monkeypatch.setattr(training, "train", lambda **options: seen.update(options) or trained)
    capsjax("train", *args)
    assert tuple(map(seen.get, ("flip", "coordinate_addition", "class_weights"))) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.toml", "data = 'café'\r\n"), ("a.JSON", '{"data": "café"}')]
)
def test_a_config_file_in_any_usual_encoding(name, text, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_config_file(tmp_path / name) == {"data": "café"}


def test_inspect_and_export(capsjax, trained, tmp_path):
    assert "coupling entropy" in capsjax("inspect", trained.path, "--out", tmp_path).out
    assert "Wrote" in capsjax("export", trained.path, "--out", tmp_path / "m").out
    assert {"routing.png", "m", "m.json"} <= {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["train", "--data", "no [red]such\x1b"], r"no file or folder 'no [red]such\x1b'"),
        (["train", "--steps", "-1"], "steps must be"),
        (["train", "--iterations", "1000000000"], "iterations can be at most 1,000"),
        (["train", "--epochs", "1e308"], "epochs must be at most 1,000,000"),
        (["train", "--out", "gs://bucket/run"], "only local folders"),
        (["train", "--config", "missing.toml"], "missing.toml"),
        (["train", "--memory-budget", "0"], "memory_budget must be"),
        (["train", "--process-id", "0"], "go together"),
        (["train", "--routing", "self", "--implementation", "native"], "equations of SelfRouting"),
        (["evaluate", "nowhere"], "nowhere is not a run folder"),
        (["predict", "RUN", "nothing.png"], "no file or folder nothing.png"),
        (["predict", "RUN"], "no images"),
        (["predict", "RUN", __file__], "test_cli.py: it is corrupt"),
    ],
)
def test_a_mistake_is_one_line(args, message, capsjax, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    error = capsjax(*(trained.path if x == "RUN" else x for x in args), status=1).err
    assert message in error
    assert error.startswith("capsjax: ") and error.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_help_lists_the_flags(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--help"])
    output = capsys.readouterr().out
    assert all(flag in output for flag in ("--preset", "--checkpoint-every", "--routing"))
    words = " ".join(re.findall(r"[\w():]+", output))
    assert "(default: None)" not in words and "(default: float32)" in words


@pytest.mark.parametrize(
    ("args", "detection"),
    [
        (["--coordinator", "127.0.0.1:1", "--num-processes", 2, "--process-id", 0], "deactivate"),
        (["--distributed"], None),
    ],
)
def test_hosts_detect_a_cluster_only_if_asked_and_keep_no_cache(
    args, detection, capsjax, monkeypatch
):
    seen, option = [], "jax_compilation_cache_dir"
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: seen.append(options))
    before = jax.config.values[option]
    try:
        jax.config.update(option, str(cache_folder() / "compiled"))
        capsjax("train", *args, "--steps", -1, status=1)
        assert jax.config.values[option] is None
    finally:
        jax.config.update(option, before)
    assert seen == [{"cluster_detection_method": detection}]
