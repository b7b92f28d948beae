"""The routed layers whose parents see every child, and what all routed layers share."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax._checks import InputError, check_count, check_shape, per_axis
from capsjax.nn._capsules import Capsules, gathered
from capsjax.routing import (
    RULES,
    Children,
    Geometry,
    LayerShape,
    Request,
    Routing,
    Weights,
    apply_rule,
    check_children,
    check_rule,
    expand_mask,
    init_layer,
)

Initializer: TypeAlias = Callable[..., Array]
# `Capsules`, or with `return_couplings=True` a pair of them and the couplings.
Output: TypeAlias = Any

EM: Routing = RULES["em"]()


class RoutedLayer(nnx.Module):
    """A kernel `[*window, types, parents, in_columns, out_columns]`, a rule and its parameters."""

    def __init__(
        self,
        geometry: Geometry,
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
        rows, columns = per_axis("pose_shape", pose_shape, 2)
        out_columns = columns if out_columns is None else out_columns
        check_count("The number of child types", types)
        check_count("The number of parent types", parents)
        check_count("out_columns", out_columns)
        window = geometry.window
        sizes = LayerShape(
            own_weights=types * (1 if geometry.summed else math.prod(window)),
            parents=parents,
            rows=rows,
            in_columns=columns,
            out_columns=out_columns,
            shared=geometry.is_shared,
        )
        if kernel_init is None:
            kernel = init_layer(routing, rngs.params(), sizes, geometry)
        else:
            slots = (*window, 1 if geometry.summed else types)
            kernel = kernel_init(rngs.params(), (*slots, *sizes.kernel[1:]), param_dtype)
        self.kernel = nnx.Param(kernel.astype(param_dtype))
        params = routing.init(rngs.params(), sizes)
        self.routing_params = nnx.Dict(
            {name: nnx.Param(value.astype(param_dtype)) for name, value in params.items()}
        )
        self.routing = routing
        self.pose_shape = (rows, columns)
        self.grid_rank = geometry.rank
        self.dtype = dtype
        self._geometry, self._types = nnx.static(geometry), types

    def _children(self, capsules: Any, activations: Array | None, mask: Array | None) -> Children:
        """Check the input, and give the mask one flag per capsule."""
        poses, activations = gathered(capsules, activations)
        check_children(poses, activations, self.grid_rank, (self._types, *self.pose_shape))
        return Children(poses, activations, expand_mask(mask, activations))

    def _route(
        self, children: Children, couplings: bool, coordinates: Array | None = None
    ) -> Output:
        params = {name: param[...] for name, param in self.routing_params.items()}
        weights = Weights(self.kernel[...], params, coordinates)
        request = Request(self.dtype, couplings=couplings)
        *parents, found = apply_rule(self.routing, self._geometry, request, weights, children)
        return (Capsules(*parents), found) if couplings else Capsules(*parents)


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
            Geometry(), in_capsules, out_capsules,
            pose_shape, out_columns, routing, kernel_init, dtype, param_dtype, rngs,
        )  # fmt: skip

    def __call__(
        self,
        capsules: Capsules,
        activations: Array | None = None,
        *,
        mask: Array | None = None,
        return_couplings: bool = False,
    ) -> Output:
        """Route `[..., I]` capsules to `[..., J]`.

        Args:
            capsules: The children.
            activations: As in `ConvCapsules`.
            mask: `[..., I]`, True for a real child.
            return_couplings: Also return the couplings, `[..., I, J]`.
        """
        return self._route(self._children(capsules, activations, mask), return_couplings)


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
        super().__init__(
            Geometry(grid_rank), in_types, num_classes,
            pose_shape, out_columns, routing, kernel_init, dtype, param_dtype, rngs,
        )  # fmt: skip
        if coordinate_addition and self.pose_shape[0] < grid_rank:
            raise InputError(
                f"Coordinate addition on {grid_rank} grid axes needs poses of as many rows, but "
                f"pose_shape is {pose_shape}. Use more rows or coordinate_addition=False."
            )
        self.coordinate_addition = coordinate_addition

    def __call__(
        self,
        capsules: Capsules,
        activations: Array | None = None,
        *,
        mask: Array | None = None,
        coordinates: Array | None = None,
        return_couplings: bool = False,
    ) -> Output:
        """Route `[..., *grid, B]` capsules to `[..., J]`.

        Args:
            capsules: The children.
            activations: As in `ConvCapsules`.
            mask: `[..., *grid]` or `[..., *grid, B]`, True for a real child.
            coordinates: `[*grid, grid_rank]`; by default the cells' centres, between 0 and 1.
            return_couplings: Also return the couplings, `[..., *grid, B, J]`.
        """
        children = self._children(capsules, activations, mask)
        if not self.coordinate_addition:
            return self._route(children, return_couplings)
        grid = children.activations.shape[-1 - self.grid_rank : -1]
        if coordinates is None:
            coordinates = jnp.asarray((np.moveaxis(np.indices(grid), 0, -1) + 0.5) / grid)
        check_shape("coordinates", coordinates, (*grid, self.grid_rank), "*grid, grid_rank")
        other_rows = [(0, 0)] * self.grid_rank + [(0, self.pose_shape[0] - self.grid_rank)]
        return self._route(children, return_couplings, jnp.pad(coordinates, other_rows))
