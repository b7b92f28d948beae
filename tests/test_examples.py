import importlib.util
import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.helpers import assert_close, run_python

pytestmark = pytest.mark.whole

ROOT = Path(__file__).parents[1]


def skip_without(package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")


def run(name):
    with jax.numpy_rank_promotion("allow"):
        return runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize(
    "name", ["nnx_backbone", "plain_jax", "linen", "equinox_module", "own_trainer"]
)
def test_example_learns(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    losses = run(name)["losses"]
    assert losses[-1] < losses[0] / 2


def test_the_keras_layer_learns():
    skip_without("keras")
    output = run_python(ROOT / "examples/keras_layer.py", KERAS_BACKEND="jax")
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    assert last < first / 2


TORCH_GRADIENTS = """
import runpy, sys, jax, numpy as np, torch
example = runpy.run_path(sys.argv[1], run_name="__main__")
assert example["losses"][-1] < example["losses"][0] / 2
shapes = (2, 4, 4, 2, 4, 4), (2, 4, 4, 2), (3, 3, 2, 3, 4, 4), (3,), (3,)
tensors = [torch.rand(shape, requires_grad=True) for shape in shapes]
sum(x.square().sum() for x in example["Routing"].apply(*tensors)).backward()
loss = lambda *arrays: sum((x**2).sum() for x in example["route"](*arrays))
expected = jax.jit(jax.grad(loss, range(5)))(*(x.detach().numpy() for x in tensors))
for x, y in zip(tensors, expected):
    np.testing.assert_allclose(x.grad, y, rtol=1e-3, atol=1e-4)
print("same gradients")
"""


def test_the_pytorch_layer_learns_with_jaxs_gradients():
    skip_without("torch")
    assert "same gradients" in run_python("-c", TORCH_GRADIENTS, ROOT / "examples/torch_layer.py")


@pytest.mark.parametrize("name", ["recommender", "text_head", "points"])
def test_example_beats_its_control(name, capsys):
    run(name)  # It asserts that itself.
    assert "% by" in capsys.readouterr().out


def test_sequences_learn_and_ignore_their_padding():
    example = run("sequences")
    assert example["losses"][-1] < example["losses"][0] / 2
    model, tokens, mask = example["model"], example["tokens"], example["mask"]
    longer = [np.pad(x, [(0, 0), (0, 5)]) for x in (np.where(mask, tokens, 7), mask)]
    assert_close(model(*longer), model(tokens, mask), 1e-4)


def test_own_rule_is_short_and_competes_across_windows():
    example = run("own_rule")
    assert example["parents"].poses.shape == (2, 5, 5, 6, 4, 4)
    assert_close(example["couplings"].sum(), 200.0)
    assert len((ROOT / "examples" / "own_rule.py").read_text().splitlines()) < 40


def test_the_readmes_model_runs():
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    names = {}
    exec(code, names)
    assert len(code.splitlines()) <= 10
    assert names["parents"].poses.shape == (4, 10, 16)


def test_the_tour_runs():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/index.md").read_text(), re.DOTALL):
        exec(code, names)
    assert names["parents"].activations[0] > 0.8 > 0.5 > names["parents"].activations[1]
    assert names["classes"].activations.shape == (2, 10)
