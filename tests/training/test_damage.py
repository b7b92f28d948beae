"""Damaged files, full disks and limits never cost a run, and are named."""

import errno
import shutil

import jax
import numpy as np
import pytest

from capsjax import training
from capsjax._pictures._names import shortened, text_style
from capsjax._runs import RunFolder
from capsjax.training import _memory
from tests.helpers import stripes
from tests.training import own

DATA = stripes(60)
SETTINGS = {"model": own.Linear, "progress": False, "steps": 12, "checkpoint_every": 4}
SETTINGS |= {"log_every": 2, "batch_size": 8, "select_by": "loss"}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return training.train(DATA, tmp_path_factory.mktemp("whole"), **SETTINGS)


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole.path, tmp_path / "run")


def assert_resumes(path, whole):
    assert training.train(DATA, path, **SETTINGS).result == whole.result
    assert RunFolder(path).read_metrics() == RunFolder(whole.path).read_metrics()


def test_zeros_in_a_checkpoint_are_found_and_the_last_whole_one_is_offered(whole, copy):
    content = (path := copy / "checkpoints/12/state.npz").read_bytes()
    kernel = np.asarray(whole.model.classes.kernel[...]).tobytes()
    path.write_bytes(content.replace(kernel, bytes(len(kernel))))
    with pytest.raises(ValueError, match=r"12 is damaged\. That of step 8 is whole"):
        training.load_run(copy, model=own.Linear)
    assert_resumes(copy, whole)
    assert (copy / "checkpoints/12.damaged").is_dir()


@pytest.mark.parametrize("content", [b"", b"{}", b"[]", b"\0" * 99])
def test_a_damaged_result_is_written_again(content, whole, copy):
    (copy / "result.json").write_bytes(content)
    assert training.load_run(copy, model=own.Linear).result is None
    assert_resumes(copy, whole)


@pytest.mark.parametrize("tail", [b"\0" * 99, b"\0" * 99 + b"\n", b"\xff{\n"])
def test_a_damaged_row_is_skipped(tail, whole, tmp_path):
    own.train_until(6, DATA, tmp_path, **SETTINGS)
    with (tmp_path / "metrics.jsonl").open("ab") as file:
        file.write(tail)
    assert_resumes(tmp_path, whole)


def test_a_full_disk_names_the_file_and_the_run_resumes(whole, tmp_path, monkeypatch):
    def full(file, **_):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    own.train_until(6, DATA, tmp_path, **SETTINGS)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*state\.npz"):
        patch.setattr(np, "savez", full)
        training.train(DATA, tmp_path, **SETTINGS)
    assert_resumes(tmp_path, whole)


def test_an_address_is_no_run_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="only local folders"):
        training.train(DATA, "gs://bucket/run", **SETTINGS)
    assert not list(tmp_path.iterdir())


NUMERIC = [
    name
    for name, kind in training.Settings.__annotations__.items()
    if "int" in str(kind) or "float" in str(kind)
]


@pytest.mark.parametrize("name", NUMERIC)
def test_every_number_has_a_limit(name):
    too_low = -(10**40) if name in ("ignore_label", "background") else -1
    for value in (10**40, 1e308, float("inf"), float("nan"), too_low):
        with pytest.raises(ValueError, match=name.replace("_", "[_ ]")):
            training.Settings(**{name: value})


@pytest.mark.parametrize(
    ("own_group", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_control_groups_limit_is_seen_and_can_be_overridden(
    own_group, file, tmp_path, monkeypatch
):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("100\n")
    (tmp_path / "own").write_text(f"{own_group}\n")
    monkeypatch.setattr(_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(_memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda _: None)
    with pytest.raises(MemoryError, match="--memory-limit"):
        training.train(DATA, tmp_path / "run", **SETTINGS)
    assert training.train(DATA, tmp_path / "run", memory_limit=1, **SETTINGS).step


def test_long_names_are_told_apart_and_a_missing_font_is_said(caplog):
    for names in (
        ["Tomato___Leaf_Mold", "Tomato___Leaf_Spot"],
        [f"{'a' * 20}{k}{'z' * 20}" for k in "12"],
    ):
        short = shortened(names, 14)
        assert len(set(short)) == 2 and max(map(len, short)) <= 14
    text_style(["\U0010fffd"])
    assert "No installed font has" in caplog.text
