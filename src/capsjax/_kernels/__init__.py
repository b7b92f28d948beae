"""All that exists only for speed. The equations that it must match are in `routing`."""

# ruff: noqa: F401
from capsjax._kernels._build import SOURCES, cuda_command
from capsjax._kernels._casting import MOST_SMALL_COLUMNS, cast, cast_children_last, window_poses
from capsjax._kernels._choice import (
    EXPORTING,
    Implementation,
    find_library,
    implementation,
    is_declined,
    is_demanded,
)
from capsjax._kernels._chunks import (
    Chunking,
    chunking,
    keep,
    map_in_chunks,
    memory_budget,
    unsharded,
)
from capsjax._kernels._contract import contract, expand, fence, largest, summed, total, vary_alike
from capsjax._kernels._convolution import convolve, convolve_large
from capsjax._kernels._direct import convolve_planes
from capsjax._kernels._factored import Factored, Shared
from capsjax._kernels._geometry import Geometry, Padding
from capsjax._kernels._held import Held
from capsjax._kernels._libraries import UNCHECKED, WIDTHS, load_library
from capsjax._kernels._operation import Library, NoKernelError
from capsjax._kernels._patches import across_windows, patches, window_sums
from capsjax._kernels._routing import Operands, Options, Parents, Route, Source, obstacle
from capsjax._kernels._standard import is_standard
from capsjax._kernels._sweep import Swept
from capsjax._kernels._verdict import Verdict, identity, verdict_folder, write_verdict
