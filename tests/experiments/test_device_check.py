import json

import pytest

from tests.helpers import finish, start_python

# As on a machine that has JAX and Flax, but not the packages for flags, downloads and metrics.
BARE = """
import sys
sys.modules.update(dict.fromkeys(["sklearn", "tyro", "pooch", "tensorflow_datasets", "torch"]))
"""


@pytest.mark.whole
def test_it_checks_and_times_everything_in_miniature(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BARE)
    arguments = ("-m", "experiments.device_check", "--tiny", "--out", tmp_path)
    output = finish(start_python(*arguments, PYTHONPATH=str(tmp_path)), timeout=1500)
    results = json.loads((tmp_path / "device-check.json").read_text())
    assert [passed for _, passed in results["checks"].values()] == [True] * 3
    (layer,) = results["compare"].values()
    assert list(layer["contenders"]) == ["capsjax", "plain JAX"]
    assert list(results["sweep"]) == ["1 MiB", "4 MiB"]
    assert (
        tmp_path / "device-check.md"
    ).read_text() in output and "Verdict: the kernel is right" in output
