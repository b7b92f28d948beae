"""Capsule layers for Flax NNX, and the routing rules that they take."""

from capsjax.nn._capsules import Capsules, max_pool
from capsjax.nn._decoder import Decoder
from capsjax.nn._primary import PrimaryCapsules
from capsjax.nn._routed import ClassCapsules, ConvCapsules, DenseCapsules
from capsjax.nn._routing import LayerShape, Routing
from capsjax.nn._rules import (
    DynamicRouting,
    EMRouting,
    InvertedAttentionRouting,
    SelfAttentionRouting,
    SelfRouting,
    UniformRouting,
    VariationalBayesRouting,
)

__all__ = [
    "Capsules",
    "ClassCapsules",
    "ConvCapsules",
    "Decoder",
    "DenseCapsules",
    "DynamicRouting",
    "EMRouting",
    "InvertedAttentionRouting",
    "LayerShape",
    "PrimaryCapsules",
    "Routing",
    "SelfAttentionRouting",
    "SelfRouting",
    "UniformRouting",
    "VariationalBayesRouting",
    "max_pool",
]
