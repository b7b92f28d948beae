"""Capsule layers as pure functions, with no Flax. Each routed layer of `nn` calls one of them."""

# ruff: noqa: F401
from capsjax._layers._capsules import (
    Capsules,
    add_skip,
    check_capsules,
    concatenate,
    mask_of,
    max_pool,
    output_mask,
)
from capsjax._layers._functions import conv_em_routing, route_class, route_conv, route_dense
from capsjax._layers._sequence import route_sequence
from capsjax._layers._weights import init_layer, layer_shape
