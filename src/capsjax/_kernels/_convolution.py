"""Ordinary convolutions, as `nnx.Conv` calls them, that are fast on a CPU.

XLA's own are several times slower than they need be there, most of all on few channels, with
strides, and inside a loop. Every other platform keeps them.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import lax
from jaxtyping import Array

from capsjax._core import Geometry, is_standard
from capsjax._kernels import _fourier
from capsjax._kernels._chunks import Chunking
from capsjax._kernels._direct import convolve_planes, library_for

_Padding = str | Sequence[tuple[int, int]]


def _geometry_of(
    x: Array, kernel: Array, strides: Sequence[int], padding: _Padding, options: dict[str, Any]
) -> Geometry | None:
    """The geometry of a convolution; None for one that only XLA knows."""
    window = kernel.shape[:-2]
    is_spread = any(step != 1 for step in options.get("lhs_dilation") or ())
    is_grouped = options.get("feature_group_count", 1) != 1
    is_special = any(options.get(name) for name in ("preferred_element_type", "out_sharding"))
    if is_spread or is_grouped or is_special or not 1 <= len(window) <= 3:
        return None
    if isinstance(padding, str) and padding not in ("VALID", "SAME"):
        return None
    dilation = tuple(options.get("rhs_dilation") or (1,) * len(window))
    pads = padding if isinstance(padding, str) else tuple((a, b) for a, b in padding)
    geometry = Geometry(len(window), window, tuple(strides), pads, dilation)
    return dataclasses.replace(geometry, grid=x.shape[1:-1])


def convolve(
    x: Array, kernel: Array, strides: Sequence[int], padding: _Padding, **options: Any
) -> Array:
    """`lax.conv_general_dilated` for channels last. An output reads its own window alone."""
    geometry = _geometry_of(x, kernel, strides, padding, options)
    planes = x[..., None, :]
    if geometry is None or library_for(planes, kernel, geometry) is None:
        return lax.conv_general_dilated(x, kernel, strides, padding, **options)
    return convolve_planes(planes, kernel, geometry)[..., 0, :]


def convolve_large(
    x: Array, kernel: Array, strides: Sequence[int], padding: _Padding, **options: Any
) -> Array:
    """`convolve`, through a Fourier transform where a large window makes that cheaper.

    A NaN then spreads over its whole example, and so does the rounding of a huge value.
    """

    def directly(x: Array, kernel: Array) -> Array:
        return convolve(x, kernel, strides, padding, **options)

    geometry = _geometry_of(x, kernel, strides, padding, options)
    platform = Chunking.current().platform
    if geometry is None or platform not in (None, "cpu") or is_standard():
        return directly(x, kernel)
    has_kernel = library_for(x[..., None, :], kernel, geometry) is not None
    if not _fourier.pays(x, kernel, geometry, has_kernel=has_kernel):
        return directly(x, kernel)

    def by_fourier(x: Array, kernel: Array) -> Array:
        return _fourier.convolve(x, kernel, geometry)

    if platform == "cpu":
        return by_fourier(x, kernel)
    return lax.platform_dependent(x, kernel, cpu=by_fourier, default=directly)
