"""What only a new process shows: other numbers of threads, and a kernel that is missing or bad."""

import pytest

from tests.helpers import finish, run_python, start_python

GRADIENT = """
import hashlib, jax, capsjax
from flax import nnx
from capsjax import nn
from tests.kernels.cases import Case
def show(layer, x):
    # With its own results as their cotangents, no sum is XLA's.
    def gradient(layer, x):
        results, pull_back = jax.vjp(lambda w, x: w(x), layer, x)
        return pull_back(results)
    grads = jax.tree.leaves(jax.jit(gradient)(layer, x))
    print(hashlib.sha256(b"".join(x.tobytes() for x in grads)).hexdigest(), end="")
with capsjax.implementation("native"):
    for case in (
        Case("em", "conv", (5, 5), (3, 3), (1, 1), types=5, batch=37),
        Case("em", "conv", (19, 19), (3, 3), (1, 1), types=5, batch=1),
        Case("dynamic", "dense", types=90, parents=7, pose=(1, 24, 40), batch=300),
    ):
        show(case.layer(), case.inputs()[0])
features = jax.random.normal(jax.random.key(0), (3, 40, 40, 9))
show(nn.PrimaryCapsules(9, 2, (3, 3), use_bias=False, rngs=nnx.Rngs(0)), features)
"""

# The fences steer XLA's optimiser, most of which the other tests turn off.
OPTIMISED = """
import jax, capsjax
from capsjax import nn
from tests.helpers import assert_close
from tests.kernels.cases import Case, by_numpy
from tests.kernels.test_paths import TOKENS, WINDOWS, everything
for case in (WINDOWS, TOKENS):
    problem = case.layer(), *case.inputs()
    found = everything(*problem)
    with capsjax.implementation("jax"):
        assert_close(everything(*problem), found, 5e-4)
    assert_close(found[1], by_numpy(case, *problem), 1e-4)
problem = WINDOWS.layer(routing=nn.SelfRouting()), *WINDOWS.inputs()
found = everything(*problem)
with capsjax.implementation("jax"):
    assert_close(everything(*problem), found, 5e-4)
print("optimised:", not jax.config.read("jax_disable_most_optimizations"))
"""

pytestmark = pytest.mark.whole

FALLBACK = """
import capsjax, numpy as np
for children in (3, 4):
    print(capsjax.uniform_routing(np.ones((children, 1, 1))).activations)
with capsjax.implementation("native"):
    capsjax.uniform_routing(np.ones((3, 1, 1)))
"""


def test_gradients_do_not_depend_on_the_number_of_threads(native):
    digests = {run_python("-c", GRADIENT, PJRT_NPROC=n).split()[-1] for n in ("1", "7")}
    assert len(digests) == 1


def test_values_and_gradients_with_the_default_flags():
    output = run_python("-c", OPTIMISED, XLA_FLAGS="", JAX_DISABLE_MOST_OPTIMIZATIONS="0")
    assert "optimised: True" in output


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "not compiled"), (b"damaged", "baseline.so")]
)
def test_without_a_kernel_one_line_says_so_and_routing_works(content, cause, tmp_path):
    if content:
        (tmp_path / "baseline.so").write_bytes(content)
    output = finish(start_python("-c", FALLBACK, CAPSJAX_KERNELS=str(tmp_path)), 1)
    notice, first, second, _ = output[output.index("capsjax routes") :].split("\n", 3)
    assert cause in notice and "install a C++17 compiler" in notice
    assert [float(x.strip("[]")) for x in (first, second)] == pytest.approx([9 / 10, 16 / 17])
    assert "The native kernel cannot be used" in output and output.count("capsjax routes") == 1
