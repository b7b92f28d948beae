"""Capsule networks for JAX.

This module holds the pure functions, and imports little more than JAX. Layers are in
`capsjax.nn`, networks in `capsjax.models`, data in `capsjax.data` and the training loop in
`capsjax.training`; each loads on first use.
"""

import importlib
from types import ModuleType

from capsjax._kernels import chunking, implementation
from capsjax.losses import margin_loss, reconstruction_loss, spread_loss, spread_margin
from capsjax.routing._dynamic import RoutingResult, dynamic_routing, uniform_routing
from capsjax.routing._em import EMResult, conv_em_routing, em_routing
from capsjax.routing._inverted_attention import inverted_attention_routing
from capsjax.routing._self_attention import self_attention_routing
from capsjax.routing._self_routing import self_routing
from capsjax.routing._variational import variational_bayes_routing
from capsjax.routing._vectors import capsule_length, squash
from capsjax.routing._votes import Votes

__version__ = "0.1.0"

__all__ = [
    "EMResult",
    "RoutingResult",
    "Votes",
    "capsule_length",
    "chunking",
    "conv_em_routing",
    "dynamic_routing",
    "em_routing",
    "implementation",
    "inverted_attention_routing",
    "margin_loss",
    "reconstruction_loss",
    "self_attention_routing",
    "self_routing",
    "spread_loss",
    "spread_margin",
    "squash",
    "uniform_routing",
    "variational_bayes_routing",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("data", "models", "nn", "training"):
        return importlib.import_module(f"capsjax.{name}")
    raise AttributeError(f"module 'capsjax' has no attribute {name!r}")
