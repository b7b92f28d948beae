"""The routed layers as pure functions of a rule, capsules and weights."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, PyTree

from capsjax._checks import broadcast, check_rank, check_shape
from capsjax._core import Geometry, Padding, RoutingInputs, Weights
from capsjax._errors import InputError, check_count
from capsjax._layers._capsules import Capsules, check_capsules
from capsjax._layers._layer import route_layer
from capsjax.routing import PAPER_FLOOR, EMResult, EMRouting, Routing, check_rule, em_params


def route_dense(
    rule: Routing,
    capsules: Capsules,
    kernel: Array,
    params: PyTree = None,
    *,
    mask: Array | None = None,
    parent_mask: Array | None = None,
    pair_mask: Array | None = None,
    start: Array | None = None,
    key: Array | None = None,
    dtype: DTypeLike | None = None,
    return_couplings: bool = False,
    return_all: bool = False,
) -> Any:
    """Route `[..., I]` capsules to `[..., J]`, each child through weights of its own.

    A vote is `pose @ kernel`. The votes are made a few examples at a time, or not at all. Masks
    are booleans or integers 0 and 1. They and `start` may leave out leading axes.

    Args:
        rule: Such as `EMRouting()`.
        capsules: Poses `[..., I, P, Q]` and their activations.
        kernel: `[I, J, Q, R]`.
        params: The rule's parameters, like those of `rule.init`. The default is as in `route`.
        mask: `[..., I]`, True for a real child. It applies together with the capsules' own.
        parent_mask: `[..., J]`, True for a real parent. The others take no share, and come out as
            zeros, and masked.
        pair_mask: `[..., I, J]`, True where a child may vote for a parent.
        start: `[..., J, P, R]`, the parents' first poses, if the rule iterates.
        key: A random key, for a rule that draws numbers. Each example gets one of its own.
        dtype: The precision of the votes and of the parents' poses. Routing statistics and
            activations are float32 or wider.
        return_couplings: Also return the couplings, `[..., I, J]`.
        return_all: Also return a dictionary of the `"couplings"` and the rule's extras, such as
            EM's `"logits"`, `[..., J]`, and `"variances"`, `[..., J, P * R]`.

    Returns:
        The parents' `Capsules`, with poses `[..., J, P, R]`.

    Examples:
        >>> children = Capsules(jnp.ones((6, 1, 8)), jnp.ones(6))
        >>> route_dense(EMRouting(), children, jnp.ones((6, 3, 8, 16))).poses.shape
        (3, 1, 16)
    """
    _check(rule, capsules, kernel, Geometry())
    given = RoutingInputs(
        mask=mask, parent_mask=parent_mask, pair_mask=pair_mask, start=start, key=key
    )
    return route_layer(
        rule,
        Geometry(),
        capsules,
        Weights(params, kernel),
        given,
        dtype=dtype,
        return_couplings=return_couplings,
        return_all=return_all,
    )


def route_conv(
    rule: Routing,
    capsules: Capsules,
    kernel: Array,
    params: PyTree = None,
    *,
    strides: int | Sequence[int] = 1,
    padding: Padding = "VALID",
    kernel_dilation: int | Sequence[int] = 1,
    transposed: bool = False,
    sum_window: bool = False,
    compete: bool | None = None,
    mask: Array | None = None,
    parent_mask: Array | None = None,
    pair_mask: Array | None = None,
    start: Array | None = None,
    key: Array | None = None,
    dtype: DTypeLike | None = None,
    return_couplings: bool = False,
    return_all: bool = False,
) -> Any:
    """Route `[..., *grid, B]` capsules to `[..., *out, C]`, through a window that slides.

    The options not listed are those of `route_dense`.

    Args:
        capsules: Poses `[..., *grid, B, P, Q]` and their activations, on 1 to 3 grid axes.
        kernel: `[*window, B, C, Q, R]`; with `sum_window`, `[*window, 1, C, Q, R]`.
        strides: One integer, or one per axis.
        padding: `"VALID"`, `"SAME"`, one number, a number or a pair for each axis, or on one axis
            `"CAUSAL"`. Padding is not a child.
        kernel_dilation: The step between the cells of a window; one integer, or one per axis.
        transposed: Spread the children out by the strides, as `nnx.ConvTranspose` does, and move
            the window one cell at a time. The gaps between children are not children.
        sum_window: Vote as SegCaps does. All child types share one kernel, and each type casts
            one vote: the sum over its window. It is far cheaper.
        compete: By default a child's couplings sum to 1 over all the windows that hold it. With
            False each window is routed alone, as in most other code. Summed windows always are.
            So are causal ones, or later children would reach earlier parents.
        mask: `[..., *grid, B]`, with every leading axis, or `[..., *grid]`. True for a real child.
        parent_mask: `[..., C]`, True for a real parent type.
        pair_mask: Of the couplings' shape, or its last axes: `[B, C]` says which types may vote
            for which.
        start: `[..., *out, C, P, R]`.
        return_couplings: Also return the couplings, `[..., *out, *window, B, C]`; with
            `sum_window`, `[..., *out, B, C]`.

    Returns:
        The parents' `Capsules`. If the children have a mask, a window with no real child is masked.

    Examples:
        >>> children = Capsules(jnp.ones((7, 7, 2, 4, 4)), jnp.ones((7, 7, 2)))
        >>> route_conv(EMRouting(), children, jnp.ones((3, 3, 2, 5, 4, 4)), strides=2).poses.shape
        (3, 3, 5, 4, 4)
    """
    geometry = Geometry.sliding(
        _window_of(kernel),
        strides,
        padding,
        kernel_dilation,
        transposed=transposed,
        summed=sum_window,
        compete=compete,
    )
    _check(rule, capsules, kernel, geometry)
    given = RoutingInputs(
        mask=mask, parent_mask=parent_mask, pair_mask=pair_mask, start=start, key=key
    )
    return route_layer(
        rule,
        geometry,
        capsules,
        Weights(params, kernel),
        given,
        dtype=dtype,
        return_couplings=return_couplings,
        return_all=return_all,
    )


def route_class(
    rule: Routing,
    capsules: Capsules,
    kernel: Array,
    params: PyTree = None,
    *,
    grid_rank: int = 2,
    coordinate_addition: bool = True,
    coordinates: Array | None = None,
    mask: Array | None = None,
    parent_mask: Array | None = None,
    pair_mask: Array | None = None,
    start: Array | None = None,
    key: Array | None = None,
    dtype: DTypeLike | None = None,
    return_couplings: bool = False,
    return_all: bool = False,
) -> Any:
    """Route a whole grid `[..., *grid, B]` to `[..., J]`, with weights shared over its positions.

    The options not listed are those of `route_dense`.

    Args:
        capsules: Poses `[..., *grid, B, P, Q]` and their activations.
        kernel: `[B, J, Q, R]`.
        grid_rank: The number of grid axes.
        coordinate_addition: Add each child's coordinates to the first entries of the right-hand
            column of its votes. Oriented capsules get none, since their poses hold their positions.
        coordinates: `[*grid, axes]`, or `[..., *grid, axes]` for each example, with no more axes
            than a pose has rows. By default, the cells' centres, between 0 and 1.
        mask: `[..., *grid, B]`, with every leading axis, or `[..., *grid]`. True for a real child.
        pair_mask: `[..., *grid, B, J]`, or its last axes.
        return_couplings: Also return the couplings, `[..., *grid, B, J]`.

    Returns:
        The parents' `Capsules`.

    Examples:
        >>> children = Capsules(jnp.ones((3, 3, 2, 4, 4)), jnp.ones((3, 3, 2)))
        >>> route_class(EMRouting(), children, jnp.ones((2, 10, 4, 4))).activations.shape
        (10,)
    """
    check_count("grid_rank", grid_rank)
    geometry = Geometry(grid_rank)
    _check(rule, capsules, kernel, geometry)
    weights = Weights(params, kernel)
    given = RoutingInputs(
        mask=mask, parent_mask=parent_mask, pair_mask=pair_mask, start=start, key=key
    )
    if coordinates is not None and capsules.symmetry:
        raise InputError("Oriented capsules take no coordinates, which would not turn.")
    if coordinates is not None and not coordinate_addition:
        warnings.warn("With coordinate_addition=False, coordinates are unused.", stacklevel=2)
    if coordinate_addition and not capsules.symmetry:
        column = _column_of(coordinates, capsules, grid_rank)
        if column.ndim == grid_rank + 1:
            weights = weights._replace(coordinates=column)
        else:
            per_child = jnp.broadcast_to(column[..., None, :], capsules.poses.shape[:-1])
            given = given._replace(coordinates=per_child)
    return route_layer(
        rule,
        geometry,
        capsules,
        weights,
        given,
        dtype=dtype,
        return_couplings=return_couplings,
        return_all=return_all,
    )


@functools.partial(
    jax.jit,
    static_argnames=(
        "strides",
        "padding",
        "kernel_dilation",
        "compete",
        "iterations",
        "normalize",
        "damped",
        "stop_gradient",
    ),
)
def conv_em_routing(
    poses: Array,
    activations: Array,
    kernel: Array,
    beta_u: Array,
    beta_a: Array,
    *,
    strides: int | tuple[int, ...] = 1,
    padding: Padding = "VALID",
    kernel_dilation: int | tuple[int, ...] = 1,
    compete: bool | None = None,
    iterations: int = 3,
    inverse_temperature: ArrayLike | Sequence[float] | None = None,
    variance_floor: ArrayLike = PAPER_FLOOR,
    normalize: bool = False,
    damped: bool | None = None,
    mask: Array | None = None,
    parent_mask: Array | None = None,
    pair_mask: Array | None = None,
    start: Array | None = None,
    stop_gradient: bool = False,
) -> EMResult:
    """`route_conv` with `EMRouting.paper()`, on plain arrays.

    The options are those of `route_conv`, with tuples and not lists, and of `em_routing`. The
    default lambda is divided by D and by the mass that uniform couplings would give each parent.

    Args:
        poses: `[..., *grid, B, P, Q]`, for B child types.
        activations: `[..., *grid, B]`.
        kernel: `[*window, B, C, Q, R]`, for C parent types.
        beta_u: `[C]`.
        beta_a: `[C]`.

    Returns:
        Poses and variances `[..., *out, C, P, R]`, activations and logits `[..., *out, C]`, and
        couplings `[..., *out, *window, B, C]`.

    Examples:
        >>> poses, activations = jnp.ones((7, 7, 2, 4, 4)), jnp.ones((7, 7, 2))
        >>> kernel, beta = jnp.ones((3, 3, 2, 5, 4, 4)), jnp.zeros(5)
        >>> conv_em_routing(poses, activations, kernel, beta, beta, strides=2).poses.shape
        (3, 3, 5, 4, 4)

    References:
        Hinton, Sabour and Frosst 2018, Matrix Capsules with EM Routing.
    """
    rule = EMRouting(
        iterations=iterations, normalize=normalize, damped=damped, stop_gradient=stop_gradient
    )
    window = _window_of(kernel)
    geometry = Geometry.sliding(window, strides, padding, kernel_dilation, compete=compete)
    capsules = Capsules(poses, activations)
    _check(rule, capsules, kernel, geometry)
    parents, found = route_layer(
        rule,
        geometry,
        capsules,
        Weights({"beta_u": beta_u, "beta_a": beta_a}, kernel),
        RoutingInputs(mask=mask, parent_mask=parent_mask, pair_mask=pair_mask, start=start),
        return_all=True,
        constants=em_params(kernel.shape[-3], beta_u, beta_a, inverse_temperature, variance_floor),
    )
    found["variances"] = found["variances"].reshape(parents.poses.shape)
    return EMResult(parents.poses, parents.activations, **found)


def _window_of(kernel: Array) -> tuple[int, ...]:
    if not 5 <= kernel.ndim <= 7:
        raise InputError(
            "Expected a kernel of shape [*window, child types, parent types, Q, R] with a window "
            f"of 1 to 3 axes, but received {kernel.shape}."
        )
    return kernel.shape[:-4]


def _check(rule: Routing, capsules: Capsules, kernel: Array, geometry: Geometry) -> None:
    check_rule(rule)
    check_rank("kernel", kernel, ("child types", "parents", "Q", "R"))
    types, parents, columns, out_columns = kernel.shape[-4:]
    expected = (*geometry.window, 1 if geometry.summed else types, parents, columns, out_columns)
    axes = f"{'*window, ' if geometry.window else ''}{'1' if geometry.summed else 'child types'}"
    check_shape("kernel", kernel, expected, f"{axes}, parents, Q, R")
    check_capsules(capsules, geometry.rank, (None if geometry.summed else types, None, columns))


def _column_of(coordinates: ArrayLike | None, capsules: Capsules, grid_rank: int) -> Array:
    """Check the coordinates, and give them an entry for each row of a pose."""
    *cells, _, rows, _ = capsules.poses.shape
    lead, grid = cells[:-grid_rank], cells[-grid_rank:]
    if coordinates is None:
        coordinates = (np.moveaxis(np.indices(grid), 0, -1) + 0.5) / grid
    coordinates = jnp.asarray(coordinates)
    check_rank("coordinates", coordinates, (*["grid"] * grid_rank, "axes"))
    axes = coordinates.shape[-1]
    if axes > rows:
        raise InputError(
            f"The coordinates have {axes} axes, but a pose has only {rows} rows. Use more rows or "
            "coordinate_addition=False."
        )
    lead = [] if coordinates.ndim == grid_rank + 1 else lead
    coordinates = broadcast("coordinates", coordinates, lead, (*grid, axes), "*grid, axes")
    return jnp.pad(coordinates, [(0, 0)] * (coordinates.ndim - 1) + [(0, rows - axes)])
