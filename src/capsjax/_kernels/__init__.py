"""All that exists only for speed. The equations that it must match are in `routing`."""

from capsjax._kernels._choice import (
    Implementation,
    NoKernelError,
    choose_library,
    decline,
    implementation,
    is_declined,
)
from capsjax._kernels._chunks import (
    Chunking,
    chunking,
    map_in_chunks,
    memory_budget,
)
from capsjax._kernels._contract import contract, expand, fence, total, vary_alike
from capsjax._kernels._convolution import convolve
from capsjax._kernels._fused import route_fused
from capsjax._kernels._libraries import load_library
from capsjax._kernels._native import Library, Operands, Options, Parents, Spec
from capsjax._kernels._planes import convolve_planes, route_across, window_sums
from capsjax._kernels._rows import Sliding, patches, per_cell
from capsjax._kernels._sums import keep, largest, moments, summed, weighted_sum

__all__ = [
    "Chunking",
    "Implementation",
    "Library",
    "NoKernelError",
    "Operands",
    "Options",
    "Parents",
    "Sliding",
    "Spec",
    "choose_library",
    "chunking",
    "contract",
    "convolve",
    "convolve_planes",
    "decline",
    "expand",
    "fence",
    "implementation",
    "is_declined",
    "keep",
    "largest",
    "load_library",
    "map_in_chunks",
    "memory_budget",
    "moments",
    "patches",
    "per_cell",
    "route_across",
    "route_fused",
    "summed",
    "total",
    "vary_alike",
    "weighted_sum",
    "window_sums",
]
