"""The routed layers. They hold weights and shapes, and know no particular rule."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax._checks import at_least_float32, check_count, check_rank, check_shape, per_axis
from capsjax._kernels import Parents
from capsjax.nn._capsules import Capsules
from capsjax.nn._routing import Fused, LayerShape, Routing
from capsjax.nn._rules import EMRouting
from capsjax.routing._layer import check_children, expand_mask, route_all, route_windows
from capsjax.routing._problem import Children, Request, Rule, Unfused, Weights
from capsjax.routing._votes import Votes
from capsjax.routing._windows import Windows, check_window

Initializer: TypeAlias = Callable[..., Array]
# `Capsules`, or with `return_couplings=True` a pair of them and the couplings.
Output: TypeAlias = Any

_EM = EMRouting()


@dataclasses.dataclass(frozen=True)
class _Checked:
    """Any rule's equations. The activations travel in the place of EM's logits."""

    routing: Routing

    def __call__(self, votes: Votes, params: dict[str, Array]) -> Parents:
        poses, activations, couplings = self.routing.route(votes, params)
        rule = f"from {type(self.routing).__name__}.route"
        check_shape(f"poses {rule}", poses, votes.values.shape[:-1], "positions, parents, dim")
        check_shape(f"activations {rule}", activations, poses.shape[:-1], "positions, parents")
        return Parents(poses, activations, None, couplings)


def _rule_of(routing: Routing, params: dict[str, Array]) -> tuple[Rule, Any]:
    # A subclass keeps the kernel unless it has equations of its own.
    if isinstance(routing, Fused) and type(routing).route is Fused.route:
        return routing._fusable(params)
    reason = f"it does not know the equations of {type(routing).__name__}"
    return Unfused(_Checked(routing), reason), params


@functools.partial(jax.jit, static_argnames=("routing", "request", "grid_rank", "sliding"))
def _apply(
    routing: Routing,
    weights: Weights,
    children: Children,
    request: Request,
    grid_rank: int,
    sliding: tuple[tuple[int, ...], str] | None,
) -> tuple[Capsules, Array | None]:
    poses, activations = map(at_least_float32, children[:2])
    if (mask := children.mask) is not None:  # Before `prepare`, whose gradient a NaN would spoil.
        poses = jnp.where(mask[..., None, None], poses, 0)
        activations = jnp.where(mask, activations, 0)
    children = Children(routing.prepare(poses, activations), activations, mask)
    rule, params = _rule_of(routing, weights.params)
    layer = (rule, weights._replace(params=params), children, request)
    if sliding is None:
        parents = route_all(*layer, grid_rank=grid_rank)
    else:
        parents = route_windows(*layer, strides=sliding[0], padding=sliding[1])
    activations = parents.logits if isinstance(rule, Unfused) else rule.activations(parents)
    shape = (*activations.shape, poses.shape[-2], weights.kernel.shape[-1])
    return Capsules(parents.poses.reshape(shape), activations), parents.couplings


class _Routed(nnx.Module):
    """A kernel `[*slots, parents, in_columns, out_columns]`, a rule and the rule's parameters."""

    def __init__(
        self,
        slots: tuple[int, ...],
        parents: int,
        grid_rank: int,
        pose_shape: tuple[int, int],
        out_columns: int | None,
        routing: Routing,
        kernel_init: Initializer | None,
        dtype: DTypeLike | None,
        param_dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        if not isinstance(routing, Routing):
            raise TypeError(f"routing must be a rule, such as nn.EMRouting(), but is {routing!r}.")
        rows, columns = per_axis("pose_shape", pose_shape, 2)
        out_columns = columns if out_columns is None else out_columns
        check_count("The number of child types", slots[-1])
        check_count("The number of parent types", parents)
        check_count("out_columns", out_columns)
        shape = LayerShape(
            own_weights=math.prod(slots),
            parents=parents,
            rows=rows,
            in_columns=columns,
            out_columns=out_columns,
            shared=len(slots) == 1 and grid_rank > 0,
        )
        kernel_shape = (*slots, parents, columns, out_columns)
        if kernel_init is None:
            kernel = routing.init_kernel(rngs.params(), shape).reshape(kernel_shape)
        else:
            kernel = kernel_init(rngs.params(), kernel_shape, param_dtype)
        self.kernel = nnx.Param(kernel.astype(param_dtype))
        params = routing.init(rngs.params(), shape)
        self.routing_params = nnx.Dict(
            {name: nnx.Param(value.astype(param_dtype)) for name, value in params.items()}
        )
        self.routing = routing
        self.pose_shape = (rows, columns)
        self.grid_rank = grid_rank
        self.dtype = dtype

    def _check(self, capsules: Capsules, mask: Array | None) -> Array | None:
        """Check the input, and return the mask with one flag per capsule."""
        if not isinstance(capsules, Capsules):
            raise TypeError(f"Expected nn.Capsules, but received {type(capsules).__name__}.")
        check_children(*capsules, self.grid_rank, (self.kernel.shape[-4], *self.pose_shape))
        return expand_mask(mask, capsules.activations)

    def _route(
        self,
        capsules: Capsules,
        mask: Array | None,
        return_couplings: bool,
        *,
        sliding: tuple[tuple[int, ...], str] | None = None,
        offsets: Array | None = None,
    ) -> Output:
        params = {name: param[...] for name, param in self.routing_params.items()}
        weights = Weights(self.kernel[...], params, offsets)
        request = Request(self.dtype, couplings=return_couplings)
        parents, couplings = _apply(
            self.routing, weights, Children(*capsules, mask), request, self.grid_rank, sliding
        )
        return parents if couplings is None else (parents, couplings)


class ConvCapsules(_Routed):
    """Capsules that each see a window of the grid below, with weights shared over positions.

    Parents at all positions compete for the children that their windows share.

    Args:
        in_types: The child types, B.
        out_types: The parent types, C.
        kernel_size: The window, with 1 to 3 axes. As in Flax, one integer means one axis.
        strides: One integer, or one per axis.
        padding: `"VALID"` or `"SAME"`. Padding is not a child.
        pose_shape: The rows and columns of a child's pose; `(1, n)` for vectors.
        out_columns: The columns of a parent's pose; by default a child's.
        routing: The rule.
        kernel_init: Replaces the rule's own initialiser.
        dtype: The precision of the votes. Routing statistics and results are float32 or wider.
        param_dtype: The precision of the parameters.
        rngs: The source of random first values.

    Examples:
        >>> layer = ConvCapsules(2, 5, (3, 3), strides=2, rngs=nnx.Rngs(0))
        >>> layer(Capsules(jnp.ones((7, 7, 2, 4, 4)), jnp.ones((7, 7, 2)))).poses.shape
        (3, 3, 5, 4, 4)
    """

    def __init__(
        self,
        in_types: int,
        out_types: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] = 1,
        *,
        padding: Literal["VALID", "SAME"] = "VALID",
        pose_shape: tuple[int, int] = (4, 4),
        out_columns: int | None = None,
        routing: Routing = _EM,
        kernel_init: Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        window = tuple(kernel_size) if isinstance(kernel_size, Sequence) else (kernel_size,)
        check_window(window, padding)
        self.kernel_size = window
        self.strides = per_axis("strides", strides, len(window))
        self.padding = padding
        super().__init__(
            (*window, in_types), out_types, len(window),
            pose_shape, out_columns, routing, kernel_init, dtype, param_dtype, rngs,
        )  # fmt: skip

    def __call__(
        self, capsules: Capsules, *, mask: Array | None = None, return_couplings: bool = False
    ) -> Output:
        """Route `[..., *grid, B]` capsules to `[..., *out, C]`.

        Args:
            capsules: The children.
            mask: `[..., *grid]` or `[..., *grid, B]`, True for a real child.
            return_couplings: Also return the couplings, `[..., *out, *window, B, C]`.
        """
        mask, sliding = self._check(capsules, mask), (self.strides, self.padding)
        return self._route(capsules, mask, return_couplings, sliding=sliding)

    def output_mask(self, mask: Array) -> Array:
        """Turn a mask `[..., *grid]` into the next layer's: the windows with a real child."""
        check_rank("mask", mask, ("grid",) * self.grid_rank)
        lead = mask.ndim - self.grid_rank
        windows = Windows.over(mask.shape[lead:], self.kernel_size, self.strides, self.padding)
        size, strides = (1,) * lead + windows.window, (1,) * lead + windows.strides
        return lax.reduce_window(
            mask.astype(bool), False, lax.bitwise_or, size, strides, self.padding
        )


class DenseCapsules(_Routed):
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
        routing: Routing = _EM,
        kernel_init: Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            (in_capsules,), out_capsules, 0,
            pose_shape, out_columns, routing, kernel_init, dtype, param_dtype, rngs,
        )  # fmt: skip

    def __call__(
        self, capsules: Capsules, *, mask: Array | None = None, return_couplings: bool = False
    ) -> Output:
        """Route `[..., I]` capsules to `[..., J]`.

        Args:
            capsules: The children.
            mask: `[..., I]`, True for a real child.
            return_couplings: Also return the couplings, `[..., I, J]`.
        """
        return self._route(capsules, self._check(capsules, mask), return_couplings)


class ClassCapsules(_Routed):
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
        routing: Routing = _EM,
        kernel_init: Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        check_count("grid_rank", grid_rank)
        super().__init__(
            (in_types,), num_classes, grid_rank,
            pose_shape, out_columns, routing, kernel_init, dtype, param_dtype, rngs,
        )  # fmt: skip
        if coordinate_addition and self.pose_shape[0] < grid_rank:
            raise ValueError(
                f"Coordinate addition on {grid_rank} grid axes needs poses of as many rows, but "
                f"pose_shape is {pose_shape}. Use more rows or coordinate_addition=False."
            )
        self.coordinate_addition = coordinate_addition

    def __call__(
        self,
        capsules: Capsules,
        *,
        mask: Array | None = None,
        coordinates: Array | None = None,
        return_couplings: bool = False,
    ) -> Output:
        """Route `[..., *grid, B]` capsules to `[..., J]`.

        Args:
            capsules: The children.
            mask: `[..., *grid]` or `[..., *grid, B]`, True for a real child.
            coordinates: `[*grid, grid_rank]`; by default the cells' centres, between 0 and 1.
            return_couplings: Also return the couplings, `[..., *grid, B, J]`.
        """
        mask, offsets = self._check(capsules, mask), None
        if self.coordinate_addition:
            grid = capsules.activations.shape[-1 - self.grid_rank : -1]
            if coordinates is None:
                coordinates = jnp.asarray((np.moveaxis(np.indices(grid), 0, -1) + 0.5) / grid)
            check_shape("coordinates", coordinates, (*grid, self.grid_rank), "*grid, grid_rank")
            rows, columns = self.pose_shape[0] - self.grid_rank, self.kernel.shape[-1] - 1
            margins = [(0, 0)] * self.grid_rank + [(0, rows), (columns, 0)]
            offsets = jnp.pad(coordinates[..., None], margins)
        return self._route(capsules, mask, return_couplings, offsets=offsets)
