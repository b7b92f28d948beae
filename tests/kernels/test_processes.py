"""What only a new process shows: other numbers of threads, and a kernel that is missing or bad."""

import pytest

from tests.helpers import finish, run_python, start_python

GRADIENT = """
import hashlib, jax, capsjax
from tests.helpers import weigh
from tests.kernels.cases import Case
case = Case("em", "conv", (5, 5), (3, 3), (1, 1), types=5, batch=37)
with capsjax.implementation("native"):
    grads = jax.jit(jax.grad(lambda w, x: weigh(w(x)), (0, 1)))(case.layer(), case.inputs()[0])
print(hashlib.sha256(b"".join(x.tobytes() for x in jax.tree.leaves(grads))).hexdigest())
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
