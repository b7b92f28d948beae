"""The routed layers whose parents see every child, and what all routed layers share."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax._checks import broadcast, check_rank
from capsjax._errors import InputError, check_count, per_axis
from capsjax.nn._capsules import Capsules, OrientedCapsules, gathered, kind_of
from capsjax.routing import (
    RULES,
    Children,
    Geometry,
    LayerShape,
    Request,
    Routing,
    Weights,
    alike_in_all_rows,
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
        self.grid_rank = geometry.rank
        self.dtype = dtype
        self._geometry = nnx.static(geometry)
        self._types = types

    def _children(self, capsules: Any, activations: Array | None, mask: Array | None) -> Children:
        """Check the input, and give the mask one flag per capsule."""
        poses, activations = gathered(capsules, activations)
        check_children(poses, activations, self.grid_rank, (self._types, *self.pose_shape))
        return Children(poses, activations, expand_mask(mask, activations))

    def _route(
        self,
        kind: type[Capsules],
        children: Children,
        couplings: bool,
        parent_mask: Array | None,
        start: Array | None,
        coordinates: Array | None = None,
    ) -> Output:
        tree, names = self._param_layout
        params = jax.tree.unflatten(tree, [self.routing_params[name][...] for name in names])
        if kind is not Capsules:
            if math.prod(self._geometry.window) > 1 or any(x > 1 for x in self._geometry.strides):
                raise InputError(
                    "A window of capsules does not turn with the image. Route oriented capsules "
                    "with ClassCapsules or DenseCapsules, or with a window of one cell."
                )
            params = alike_in_all_rows(self.routing, params, self.pose_shape[0])
        weights = Weights(self.kernel[...], params, coordinates)
        request = Request(self.dtype, couplings=couplings)
        found = apply_rule(
            self.routing, self._geometry, request, weights, children, parent_mask, start
        )
        parents = kind(found.poses, found.activations)
        return (parents, found.couplings) if couplings else parents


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
            Geometry(), in_capsules, out_capsules,
            pose_shape, out_columns, routing, kernel_init, dtype, param_dtype, rngs,
        )  # fmt: skip

    def __call__(
        self,
        capsules: Capsules,
        activations: Array | None = None,
        *,
        mask: Array | None = None,
        parent_mask: Array | None = None,
        start: Array | None = None,
        return_couplings: bool = False,
    ) -> Output:
        """Route `[..., I]` capsules to `[..., J]`.

        Args:
            capsules: The children.
            activations: As in `ConvCapsules`.
            mask: `[..., I]`, True for a real child.
            parent_mask: `[..., J]`, True for a real parent. The others take no share, and are 0.
            start: `[..., J, rows, out_columns]`, the parents' first poses, if the rule iterates.
            return_couplings: Also return the couplings, `[..., I, J]`.
        """
        children = self._children(capsules, activations, mask)
        return self._route(kind_of(capsules), children, return_couplings, parent_mask, start)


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
        parent_mask: Array | None = None,
        start: Array | None = None,
        coordinates: Array | None = None,
        return_couplings: bool = False,
    ) -> Output:
        """Route `[..., *grid, B]` capsules to `[..., J]`.

        Args:
            capsules: The children.
            activations: As in `ConvCapsules`.
            mask: `[..., *grid]` or `[..., *grid, B]`, True for a real child.
            parent_mask: `[..., J]`, True for a real parent. The others take no share, and are 0.
            start: `[..., J, rows, out_columns]`, the parents' first poses, if the rule iterates.
            coordinates: `[*grid, axes]`, or `[..., *grid, axes]` for each example, with no more
                axes than a pose has rows. By default, the cells' centres, between 0 and 1.
            return_couplings: Also return the couplings, `[..., *grid, B, J]`.
        """
        children = self._children(capsules, activations, mask)
        if isinstance(capsules, OrientedCapsules):  # Their poses hold their positions.
            if coordinates is not None:
                raise InputError("Oriented capsules take no coordinates, which would not turn.")
            return self._route(kind_of(capsules), children, return_couplings, parent_mask, start)
        if not self.coordinate_addition:
            if coordinates is not None:
                warnings.warn(
                    "With coordinate_addition=False, coordinates are unused.", stacklevel=2
                )
            return self._route(kind_of(capsules), children, return_couplings, parent_mask, start)
        column = self._column_of(coordinates, children.activations.shape[:-1])
        if column.ndim == self.grid_rank + 1:
            return self._route(
                kind_of(capsules), children, return_couplings, parent_mask, start, column
            )
        per_child = jnp.broadcast_to(column[..., None, :], children.poses.shape[:-1])
        children = children._replace(coordinates=per_child)
        return self._route(kind_of(capsules), children, return_couplings, parent_mask, start)

    def _column_of(self, coordinates: Any, cells: tuple[int, ...]) -> Array:
        """Check the coordinates, and give them an entry for each row of a pose."""
        lead, grid, rows = cells[: -self.grid_rank], cells[-self.grid_rank :], self.pose_shape[0]
        if coordinates is None:
            coordinates = (np.moveaxis(np.indices(grid), 0, -1) + 0.5) / grid
        coordinates = jnp.asarray(coordinates)
        check_rank("coordinates", coordinates, (*["grid"] * self.grid_rank, "axes"))
        axes = coordinates.shape[-1]
        if axes > rows:
            raise InputError(f"The coordinates have {axes} axes, but a pose has only {rows} rows.")
        lead = () if coordinates.ndim == self.grid_rank + 1 else lead
        coordinates = broadcast("coordinates", coordinates, lead, (*grid, axes), "*grid, axes")
        return jnp.pad(coordinates, [(0, 0)] * (coordinates.ndim - 1) + [(0, rows - axes)])
