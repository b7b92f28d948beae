"""The names of the module `capsjax` itself."""

from typing import TYPE_CHECKING

from capsjax._kernels import chunking, implementation
from capsjax._turning import angle_between
from capsjax.losses import margin_loss, reconstruction_loss, spread_loss, spread_margin
from capsjax.routing import FUNCTIONS as _FUNCTIONS
from capsjax.routing import EMResult, RoutingResult, Votes, capsule_length, route, squash

if TYPE_CHECKING:
    from capsjax.routing._table import *  # noqa: F403
globals().update(_FUNCTIONS)

__all__ = [
    "EMResult",
    "RoutingResult",
    "Votes",
    "angle_between",
    "capsule_length",
    "chunking",
    "implementation",
    "margin_loss",
    "reconstruction_loss",
    "route",
    "spread_loss",
    "spread_margin",
    "squash",
]
__all__ += _FUNCTIONS
