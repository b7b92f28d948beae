"""Each path is taken where it should be, and gives what the held votes give."""

import dataclasses
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import capsjax
from capsjax import nn
from capsjax._kernels import _table
from tests.helpers import assert_close, weigh, whole_except
from tests.kernels.cases import Case

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the paths are a CPU's")


@dataclasses.dataclass(frozen=True)
class ReadsValues(nn.Routing):
    def route(self, votes, params):
        poses = jnp.tanh(votes.values).sum(-1)
        return poses, jax.nn.sigmoid(poses.mean(-1)), votes.uniform()


class OwnEM(nn.EMRouting):
    def route(self, votes, params):
        return super().route(votes, params)


WINDOWS = Case("em", "conv", (4, 3), (2, 2), (1, 1), "SAME", types=5, masked=True)
TOKENS = Case("dynamic", "class", (40,), pose=(1, 48, 24), masked=True)
WIDE = Case("dynamic", "dense", types=21, pose=(1, 19, 35), batch=5, masked=True)
PATHS = [
    ("native-remade", WINDOWS, nn.SelfAttentionRouting()),
    ("native-stored", WIDE, nn.DynamicRouting()),
    ("native-stored", dataclasses.replace(WINDOWS, pose=(3, 9, 7)), nn.EMRouting()),
    ("native-product", TOKENS, nn.EMRouting()),
    (
        "native-product",
        Case("em", "conv", (7,), (3,), (2,), "SAME", 1, pose=(1, 200, 5)),
        nn.EMRouting(),
    ),
    ("factored", TOKENS, nn.DynamicRouting()),
    ("factored", TOKENS, nn.InvertedAttentionRouting()),
    ("native-remade", WINDOWS, nn.VariationalBayesRouting()),
    ("native-remade", WINDOWS, nn.HeinsenRouting()),
    ("native-stored", WIDE, nn.VariationalBayesRouting(iterations=2, stop_gradient=True)),
    ("native-product", TOKENS, nn.HeinsenRouting(iterations=2)),
    ("swept", WINDOWS, OwnEM(iterations=2)),
    ("swept", WINDOWS, nn.InvertedAttentionRouting()),
    ("held", TOKENS, ReadsValues()),
]
FIRST_OF_EACH = {row[0]: row for row in reversed(PATHS)}.values()


def everything(layer, children, mask):
    def function(layer, children):
        results = layer(children, mask=mask, return_couplings=True)
        return weigh(results), (*results[0], results[1])

    return jax.jit(jax.grad(function, (0, 1), has_aux=True))(layer, children)


@pytest.mark.parametrize("row", whole_except(PATHS, *FIRST_OF_EACH), ids=lambda row: row[0])
def test_a_path_is_taken_and_agrees(row, native, caplog, monkeypatch):
    path, case, rule = row
    layer = case.layer(routing=rule)
    with caplog.at_level(logging.DEBUG, "capsjax"):
        found = everything(layer, *case.inputs())
    assert f"The path {path} routes" in caplog.text
    monkeypatch.setattr(_table, "TABLE", _table.TABLE[-1:])
    with capsjax.chunking(2**22 + 1):  # Another setting, so that it is traced again.
        assert_close(found, everything(layer, *case.inputs()), 5e-4)


def test_shared_weights_make_no_votes_without_native_code():
    case = Case("dynamic", "class", (256,), types=1, parents=16, pose=(1, 64, 64), batch=1)
    function = jax.jit(jax.grad(lambda layer, x: layer(x).activations.sum(), (0, 1)))
    with capsjax.implementation("jax"):
        compiled = function.lower(case.layer(), case.inputs()[0]).compile()
    assert "256,16,64]" not in compiled.as_text() and "16,64,256]" not in compiled.as_text()
    assert "16,256]" in compiled.as_text()


def on_both(function, *args):
    for name in ("native", "jax"):
        with capsjax.implementation(name):
            yield jax.jit(function)(*args)


@pytest.mark.parametrize("size", [1e-13, 1e-15, 1e-25])
def test_tiny_activations_have_the_equations_gradient(size, native):
    random, beta = np.random.default_rng(0), np.zeros(3, np.float32)

    def loss(votes, activations):
        options = {"iterations": 2, "variance_floor": 1.0}
        return weigh(capsjax.em_routing(votes, size * activations, beta, beta, **options)[:2])

    args = random.standard_normal((9, 3, 4), np.float32), np.float32(random.uniform(0.1, 1, 9))
    found, want = on_both(jax.grad(loss, (0, 1)), *args)
    assert np.abs(want[1]).max() > 0.1
    assert_close(found, want, 2e-4)


@pytest.mark.parametrize("name", ["variational_bayes_routing", "heinsen_routing"])
def test_shrunk_gaussians_match_the_equations_in_both_modes(name, native):
    """One example's mass is about Heinsen's epsilon, and one has no real parent."""
    random = np.random.default_rng(0)
    votes = random.standard_normal((3, 9, 4, 5), np.float32) + 1
    activations = np.float32(random.uniform(0.1, 1, (3, 9)) * [[1], [1e-5], [1]])
    beta = random.standard_normal((2, 9, 4) if name == "heinsen_routing" else (2, 4), np.float32)
    parent_mask = np.array([[1, 0, 1, 1], [1, 1, 1, 1], [0, 0, 0, 0]], bool)

    def loss(votes, scale, beta):
        route = getattr(capsjax, name)
        return weigh(
            route(votes, scale * activations, *beta, iterations=2, parent_mask=parent_mask)
        )

    def both_modes(*args):
        return jax.grad(loss, (0, 1, 2))(*args), jax.jvp(loss, args, args)

    assert_close(*on_both(both_modes, votes, np.ones_like(activations), beta), 2e-4)


def test_a_vote_of_16384_entries(native):
    votes = 0.01 * np.random.default_rng(0).standard_normal((3, 2, 16384), np.float32)
    assert_close(
        *on_both(jax.value_and_grad(lambda x: weigh(capsjax.dynamic_routing(x))), votes), 1e-4
    )
