"""What `nn` offers to capsjax's other packages, and not to its users."""

# ruff: noqa: F401
from capsjax.nn._convolution import make_conv, suit_to_loop
from capsjax.nn._routed import RoutedLayer, geometry_of
from capsjax.nn._tracing import layers_of, trace
