"""Capsule layers for Flax NNX, and the routing rules that they take."""

from typing import TYPE_CHECKING

from capsjax.nn._capsules import Capsules, add_skip, concatenate, max_pool
from capsjax.nn._decoder import Decoder
from capsjax.nn._oriented import OrientedConv, OrientedPrimaryCapsules
from capsjax.nn._primary import PrimaryCapsules
from capsjax.nn._routed import ClassCapsules, DenseCapsules
from capsjax.nn._sequence import SequenceCapsules
from capsjax.nn._windowed import ConvCapsules, ConvTransposeCapsules
from capsjax.routing import RULES as _RULES
from capsjax.routing import LayerShape, Routing

if TYPE_CHECKING:
    from capsjax.routing._table import *  # noqa: F403
globals().update({rule.__name__: rule for rule in _RULES.values()})

__all__ = [
    "Capsules",
    "ClassCapsules",
    "ConvCapsules",
    "ConvTransposeCapsules",
    "Decoder",
    "DenseCapsules",
    "LayerShape",
    "OrientedConv",
    "OrientedPrimaryCapsules",
    "PrimaryCapsules",
    "Routing",
    "SequenceCapsules",
    "add_skip",
    "concatenate",
    "max_pool",
]
__all__ += [rule.__name__ for rule in _RULES.values()]
