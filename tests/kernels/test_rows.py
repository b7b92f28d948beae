"""The paths with an example in each lane give what the equations give, at every vector width."""

import dataclasses
import functools
import logging

import jax
import numpy as np
import pytest

import capsjax
from capsjax import nn
from capsjax._kernels import _libraries
from tests.helpers import assert_close, weigh
from tests.kernels.cases import Case, by_numpy

pytestmark = pytest.mark.parametrize("library", _libraries.WIDTHS, indirect=True)

EXAMPLES = 45  # The last vector is never full.
SHARED = Case("dynamic", "class", (9,), parents=5, pose=(2, 3, 7), batch=EXAMPLES, masked=True)
SUMMED = Case("em", "conv", (4,), (2,), (1,), types=3, pose=(1, 5, 19), batch=EXAMPLES, masked=True)
RULES = [
    nn.DynamicRouting(),
    nn.DynamicRouting(iterations=4, leaky=True, use_bias=False),
    nn.DynamicRouting(stop_gradient=True),
    nn.UniformRouting(),
]
EM_RULES = [nn.EMRouting(), nn.EMRouting.paper(stop_gradient=True)]


def everything(case, rule, **options):
    """The gradients and the results, with both kinds of mask."""
    layer, (children, mask) = case.layer(routing=rule, **options), case.inputs()
    parent_mask = np.random.default_rng(3).random((EXAMPLES, case.parents)) < 0.8
    parent_mask[7] = False

    def scored(layer, children):
        parents, found = layer(children, mask=mask, parent_mask=parent_mask, return_all=True)
        return weigh((*parents, found)), (*parents, found)

    return jax.jit(jax.grad(scored, (0, 1), has_aux=True))(layer, children)


@functools.cache
def by_equations(case, rule, **options):
    with capsjax.implementation("jax"):
        return everything(case, rule, **options)


@pytest.mark.parametrize("rule", RULES + EM_RULES, ids=range(6))
def test_given_votes(rule, library, caplog):
    with caplog.at_level(logging.DEBUG, "capsjax"):
        found = everything(SUMMED, rule, sum_window=True)
    assert "The path native-rows routes" in caplog.text
    assert_close(found, by_equations(SUMMED, rule, sum_window=True), 2e-4)


@pytest.mark.parametrize("rule", RULES, ids=range(4))
def test_shared_weights(rule, library, caplog):
    with caplog.at_level(logging.DEBUG, "capsjax"):
        found = everything(SHARED, rule)
    assert "The path native-factored routes" in caplog.text
    assert_close(found, by_equations(SHARED, rule), 2e-4)


def test_shared_weights_match_numpy_and_a_nan_stays_in_its_example(library):
    layer, (children, mask) = SHARED.layer(), SHARED.inputs()
    want = by_numpy(SHARED, layer, children, mask)
    parents, couplings = layer(children, mask=mask, return_couplings=True)
    assert_close([*parents, couplings], want, 1e-4)

    poses = children.poses.copy()
    poses[20, 0, 0, 0, 0] = np.nan
    spoilt = layer(dataclasses.replace(children, poses=poses), mask=mask)
    assert np.flatnonzero(np.isnan(spoilt.activations).any(-1)).tolist() == [20]
