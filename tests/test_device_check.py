"""The verdicts of `capsjax check-device`, with the CPU's kernel standing in for a card's."""

import json

import pytest

from capsjax._device_check import PartError, in_own_process
from capsjax._kernels import (
    Verdict,
    _libraries,
    _verdict,
    load_library,
    verdict_folder,
    write_verdict,
)
from tests.helpers import finish, start_python

# As on a machine that has JAX and Flax, but not the packages for flags and downloads.
PREAMBLE = """
import os, sys, time
sys.modules.update(dict.fromkeys(["tyro", "pooch", "tensorflow_datasets", "matplotlib"]))
import jax
from capsjax._kernels import Route
backward = Route.backward
"""
FAULTS = {
    "sound": "",
    "wrong": "Route.backward = lambda *args: [1.01 * x for x in backward(*args)]",
    "crashing": "Route.backward = lambda *args: os.abort()",
    "raising": "def fail(*args): raise OSError('no /home/me/x.so')\nRoute.backward = fail",
    "slow": """
def slowly(*args):
    kernel, poses, *others = backward(*args)
    return [kernel, jax.pure_callback(lambda x: (time.sleep(0.1), x)[1], poses, poses), *others]
Route.backward = slowly
""",
}


@pytest.mark.whole
@pytest.mark.parametrize("fault", FAULTS)
def test_the_verdict_on_a_kernel(fault, tmp_path):
    if isinstance(load_library("cpu"), str):
        pytest.skip("no native kernel")
    (tmp_path / "sitecustomize.py").write_text(PREAMBLE + FAULTS[fault])
    is_right = fault in ("sound", "slow")
    places = dict.fromkeys(("PYTHONPATH", "CAPSJAX_CACHE"), str(tmp_path))
    command = start_python(
        "-m", "capsjax", "check-device", "--tiny", JAX_COMPILATION_CACHE_DIR="", **places
    )
    table = finish(command, int(not is_right)).partition("platform: cpu")[2]
    (stored,) = (
        json.loads(x.read_text())["verdict"] for x in tmp_path.glob("kernels/*/verdict.json")
    )
    assert stored["passed"] == is_right and (fault == "sound" or not stored["launch_shapes"])
    assert ("crashed with signal 6" in table) == (fault == "crashing")
    assert ("OSError: no x.so" in table) == (fault == "raising")
    assert (" ms" in table, "**NO**" in table, "/" in table) == (True, not is_right, False)


def test_a_part_that_hangs_is_stopped():
    with pytest.raises(PartError, match="more than 1 s"):
        in_own_process("time:sleep", 60, seconds=1)


def test_a_card_gets_the_kernel_only_where_it_passed(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPSJAX_CACHE", str(tmp_path))
    about, installed = _verdict.identity(), tmp_path / "installed.so"
    with pytest.raises(OSError, match="run capsjax check-device"):
        _libraries.cuda_library(installed)
    installed.touch()
    assert _libraries.cuda_library(installed) == installed
    assert _verdict.launch_shapes() == {}
    write_verdict(about, Verdict(False, "it is no good"))
    with pytest.raises(OSError, match="found that it is no good"):
        _libraries.cuda_library(installed)
    write_verdict(about, Verdict(True, "", {"em, given votes": 3}))
    assert _verdict.launch_shapes() == {"em, given votes": 3}
    (verdict_folder(about) / "cuda.so").touch()
    assert _libraries.cuda_library(installed) == verdict_folder(about) / "cuda.so"
    assert not any(_verdict.read_verdict(about | {name: "other"}) for name in about)
