"""`Capsules`, and the operations on them that have no weights."""

import dataclasses
import json
import math
import typing
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._checks import as_mask, broadcast_mask, check_rank, check_shape
from capsjax._core import Geometry, patches, zero_unless
from capsjax._errors import InputError, check_count

Symmetry = Literal["turns", "turns and mirrors", "rotations"]


@dataclasses.dataclass(frozen=True, eq=False)
class Capsules:
    """Capsules on a grid, or on none. A vector capsule is a pose with one row.

    It is a pytree, and unpacks into two: `poses, activations = capsules`. Every layer applies the
    mask and the symmetry, and passes them on.

    Attributes:
        poses: `[..., *grid, types, rows, columns]`.
        activations: `[..., *grid, types]`.
        mask: True for a real capsule, with the shape of the activations; or on a grid
            `[..., *grid]`, for all of a cell's types. None if all are real.
        symmetry: `"turns"` if the poses have a row for each orientation, as those of
            `nn.OrientedPrimaryCapsules` do, or `"turns and mirrors"`. `"rotations"` if they have
            three rows that turn in space and a fourth that does not, as those of
            `nn.PointCapsules` do. Otherwise None.
    """

    poses: Array
    activations: Array
    mask: Array | None = None
    symmetry: Symmetry | None = None

    def __post_init__(self) -> None:
        if self.symmetry not in (None, *typing.get_args(Symmetry)):
            raise InputError(
                f"Expected symmetry to be None or one of {typing.get_args(Symmetry)}, but received "
                f"{self.symmetry!r}."
            )

    def __iter__(self) -> Iterator[Array]:
        return iter((self.poses, self.activations))

    def replace(self, **changes: Any) -> Self:
        """A copy with some attributes changed."""
        return dataclasses.replace(self, **changes)

    def flatten(self, grid_rank: int = 2) -> "Capsules":
        """Merge the grid's axes into the types, as `DenseCapsules` needs them.

        Examples:
            >>> Capsules(jnp.ones((5, 6, 6, 2, 1, 8)), jnp.ones((5, 6, 6, 2))).flatten().poses.shape
            (5, 72, 1, 8)
        """
        check_count("grid_rank", grid_rank, 0)
        check_capsules(self, grid_rank)
        if not grid_rank:
            return self
        in_space = self.symmetry == "rotations"  # No rotation changes the order of the centres.
        if self.symmetry and not in_space:
            warnings.warn(
                "Flattened capsules no longer turn with the image, since each cell then gets "
                "weights of its own. Route the grid with ClassCapsules first.",
                stacklevel=2,
            )
        shape = self.activations.shape
        shape = (*shape[: -1 - grid_rank], math.prod(shape[-1 - grid_rank :]))
        mask = mask_of(self, grid_rank)
        return Capsules(
            self.poses.reshape(*shape, *self.poses.shape[-2:]),
            self.activations.reshape(shape),
            None if mask is None else mask.reshape(shape),
            self.symmetry if in_space else None,
        )


def _with_keys(capsules: Capsules) -> tuple[list[tuple[Any, Any]], Symmetry | None]:
    names = ["poses", "activations"] if capsules.mask is None else ["poses", "activations", "mask"]
    arrays = [(jax.tree_util.GetAttrKey(name), getattr(capsules, name)) for name in names]
    return arrays, capsules.symmetry


def _from_arrays(symmetry: Symmetry | None, arrays: Iterable[Array]) -> Capsules:
    poses, activations, *mask = arrays
    return Capsules(poses, activations, mask[0] if mask else None, symmetry)


def _stored_symmetry(content: bytes) -> Symmetry | None:
    """An export of a release without symmetries holds the fields' names in its place."""
    value: Any = json.loads(content)
    return None if isinstance(value, list) else value


jax.tree_util.register_pytree_with_keys(Capsules, _with_keys, _from_arrays)
jax.export.register_pytree_node_serialization(
    Capsules,
    serialized_name="capsjax.Capsules",
    serialize_auxdata=lambda symmetry: json.dumps(symmetry).encode(),
    deserialize_auxdata=_stored_symmetry,
)


def check_capsules(
    capsules: Capsules, grid_rank: int, sizes: Sequence[int | None] = (None,) * 3
) -> None:
    """Check a layer's input; `sizes` are the types, rows and columns, where they are fixed."""
    if not isinstance(capsules, Capsules):
        raise TypeError(f"Expected Capsules, but received {type(capsules).__name__}.")
    poses, activations = capsules
    axes = (*["grid"] * grid_rank, "types", "rows", "columns")
    check_rank("poses", poses, axes)
    last = (fixed or size for fixed, size in zip(sizes, poses.shape[-3:], strict=True))
    check_shape("poses", poses, (*poses.shape[:-3], *last), ", ".join(("...", *axes)))
    check_shape("activations", activations, poses.shape[:-2], ", ".join(("...", *axes[:-2])))


def mask_of(capsules: Capsules, grid_rank: int, mask: Array | None = None) -> Array | None:
    """One flag per capsule, from the mask that the capsules carry and from another.

    Only its rank says what a mask's axes are, so no size can change its meaning.
    """
    shape = capsules.activations.shape
    lead, grid = shape[: -1 - grid_rank], shape[-1 - grid_rank : -1]

    def per_capsule(mask: Array) -> Array:
        if not grid or jnp.ndim(mask) >= len(shape):
            return broadcast_mask("mask", mask, lead, (*grid, shape[-1]), "*grid, types")
        cells = broadcast_mask("mask", mask, lead, grid, "*grid")
        return jnp.broadcast_to(cells[..., None], shape)

    if capsules.mask is None:
        return None if mask is None else per_capsule(mask)
    if not grid:  # With fewer axes it would be one flag per cell to `concatenate`.
        check_shape("the capsules' mask", jnp.asarray(capsules.mask), shape, "..., types")
    carried = per_capsule(capsules.mask)
    return carried if mask is None else carried & per_capsule(mask)


def _carried_mask(capsules: Capsules) -> Array:
    """One flag per capsule, where the rank of the grid is not known."""
    shape = capsules.activations.shape
    if capsules.mask is None:
        return jnp.ones_like(capsules.activations, bool)
    mask = as_mask("mask", capsules.mask)
    return jnp.broadcast_to(mask if mask.ndim >= len(shape) else mask[..., None], shape)


def output_mask(geometry: Geometry, mask: Array) -> Array:
    """Turn a mask `[..., *grid]` into that of the windows with a real cell."""
    mask = as_mask("mask", mask)
    check_rank("mask", mask, ("grid",) * geometry.rank)
    lead = mask.shape[: -geometry.rank]
    geometry = geometry.over(mask.shape[-geometry.rank :])
    cells = mask.reshape(*lead, math.prod(geometry.grid), 1)
    return patches(cells, geometry).any(-1).reshape(*lead, *geometry.out)


def _common_symmetry(capsules: Sequence[Capsules]) -> Symmetry | None:
    symmetries = {x.symmetry for x in capsules}
    if len(symmetries) > 1:
        raise InputError(
            f"Expected capsules of one symmetry, but received {[x.symmetry for x in capsules]}. "
            "Give them the same with replace(symmetry=...)."
        )
    return symmetries.pop()


def concatenate(capsules: Sequence[Capsules]) -> Capsules:
    """Join capsules that have the same grid, pose shape and symmetry along their types.

    Examples:
        >>> some = Capsules(jnp.ones((6, 6, 2, 1, 8)), jnp.ones((6, 6, 2)))
        >>> concatenate([some, some]).poses.shape
        (6, 6, 4, 1, 8)
    """
    first = capsules[0].poses.shape
    for each in capsules:
        check_capsules(each, 0)
        expected = (*first[:-3], each.poses.shape[-3], *first[-2:])
        check_shape("poses", each.poses, expected, "..., *grid, types, rows, columns")
    is_masked = any(x.mask is not None for x in capsules)
    return Capsules(
        jnp.concatenate([x.poses for x in capsules], -3),
        jnp.concatenate([x.activations for x in capsules], -1),
        jnp.concatenate([_carried_mask(x) for x in capsules], -1) if is_masked else None,
        _common_symmetry(capsules),
    )


def add_skip(capsules: Capsules, skip: Capsules) -> Capsules:
    """Add a skip connection: the poses are summed, and the activations averaged.

    A capsule is real if it is so in both. The rules that need lengths below 1 scale each pose to
    its activation before it votes, so no second squash is needed.

    Examples:
        >>> some = Capsules(jnp.ones((2, 1, 1)), jnp.array([0.25, 0.5]))
        >>> [x.ravel().tolist() for x in add_skip(some, some)]
        [[2.0, 2.0], [0.25, 0.5]]
    """
    check_shape("the skip's poses", skip.poses, capsules.poses.shape, "..., types, rows, columns")
    is_masked = capsules.mask is not None or skip.mask is not None
    return Capsules(
        capsules.poses + skip.poses,
        (capsules.activations + skip.activations) / 2,
        _carried_mask(capsules) & _carried_mask(skip) if is_masked else None,
        _common_symmetry([capsules, skip]),
    )


def max_pool(capsules: Capsules, *, grid_rank: int = 2, mask: Array | None = None) -> Capsules:
    """Keep, of each type, the capsule with the highest activation on the grid.

    Args:
        capsules: Poses `[..., *grid, types, rows, columns]` and their activations.
        grid_rank: The number of grid axes.
        mask: `[..., *grid]` or `[..., *grid, types]`, True for a real capsule. A type with none
            comes out as zeros, and masked.

    Returns:
        Poses `[..., types, rows, columns]` and their activations.

    Examples:
        >>> row = Capsules(jnp.arange(3.0).reshape(3, 1, 1, 1), jnp.array([[0.1], [0.9], [0.3]]))
        >>> max_pool(row, grid_rank=1).poses.tolist()
        [[[1.0]]]
    """
    check_count("grid_rank", grid_rank)
    check_capsules(capsules, grid_rank)
    mask = mask_of(capsules, grid_rank, mask)
    poses, activations = zero_unless(mask, tuple(capsules))
    scores = activations if mask is None else jnp.where(mask, activations, -jnp.inf)
    *batch, types = activations.shape[: -1 - grid_rank] + activations.shape[-1:]
    cells = (*batch, math.prod(activations.shape[len(batch) : -1]), types)
    best = scores.reshape(cells).argmax(-2, keepdims=True)
    poses = jnp.take_along_axis(poses.reshape(*cells, *poses.shape[-2:]), best[..., None, None], -4)
    activations = jnp.take_along_axis(activations.reshape(cells), best, -2)
    mask = None if mask is None else mask.reshape(cells).any(-2)
    return Capsules(poses.squeeze(-4), activations.squeeze(-2), mask, capsules.symmetry)
