"""Capsule layers for Flax NNX, and the routing rules that they take."""

from capsjax._layers import Capsules, add_skip, concatenate, max_pool
from capsjax.nn._decoder import Decoder
from capsjax.nn._oriented import OrientedConv, OrientedPrimaryCapsules
from capsjax.nn._points import PointCapsules
from capsjax.nn._primary import PrimaryCapsules
from capsjax.nn._routed import ClassCapsules, DenseCapsules
from capsjax.nn._sequence import SequenceCapsules
from capsjax.nn._windowed import ConvCapsules, ConvTransposeCapsules
from capsjax.routing import (
    DynamicRouting,
    EMRouting,
    HeinsenRouting,
    InvertedAttentionRouting,
    LayerShape,
    Routing,
    SelfAttentionRouting,
    SelfRouting,
    UniformRouting,
    VariationalBayesRouting,
)

__all__ = [
    "Capsules",
    "ClassCapsules",
    "ConvCapsules",
    "ConvTransposeCapsules",
    "Decoder",
    "DenseCapsules",
    "DynamicRouting",
    "EMRouting",
    "HeinsenRouting",
    "InvertedAttentionRouting",
    "LayerShape",
    "OrientedConv",
    "OrientedPrimaryCapsules",
    "PointCapsules",
    "PrimaryCapsules",
    "Routing",
    "SelfAttentionRouting",
    "SelfRouting",
    "SequenceCapsules",
    "UniformRouting",
    "VariationalBayesRouting",
    "add_skip",
    "concatenate",
    "max_pool",
]
