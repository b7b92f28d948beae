"""The native and the Fourier convolution give XLA's values and gradients."""

import jax
import numpy as np
import pytest
from flax import nnx

import capsjax
from capsjax import nn
from capsjax._kernels import convolve, convolve_large
from tests.helpers import assert_close, weigh


def compare(function, shape, window, strides, outputs, **options):
    """Return the program's text."""
    plain = nnx.Conv(shape[-1], outputs, window, strides, **options, rngs=nnx.Rngs(0))
    ours = nnx.clone(plain)
    ours.conv_general_dilated = function
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    gradient = jax.jit(jax.grad(lambda conv, x: (weigh(conv(x)), conv(x)), (0, 1), has_aux=True))
    assert_close(gradient(ours, x), gradient(plain, x), 3e-4)
    return gradient.lower(ours, x).as_text()


@pytest.mark.parametrize(
    ("shape", "window", "strides", "outputs", "options"),
    [
        ((2, 20, 19, 3), (7, 7), 2, 37, {"padding": "VALID"}),
        ((2, 9, 8, 3), (5, 4), (2, 3), 4, {}),
        ((3, 7, 6, 70), (3, 3), 1, 33, {}),
        ((1, 4, 5, 1), (1, 1), 1, 1, {}),
        ((2, 41, 9), (5,), 2, 16, {"padding": "CAUSAL", "kernel_dilation": 3}),
        ((1, 5, 6, 7, 2), (3, 2, 3), (2, 1, 2), 9, {"padding": ((0, 3), (1, 0), (2, 2))}),
        ((0, 3, 5, 4), (3, 3), 1, 8, {}),
    ],
)
def test_the_native_convolution(shape, window, strides, outputs, options, library):
    if library in ("jax", "cuda", "emulated"):
        pytest.skip("XLA convolves there")
    text = compare(convolve, shape, window, strides, outputs, **options)
    assert "capsjax_convolve" in text and "stablehlo.convolution" not in text


def test_the_fourier_convolution():
    with capsjax.implementation("jax"), capsjax.chunking(platform="cpu"):
        text = compare(convolve_large, (2, 20, 19, 3), (9, 9), 2, 160, padding="VALID")
    assert "stablehlo.convolution" not in text


def test_a_grouped_convolution_stays_with_xla():
    text = compare(convolve, (2, 5, 5, 4), (3, 3), 1, 4, feature_group_count=2)
    assert "capsjax_convolve" not in text


@pytest.mark.parametrize("name", ["auto", "jax"])
@pytest.mark.parametrize("spoiler", [np.nan, 1e6])
def test_a_value_reaches_only_the_windows_that_hold_it(spoiler, name):
    rngs, options = nnx.Rngs(0), {"padding": "CAUSAL"}
    primary = nn.PrimaryCapsules(16, 4, (17,), 2, **options, rngs=rngs)
    summed = nn.ConvCapsules(4, 2, 9, sum_window=True, **options, rngs=rngs)
    clean = np.random.default_rng(0).standard_normal((1, 64, 16), np.float32)
    spoilt = clean.copy()
    spoilt[0, 20] = spoiler
    with capsjax.implementation(name):
        both = jax.jit(lambda x: (primary(x).poses, summed(primary(x)).poses))
        for before, after, end in zip(both(clean), both(spoilt), (19, 27), strict=True):
            moved = np.any(before != after, axis=(0, 2, 3, 4))
            assert np.flatnonzero(moved).tolist() == list(range(10, end))
