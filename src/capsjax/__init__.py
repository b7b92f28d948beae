"""Capsule networks for JAX.

This module holds the pure functions, and imports little more than JAX. Layers are in
`capsjax.nn`, networks in `capsjax.models`, data in `capsjax.data` and the training loop in
`capsjax.training`; each loads on first use.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from capsjax._kernels import chunking, implementation
from capsjax._turning import angle_between
from capsjax.losses import margin_loss, reconstruction_loss, spread_loss, spread_margin
from capsjax.routing import FUNCTIONS as _FUNCTIONS
from capsjax.routing import EMResult, RoutingResult, Votes, capsule_length, route, squash

if TYPE_CHECKING:
    from capsjax.routing._table import *  # noqa: F403
globals().update(_FUNCTIONS)

__version__ = "0.1.0"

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


def __getattr__(name: str) -> ModuleType:
    if name in ("data", "models", "nn", "testing", "training"):
        return importlib.import_module(f"capsjax.{name}")
    raise AttributeError(f"module 'capsjax' has no attribute {name!r}")
