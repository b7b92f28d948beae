import jax
import numpy as np
import pytest

from capsjax import chunking
from capsjax._core import contract, expand, fence
from tests.helpers import assert_close, run_python, weigh


@pytest.mark.parametrize("length", [1, 7, 72, 131, 144, 1152])
@pytest.mark.parametrize("axis", [0, 2])
def test_contract_equals_a_plain_sum_at_every_length(length, axis, float64):
    random = np.random.default_rng(0)
    shapes = [(3, 2, length), (3, 2, 1), (1, 1, length)]
    args = [random.standard_normal(shape).swapaxes(axis, 2) for shape in shapes]

    def fast(x, y, w):
        return weigh(contract(expand(w, x.shape), squared_gap=(fence(x), y), axis=axis))

    def plain(x, y, w):
        return weigh((w * (x - y) ** 2).sum(axis))

    actual, expected = (jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*args) for f in (fast, plain))
    assert_close(actual, expected, 1e-10)


def test_third_derivatives(float64):
    def cube(x):
        return contract(x[None], squared_gap=(x[None], 0 * x[None]), axis=0)

    assert_close(jax.jit(jax.grad(jax.jacfwd(jax.grad(cube))))(2.0), 6.0)


def test_bad_chunking_is_named():
    with pytest.raises(ValueError, match="memory_budget"), chunking(0):
        pass
    with pytest.raises(ValueError, match="platform"), chunking(platform="fpga"):
        pass


@pytest.mark.whole
def test_importing_is_light():
    code = (
        "import sys, capsjax, jax._src.xla_bridge as bridge;"
        "heavy = {'flax', 'matplotlib', 'tensorflow_datasets', 'optax'} & set(sys.modules);"
        "print(sorted(heavy), bridge.backends_are_initialized())"
    )
    assert run_python("-c", code).strip() == "[] False"


@pytest.mark.whole
def test_two_devices_give_the_one_device_values_and_gradients():
    assert "all equal" in run_python("-m", "tests.routing.sharded", devices=2)


@pytest.mark.whole
def test_a_sharded_batch_is_not_gathered():
    assert "none gathered" in run_python("-m", "tests.routing.ungathered", devices=4)
