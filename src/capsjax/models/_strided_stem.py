"""Strided convolutions from a signal, sound, bands or a volume to a small grid of features.

Masked cells are zeros before every window, and no window's place depends on the grid's size. So
the features do not depend on how much padding there is.
"""

from collections.abc import Sequence
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from capsjax._checks import at_least_float32
from capsjax.models._blocks import Common, Norm
from capsjax.nn._convolution import make_conv

# For each rank: the window, and the longest side that is left.
_WINDOWS, _SIDES = {1: 9, 2: 3, 3: 3}, {1: 32, 2: 8, 3: 6}
_LEAST_STAGES, _LEAST_CHANNELS = 3, 16
_MEL_BANDS, _FRAME_SECONDS, _HOP_SECONDS = 40, 0.032, 0.01


def _zeroed(x: Array, mask: Array) -> Array:
    return jnp.where(mask[..., None], x, 0.0)


def log_mel(samples: Array, mask: Array, sample_rate: int) -> tuple[Array, Array]:
    """Turn `[..., samples]` into `[..., frames, bands + 1]`, and the frames' mask.

    The bands are less their mean, which follows them as the recording's loudness.
    """
    size, hop = (max(2, round(x * sample_rate)) for x in (_FRAME_SECONDS, _HOP_SECONDS))
    steps, bins = np.arange(size), np.arange(size // 2 + 1)
    window = np.sin(np.pi * steps / size)[:, None] ** 2
    waves = window * np.exp(2j * np.pi * np.outer(steps, bins) / size)
    mels = np.log1p(bins * sample_rate / size / 700)
    centres, spacing = np.linspace(0, mels[-1], _MEL_BANDS + 2, retstep=True)
    triangles = (1 - np.abs(mels[:, None] - centres[1:-1]) / spacing).clip(min=0)

    padded = jnp.pad(samples, [(0, 0)] * (samples.ndim - 1) + [(size // 2, size)])
    frames = padded[..., np.arange(0, samples.shape[-1], hop)[:, None] + steps]
    real = jnp.matmul(frames, np.float32(waves.real), precision="highest")
    imaginary = jnp.matmul(frames, np.float32(waves.imag), precision="highest")
    power = real**2 + imaginary**2
    bands = jnp.log(power @ np.float32(triangles / size) + 1e-6)
    mask = mask[..., ::hop]
    mean = bands.mean((-2, -1), keepdims=True, where=mask[..., None])
    loudness = jnp.broadcast_to(mean, (*bands.shape[:-1], 1))
    return jnp.concatenate([bands - mean, loudness], -1) / 3, mask


def _strides(grid: Sequence[int]) -> list[tuple[int, ...]]:
    """Each stage's strides. A long signal is quartered, and anything else is halved."""
    limit = _SIDES[len(grid)]
    found = []
    while max(grid) > limit:
        most = 4 if len(grid) == 1 and grid[0] > 8 * limit else 2
        found.append(tuple(most if side > limit else 1 for side in grid))
        grid = [-(-side // stride) for side, stride in zip(grid, found[-1], strict=True)]
    return found + [(1,) * len(grid)] * max(1, _LEAST_STAGES - len(found))


class _Stage(nnx.Module):
    """A convolution with batch norm and, with `skips`, a second that has a skip connection."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        strides: Sequence[int],
        skips: bool,
        **options: Unpack[Common],
    ) -> None:
        side = _WINDOWS[len(strides)]
        window = (side,) * len(strides)
        how = {"padding": side // 2, "use_bias": False, **options}
        self.strides = tuple(strides)
        self.convs = nnx.List([make_conv(inputs, outputs, window, strides, **how)])
        if skips:
            self.convs.append(make_conv(outputs, outputs, window, **how))
        self.norms = nnx.List(Norm(outputs, fixed=False, **options) for _ in self.convs)

    def __call__(self, x: Array, mask: Array) -> tuple[Array, Array]:
        mask = mask[..., *(slice(None, None, stride) for stride in self.strides)]
        for k, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            y = norm(conv(x), mask=mask[..., None])
            x = _zeroed(jax.nn.relu(x + y if k else y), mask)
        return x, mask


class StridedStem(nnx.Module):
    """Maps `[..., *grid, channels]` and its mask to `channels` features and theirs."""

    def __init__(
        self,
        input_shape: Sequence[int],
        channels: int,
        sample_rate: int | None,
        skips: bool,
        hears_loudness: bool,
        **options: Unpack[Common],
    ) -> None:
        self.sample_rate = sample_rate
        *grid, inputs = input_shape
        if sample_rate:
            grid = [round(grid[0] / _HOP_SECONDS / sample_rate)]
            inputs = _MEL_BANDS + 1 if hears_loudness else _MEL_BANDS
        self.inputs = inputs
        strides = _strides(grid)
        self.stages = nnx.List[_Stage]([])
        for k, stride in enumerate(strides):
            # The large grids get fewer channels.
            outputs = min(
                channels, max(channels >> max(len(strides) - k - 2, 0), inputs, _LEAST_CHANNELS)
            )
            self.stages.append(_Stage(inputs, outputs, stride, skips, **options))
            inputs = outputs

    def __call__(self, x: Array, mask: Array | None) -> tuple[Array, Array]:
        mask = jnp.ones(x.shape[:-1], bool) if mask is None else mask
        x = _zeroed(at_least_float32(x), mask)
        if self.sample_rate:
            x, mask = log_mel(x[..., 0], mask, self.sample_rate)
            x = _zeroed(x[..., : self.inputs], mask)
        for stage in self.stages:
            x, mask = stage(x, mask)
        return x, mask
