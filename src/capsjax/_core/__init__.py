"""What rules are written in, and the one problem and result that pass to an implementation."""

# ruff: noqa: F401
from capsjax._core._contract import (
    KEPT,
    contract,
    expand,
    fence,
    keep,
    total,
    vary_alike,
)
from capsjax._core._geometry import Geometry, Padding
from capsjax._core._held import HeldVotes
from capsjax._core._patches import patches, window_poses, window_sums
from capsjax._core._primitives import (
    Zero,
    define,
    has_primitives,
    instantiate_zeros,
    is_undefined,
    lower_fun,
)
from capsjax._core._problem import Parents, Problem, RoutingInputs, Weights, reads, zero_unless
from capsjax._core._sharding import sharded_like
from capsjax._core._standard import chosen, is_standard
from capsjax._core._vectors import (
    capsule_length,
    exponential_squash,
    squash,
    standardize,
    unit_rms,
    with_length,
)
from capsjax._core._votes import Votes
