"""The sizes and the first kernel of a routed layer."""

import math

import jax
from jaxtyping import Array

from capsjax._core import Geometry
from capsjax._draws import for_each_key
from capsjax.routing import LayerShape, Routing


def layer_shape(
    geometry: Geometry, types: int, parents: int, pose_shape: tuple[int, ...], out_columns: int
) -> LayerShape:
    """The sizes from which a rule makes its parameters."""
    return LayerShape(
        own_weights=types * (1 if geometry.summed else math.prod(geometry.window)),
        parents=parents,
        rows=pose_shape[0],
        in_columns=pose_shape[1],
        out_columns=out_columns,
        shared=geometry.is_shared,
    )


def init_layer(routing: Routing, key: Array, sizes: LayerShape, geometry: Geometry) -> Array:
    """The rule's first kernel for a layer, `[*window, child types or 1, J, Q, R]`."""
    window = geometry.window
    if not geometry.summed:
        return routing.init_kernel(key, sizes).reshape(*window, -1, *sizes.kernel[1:])
    # A window's sum should be as large as one vote: what its cells' matrices have in common adds
    # up as their number, and the rest as its root.
    keys = jax.random.split(key, math.prod(window))
    kernels = for_each_key(lambda key: routing.init_kernel(key, sizes), keys)[:, 0]
    cells = max(len(keys) / (math.prod(geometry.strides) if geometry.transposed else 1), 1)
    common = kernels.mean(0, keepdims=True)
    kernels = common / cells + (kernels - common) / math.sqrt(cells)
    return jax.device_put(kernels.reshape(*window, 1, *sizes.kernel[1:]))
