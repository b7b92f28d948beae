"""All that exists only for speed. `solve` routes a problem by the first path that serves it."""

# ruff: noqa: F401
from capsjax._kernels._build import SOURCES, cuda_command
from capsjax._kernels._choice import (
    Implementation,
    implementation,
    is_declined,
    is_demanded,
    launch_shape,
)
from capsjax._kernels._chunks import chunking, map_in_chunks, memory_budget
from capsjax._kernels._convolution import convolve, convolve_large
from capsjax._kernels._direct import convolve_planes
from capsjax._kernels._libraries import UNCHECKED, load_library
from capsjax._kernels._operation import NoKernelError
from capsjax._kernels._routing import LAUNCH_SHAPES, Operands, Route, RuleOptions
from capsjax._kernels._table import solve
from capsjax._kernels._verdict import (
    KINDS,
    Verdict,
    identity,
    launch_shapes,
    verdict_folder,
    write_verdict,
)
