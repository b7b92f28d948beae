"""The routed layers whose parents see every child, and what all routed layers share."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypedDict, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from capsjax._core import Geometry
from capsjax._errors import InputError, check_count, per_axis
from capsjax._layers import (
    Capsules,
    check_capsules,
    init_layer,
    layer_shape,
    route_class,
    route_dense,
)
from capsjax.routing import EMRouting, Routing, check_rule

Initializer: TypeAlias = Callable[..., Array]
# `Capsules`, or with `return_couplings` or `return_all` a pair of them and what was asked for.
LayerOutput: TypeAlias = Any

EM = EMRouting()


class MaskOptions(TypedDict, total=False):
    """The options of every routed layer's call. `capsjax.route_dense` describes them."""

    mask: Array | None
    parent_mask: Array | None
    pair_mask: Array | None
    return_couplings: bool
    return_all: bool


class CallOptions(MaskOptions, total=False):
    """The call options of a layer that takes a rule."""

    start: Array | None
    key: Array | None


class RoutedLayer(nnx.Module):
    """A kernel `[*window, types, parents, in_columns, out_columns]`, a rule and its parameters."""

    def __init__(
        self,
        types: int,
        parents: int,
        pose_shape: tuple[int, int],
        out_columns: int | None,
        routing: Routing,
        kernel_init: Initializer | None,
        dtype: DTypeLike | None,
        param_dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        check_rule(routing)
        geometry = self._geometry
        rows, columns = per_axis("pose_shape", pose_shape, 2)
        out_columns = columns if out_columns is None else out_columns
        check_count("The number of child types", types)
        check_count("The number of parent types", parents)
        check_count("out_columns", out_columns)
        sizes = layer_shape(geometry, types, parents, (rows, columns), out_columns)
        if kernel_init is None:
            kernel = init_layer(routing, rngs.params(), sizes, geometry)
        else:
            slots = (*geometry.window, 1 if geometry.summed else types)
            kernel = kernel_init(rngs.params(), (*slots, *sizes.kernel[1:]), param_dtype)
        self.kernel = nnx.Param(kernel.astype(param_dtype))
        params = routing.init(rngs.params(), sizes)
        leaves, tree = jax.tree.flatten_with_path(
            dict(params) if isinstance(params, Mapping) else params
        )
        names = tuple(
            jax.tree_util.keystr(x, simple=True, separator=".") or "value" for x, _ in leaves
        )
        self._param_layout = nnx.static((tree, names))
        self.routing_params = nnx.Dict(
            {
                name: nnx.Param(jnp.asarray(x, param_dtype))
                for name, (_, x) in zip(names, leaves, strict=True)
            }
        )
        self.routing = routing
        self.pose_shape = (rows, columns)
        self.dtype = dtype
        self._types = types

    @property
    def params(self) -> PyTree:
        """The rule's parameters, as the pure functions take them."""
        tree, names = self._param_layout
        return jax.tree.unflatten(tree, [self.routing_params[name][...] for name in names])

    @property
    def _geometry(self) -> Geometry:
        return Geometry()

    def _checked(self, capsules: Capsules) -> Capsules:
        check_capsules(capsules, self._geometry.rank, (self._types, *self.pose_shape))
        return capsules


def geometry_of(layer: RoutedLayer) -> Geometry:
    """Which children a layer's parents see."""
    return layer._geometry


class DenseCapsules(RoutedLayer):
    """Capsules that see every child, each child through weights of its own.

    The options not listed are those of `ConvCapsules`.

    Args:
        in_capsules: The children, I. `Capsules.flatten` turns a grid into a list of them.
        out_capsules: The parents, J.

    Examples:
        >>> layer = DenseCapsules(6, 3, pose_shape=(1, 8), out_columns=16, rngs=nnx.Rngs(0))
        >>> layer(Capsules(jnp.ones((6, 1, 8)), jnp.ones(6))).poses.shape
        (3, 1, 16)
    """

    def __init__(
        self,
        in_capsules: int,
        out_capsules: int,
        *,
        pose_shape: tuple[int, int] = (4, 4),
        out_columns: int | None = None,
        routing: Routing = EM,
        kernel_init: Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            in_capsules, out_capsules,
            pose_shape, out_columns, routing, kernel_init, dtype, param_dtype, rngs,
        )  # fmt: skip

    def __call__(self, capsules: Capsules, **options: Unpack[CallOptions]) -> LayerOutput:
        """Route `[..., I]` capsules to `[..., J]` with `capsjax.route_dense`.

        The options are its `mask`, `parent_mask`, `pair_mask`, `start`, `key`, `return_couplings`
        and `return_all`.
        """
        return route_dense(
            self.routing,
            self._checked(capsules),
            self.kernel[...],
            self.params,
            dtype=self.dtype,
            **options,
        )


class ClassCapsules(RoutedLayer):
    """Capsules that see a whole grid of any size, with weights shared over its positions.

    The options not listed are those of `ConvCapsules`.

    Args:
        in_types: The child types, B.
        num_classes: The parents, J.
        grid_rank: The number of grid axes.
        coordinate_addition: Add each child's coordinates to the first entries of the right-hand
            column of its votes. Poses need a row for each grid axis.

    Examples:
        >>> layer = ClassCapsules(2, 10, rngs=nnx.Rngs(0))
        >>> layer(Capsules(jnp.ones((3, 3, 2, 4, 4)), jnp.ones((3, 3, 2)))).activations.shape
        (10,)
    """

    def __init__(
        self,
        in_types: int,
        num_classes: int,
        *,
        grid_rank: int = 2,
        coordinate_addition: bool = True,
        pose_shape: tuple[int, int] = (4, 4),
        out_columns: int | None = None,
        routing: Routing = EM,
        kernel_init: Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        check_count("grid_rank", grid_rank)
        self.grid_rank = grid_rank
        super().__init__(
            in_types, num_classes,
            pose_shape, out_columns, routing, kernel_init, dtype, param_dtype, rngs,
        )  # fmt: skip
        if coordinate_addition and self.pose_shape[0] < grid_rank:
            raise InputError(
                f"Coordinate addition on {grid_rank} grid axes needs poses of as many rows, but "
                f"pose_shape is {pose_shape}. Use more rows or coordinate_addition=False."
            )
        self.coordinate_addition = coordinate_addition

    @property
    def _geometry(self) -> Geometry:
        return Geometry(self.grid_rank)

    def __call__(
        self,
        capsules: Capsules,
        *,
        coordinates: Array | None = None,
        **options: Unpack[CallOptions],
    ) -> LayerOutput:
        """Route `[..., *grid, B]` capsules to `[..., J]` with `capsjax.route_class`.

        The options are its `coordinates`, `mask`, `parent_mask`, `pair_mask`, `start`, `key`,
        `return_couplings` and `return_all`.
        """
        return route_class(
            self.routing,
            self._checked(capsules),
            self.kernel[...],
            self.params,
            grid_rank=self.grid_rank,
            coordinate_addition=self.coordinate_addition,
            coordinates=coordinates,
            dtype=self.dtype,
            **options,
        )
