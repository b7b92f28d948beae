"""Compiles real training steps to H100 machine code, with no card. `make test-h100` runs these."""

import ctypes
import math
import re

import jax
import pytest

from capsjax._device_check import _nvcc
from capsjax._devices import BATCH, make_mesh
from capsjax._spec import PRESETS
from experiments import h100
from experiments.bench.workloads import OURS, Work
from tests.training.steps import step_and_arguments

pytest.importorskip("jax_cuda13_plugin", reason="`make test-h100` has JAX's CUDA plugin")


@pytest.fixture(autouse=True, scope="module")
def _optimise():
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def compile_step(cards, **settings):
    mesh = make_mesh(h100.cards(cards))
    step, (state, batch, seed) = step_and_arguments(mesh, **settings)
    arguments = h100.placed(state, mesh), h100.placed(batch, mesh, BATCH), h100.placed(seed, mesh)
    return step.lower(*arguments).compile(), state


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("preset", [x for x in PRESETS if x != "demo"])  # It is matrix-small.
def test_every_preset_compiles_to_few_kernels_and_no_scatter(preset, dtype):
    if (preset, dtype) == ("points", "bfloat16"):
        pytest.skip("points take no dtype")
    compiled, state = compile_step(1, preset=preset, dtype=dtype)
    # A loop over chunks would launch thousands. Muon's iteration launches about 43 for each matrix.
    by_muon = sum(
        "'muon'" in jax.tree_util.keystr(path) and x.ndim > 1
        for path, x in jax.tree.leaves_with_path(state.optimizer)
    )
    assert 20 < h100.counts(compiled)["kernels"] < 600 + 45 * by_muon
    assert " scatter(" not in compiled.as_text()


def test_on_eight_cards_only_gradients_and_statistics_cross():
    compiled, state = compile_step(8, preset="efficient")
    text = compiled.as_text()
    assert "f32[8,28,28,1]" in text and "f32[64,28,28,1]" not in text
    assert not re.search(
        r" (all-gather|all-to-all|collective-permute|reduce-scatter)[\w-]*\(", text
    )
    sent = re.findall(r"= (.*?) all-reduce(?:-start)?\(", text)
    shapes = re.findall(r"f32\[([\d,]*)\]", " ".join(sent))
    floats = sum(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)
    gradients, statistics = (sum(x.size for x in y.values()) for y in state[1:3])
    assert gradients <= floats <= gradients + 2 * statistics + 2  # With the loss and the accuracy.


def test_a_layer_lowered_from_a_cpu_process_launches_few_kernels():
    assert h100.model(OURS[0], Work("layer", 64))["kernels"] < 100


def test_the_kernel_builds_with_the_nvcc_of_the_cuda_extra(tmp_path):
    packaged = [x for x in _nvcc.compilers() if "nvidia" in x.parts]
    _nvcc.build_cuda(tmp_path, "sm_90", packaged)
    assert packaged and ctypes.CDLL(str(tmp_path / "cuda.so")).capsjax_route
