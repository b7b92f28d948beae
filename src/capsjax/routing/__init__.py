"""Routing in pure JAX, for capsjax's own layers. The public names are in `capsjax` and `nn`."""

from capsjax._kernels import Geometry, Padding
from capsjax.routing._apply import apply_rule, check_rule, init_layer, route
from capsjax.routing._dynamic import RoutingResult
from capsjax.routing._em import EMResult
from capsjax.routing._layer import check_children, expand_mask, output_mask
from capsjax.routing._problem import Children, Request, Weights
from capsjax.routing._rule import LayerShape, Routing, alike_in_all_rows
from capsjax.routing._sequence import init_sequence, route_sequence
from capsjax.routing._table import FUNCTIONS, RULES
from capsjax.routing._vectors import capsule_length, exponential_squash, squash
from capsjax.routing._votes import Votes

__all__ = [
    "FUNCTIONS",
    "RULES",
    "Children",
    "EMResult",
    "Geometry",
    "LayerShape",
    "Padding",
    "Request",
    "Routing",
    "RoutingResult",
    "Votes",
    "Weights",
    "alike_in_all_rows",
    "apply_rule",
    "capsule_length",
    "check_children",
    "check_rule",
    "expand_mask",
    "exponential_squash",
    "init_layer",
    "init_sequence",
    "output_mask",
    "route",
    "route_sequence",
    "squash",
]
