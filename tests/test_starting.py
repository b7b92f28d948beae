"""Starting at once, and on systems unlike this one."""

import runpy
import sys
import types
import typing
from pathlib import Path

import jax
import numpy as np
import pytest

import capsjax
from capsjax import _draws, _kernels
from capsjax._settings import DATA_SETTINGS, _fields
from capsjax.routing import RULES
from tests.helpers import finish, run_python, start_python


@pytest.mark.parametrize("shape", [(3, 2), (5, 5, 7, 40), (700, 600)])
def test_first_weights_are_jaxs_own(shape):
    key, initializers = jax.random.key(3), jax.nn.initializers
    pairs = [
        (_draws.normal(key, shape, 0.3), 0.3 * jax.random.normal(key, shape)),
        (_draws.lecun_normal(key, shape), initializers.lecun_normal()(key, shape)),
        (_draws.he_normal(key, shape), initializers.he_normal()(key, shape)),
    ]
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-7)


def test_the_settings_name_every_rule_and_only_options_of_load():
    assert typing.get_args(_fields.RuleName) == tuple(RULES)
    assert set(DATA_SETTINGS) < typing.get_type_hints(capsjax.data.load).keys()


@pytest.mark.whole
@pytest.mark.parametrize(("flag", "status"), [("--help", 0), ("--stpes", 2)])
def test_the_help_and_a_mistyped_flag_load_no_jax(flag, status):
    code = "import sys; sys.modules['jax'] = None; from capsjax.cli import main; main()"
    assert "--steps" in finish(start_python("-c", code, "train", flag), status)


@pytest.mark.whole
def test_a_jax_that_lacks_a_name_costs_only_speed():
    code = """
import jax, numpy as np
del jax.interpreters.batching.primitive_batchers
import capsjax
votes = np.ones((3, 1, 1)) / 3
print(jax.grad(lambda x: capsjax.uniform_routing(x).activations.sum())(votes).sum())
"""
    *_, notice, gradient = run_python("-c", code).splitlines()
    assert "slower with this version of JAX" in notice and float(gradient) == pytest.approx(1.5)


def test_the_kernel_needs_no_cxx_library_of_the_system():
    library = _kernels.SOURCES / "baseline.so"
    if sys.platform != "linux" or not library.exists():
        pytest.skip("about the native kernel on Linux")
    assert b"GLIBCXX_3.4.30" not in library.read_bytes()


@pytest.mark.parametrize(
    ("platform", "tag"),
    [
        ("macosx-15.5-arm64", "macosx_15_0_arm64"),
        ("macosx-10.13-x86_64", "macosx_10_13_x86_64"),
        ("linux-x86_64", "linux_x86_64"),
    ],
)
def test_the_wheels_tag_is_one_that_installers_take(platform, tag, monkeypatch):
    interface = types.SimpleNamespace(BuildHookInterface=object)
    monkeypatch.setitem(sys.modules, "hatchling.builders.hooks.plugin.interface", interface)
    assert (
        runpy.run_path(str(Path(__file__).parents[1] / "hatch_build.py"))["platform_tag"](platform)
        == tag
    )
