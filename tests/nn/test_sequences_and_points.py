import jax
import numpy as np
import pytest
from flax import nnx

from capsjax import nn
from tests.helpers import assert_close, assert_finite, random_capsules, weigh


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def by_numpy(w, x):
    """Heinsen's 2022 equations for one sequence, with every vote made."""
    z, parents = x / np.sqrt(len(x)), len(w["f1"])
    f = sigmoid(z @ w["w_a"] + w["b_a"])
    votes = np.einsum("id,jd,dh->ijh", z, w["f1"], w["f2"]) + w["b_f"]
    couplings = np.full((len(x), parents), 1 / parents)
    for _ in range(2):
        last, used = couplings, f * couplings
        phi = (x @ w["w_use"] + w["b_use"]) * used - (x @ w["w_ignore"] + w["b_ignore"]) * (
            f - used
        )
        y = np.einsum("ij,ijh->jh", phi, votes)
        if y.shape[1] > 1:
            y = (y - y.mean(1, keepdims=True)) / np.sqrt(y.var(1, keepdims=True) + 1e-5)
        fits = sigmoid(w["w_s"] * (x @ (y @ w["g1"] * w["g2"] + w["b_g"]).T) + w["b_s"])
        couplings = fits / fits.sum(1, keepdims=True)
    return y[:, None], sigmoid(phi.sum(0) / np.sqrt(len(x))), last


@pytest.mark.parametrize("entries", [1, 5])
def test_sequence_capsules_match_numpy_on_the_real_tokens(entries):
    random = np.random.default_rng(0)
    layer = nnx.eval_shape(lambda: nn.SequenceCapsules(6, 3, entries, rngs=nnx.Rngs(0)))
    layer = jax.tree.map(lambda x: jax.numpy.asarray(random.standard_normal(x.shape)), layer)
    weights = {name: np.float64(x[...]) for name, x in layer.routing_params.items()}
    tokens, mask = random.standard_normal((3, 7, 6)), np.arange(7) < [[7], [4], [0]]
    tokens[~mask] = np.nan
    parents, couplings = layer(tokens, mask=mask, return_couplings=True)
    for n, length in enumerate([7, 4]):
        found = parents.poses[n], parents.activations[n], couplings[n, :length]
        assert_close(found, by_numpy(weights, tokens[n, :length]), 2e-4)
    assert not couplings[~mask].any()
    assert_finite(jax.jit(jax.grad(lambda w, x: weigh(w(x, mask=mask)), (0, 1)))(layer, tokens))


@pytest.mark.parametrize("rule", [nn.EMRouting(iterations=2), nn.SelfRouting()], ids=["em", "self"])
def test_each_example_may_have_coordinates_of_its_own(rule):
    layer = nn.ClassCapsules(2, 3, grid_rank=1, routing=rule, rngs=nnx.Rngs(0))
    children, mask = random_capsules(2, 5, 2, pose_shape=(4, 4)), np.arange(5) < [[5], [3]]
    points = np.random.default_rng(1).standard_normal((2, 5, 3))
    points[~mask] = np.nan
    found = layer(children, mask=mask, coordinates=points)
    alone = layer(nn.Capsules(*(x[1, :3] for x in children)), coordinates=points[1, :3])
    assert_close([x[1] for x in found], list(alone), 1e-4)
    with pytest.raises(ValueError, match="5 axes, but a pose has only 4 rows"):
        layer(children, coordinates=np.ones((2, 5, 5)))


@pytest.mark.parametrize("padding", [1, (2, 0), [(0, 3), (1, 2)]])
def test_padding_by_numbers_has_the_grid_of_flax(padding):
    features, capsules = np.ones((5, 6, 2), np.float32), random_capsules(5, 6, 2, pose_shape=(4, 4))

    def output(kind, x):
        return jax.eval_shape(
            lambda: kind(2, 3, (3, 2), (2, 2), padding=padding, rngs=nnx.Rngs(0))(x)
        )

    plain = output(nnx.Conv, features).shape
    assert output(nn.PrimaryCapsules, features).activations.shape == plain
    assert output(nn.ConvCapsules, capsules).activations.shape == plain
    transposed = output(nnx.ConvTranspose, features).shape
    assert output(nn.ConvTransposeCapsules, capsules).activations.shape == transposed


@pytest.mark.parametrize("sum_window", [False, True])
def test_padding_equals_masked_cells(sum_window):
    padded, plain = (
        nn.ConvCapsules(2, 3, 3, padding=x, sum_window=sum_window, rngs=nnx.Rngs(0))
        for x in ([(3, 1)], "VALID")
    )
    children, mask = random_capsules(8, 2, pose_shape=(4, 4)), np.abs(np.arange(8) - 4.5) < 2
    assert_close(
        padded(nn.Capsules(*(x[3:7] for x in children))), tuple(plain(children, mask=mask))
    )


@pytest.mark.parametrize("padding", [-1, (1, 1, 1), [(1, 2, 3), 1], 0.5])
def test_other_padding_is_refused(padding):
    with pytest.raises(ValueError, match="padding must"):
        nn.ConvCapsules(2, 3, (3, 3), padding=padding, rngs=nnx.Rngs(0))
