"""What only the CUDA kernel has, on a card or else in emulation. `test_values.py` has the rest."""

import jax
import numpy as np
import pytest

import capsjax
from capsjax._kernels import LAUNCH_SHAPES, _choice, _facts, launch_shape
from tests import reference
from tests.helpers import assert_close, weigh
from tests.kernels import test_values
from tests.kernels.cases import Case
from tests.kernels.conftest import IS_GPU
from tests.kernels.emulated import emulated_library

RANDOM = np.random.default_rng(0)
SEVERAL_WARPS = Case("em", "class", (5, 5), types=5, parents=3, batch=1, masked=True)
FAULTS = {
    "barrier": ("cuda_tile.h", "return x;\n    __syncthreads();", "return x;"),
    "index": ("cuda_kernels.h", "part[16][threadIdx.y / 2]", "part[16][threadIdx.y / 4]"),
}


def use(library, monkeypatch):
    monkeypatch.setattr(_choice, "load_library", lambda _: library)
    jax.clear_caches()


@pytest.fixture
def cuda(monkeypatch):
    if not IS_GPU:
        use(emulated_library("emulated"), monkeypatch)
    with capsjax.implementation("native"):
        yield


@pytest.mark.parametrize("shape", LAUNCH_SHAPES)
def test_every_launch_shape_matches_numpy(shape, cuda):
    with launch_shape(shape):
        test_values.test_values_and_gradients_match_numpy(SEVERAL_WARPS, None)


@pytest.mark.whole
@pytest.mark.skipif(IS_GPU, reason="about the emulation")
@pytest.mark.parametrize("fault", FAULTS)
def test_the_emulation_shows_a_fault(fault, monkeypatch):
    use(emulated_library(fault, FAULTS[fault]), monkeypatch)
    with capsjax.implementation("native"), launch_shape(1), pytest.raises(AssertionError):
        test_values.test_values_and_gradients_match_numpy(SEVERAL_WARPS, None)


def real_votes(votes, mask, parent_mask):
    pairs = np.argwhere(mask[:, None] & parent_mask).tolist()
    return {(i, ((), j)): votes[i, j] for i, j in pairs}


@pytest.mark.parametrize(("children", "dim"), [(32, 16), (70, 10), (3, 1)])
@pytest.mark.parametrize("rule", ["em", "dynamic"])
def test_given_votes_with_masks_match_numpy(rule, children, dim, cuda):
    mask, parent_mask = np.arange(children) % 3 != 1, np.array([True, True, False, True])
    masks = {"mask": mask, "parent_mask": parent_mask}
    votes = 0.5 * RANDOM.standard_normal((children, 4, dim))
    votes[~mask] = votes[:, ~parent_mask] = np.nan
    if rule == "em":
        arguments = votes, RANDOM.uniform(0.1, 1, children), *RANDOM.normal(size=(2, 4))
        options = {"inverse_temperature": 0.05, "variance_floor": 0.5}

        def ours(*arguments):
            return capsjax.em_routing(*arguments, **options, **masks)[:2]

        def theirs(votes, *others):
            return reference.em(real_votes(votes, **masks), *others, [0.05] * 3, 0.5)[:2]
    else:
        arguments = votes, RANDOM.normal(size=(4, dim))

        def ours(votes, bias):
            return capsjax.dynamic_routing(votes, bias=bias, **masks)[:2]

        def theirs(votes, bias):
            return reference.dynamic(real_votes(votes, **masks), 3, bias)[:2]

    def by_numpy(*arguments):
        return [np.stack([x[(), j] for j in (0, 1, 3)]) for x in theirs(*arguments)]

    def score(*arguments):
        found = [x[parent_mask] for x in ours(*arguments)]
        return weigh(found), found

    differentiated = jax.jit(jax.grad(score, range(len(arguments)), has_aux=True))
    grads, found = differentiated(*map(np.float32, arguments))
    assert_close(found, by_numpy(*arguments), 1e-4)
    for k, grad in enumerate(grads):
        step = 1e-6 * RANDOM.standard_normal(grad.shape)
        ahead, behind = (
            weigh(by_numpy(*arguments[:k], arguments[k] + x, *arguments[k + 1 :]))
            for x in (step, -step)
        )
        assert_close(1e6 * (np.asarray(grad) * step).sum(), 1e6 * (ahead - behind) / 2, 1e-3)


def test_a_layer_with_masked_parents_matches_the_equations(cuda):
    case = Case("em", "conv", (4,), (2,), (1,), types=3, masked=True)
    children, mask = case.inputs()
    parent_mask = np.array([[True, False, True], [False] * 3])

    def gradient():
        def score(layer, children):
            return weigh(tuple(layer(children, mask=mask, parent_mask=parent_mask)))

        return jax.jit(jax.value_and_grad(score, (0, 1)))(case.layer(), children)

    found = gradient()
    with capsjax.implementation("jax"):
        assert_close(found, gradient(), 1e-4)


def test_auto_takes_the_kernel_only_for_the_work_that_it_won(cuda, monkeypatch):
    monkeypatch.setattr(_facts, "launch_shapes", lambda: {"dynamic, given votes": 3})
    votes, betas = np.ones((2, 40, 3, 8), np.float32), np.zeros((2, 3), np.float32)
    with capsjax.implementation("auto"):
        assert "capsjax_native" in str(jax.make_jaxpr(capsjax.dynamic_routing)(votes))
        em = jax.make_jaxpr(capsjax.em_routing)(votes, votes[..., 0, 0], *betas)
        assert "capsjax_native" not in str(em)
