"""What one layer passes to the next, and the operations on it that have no weights."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._checks import check_shape
from capsjax._errors import check_count
from capsjax.routing import check_children, expand_mask


class Capsules(NamedTuple):
    """Capsules on a grid, or on none. A vector capsule is a pose with one row.

    Attributes:
        poses: `[..., *grid, types, rows, columns]`.
        activations: `[..., *grid, types]`.
    """

    poses: Array
    activations: Array

    def flatten(self, grid_rank: int = 2) -> "Capsules":
        """Merge the grid's axes into the types, as `DenseCapsules` needs them.

        Examples:
            >>> Capsules(jnp.ones((5, 6, 6, 2, 1, 8)), jnp.ones((5, 6, 6, 2))).flatten().poses.shape
            (5, 72, 1, 8)
        """
        check_count("grid_rank", grid_rank, 0)
        check_children(self.poses, self.activations, grid_rank)
        shape = self.activations.shape
        shape = (*shape[: -1 - grid_rank], math.prod(shape[-1 - grid_rank :]))
        poses = self.poses.reshape(*shape, *self.poses.shape[-2:])
        return Capsules(poses, self.activations.reshape(shape))


class OrientedCapsules(Capsules):
    """Capsules whose poses have a row for each orientation. The layers above keep them so."""

    def flatten(self, grid_rank: int = 2) -> Capsules:
        if grid_rank:
            warnings.warn(
                "Flattened capsules no longer turn with the image, since each cell then gets "
                "weights of its own. Route the grid with ClassCapsules first.",
                stacklevel=2,
            )
        return super().flatten(grid_rank) if grid_rank else self


class MirroredCapsules(OrientedCapsules):
    """The same, with as many rows again for the mirror images."""


def kind_of(capsules: Any) -> type[Capsules]:
    """The class that a layer's output keeps."""
    return type(capsules) if isinstance(capsules, OrientedCapsules) else Capsules


for _kind in (Capsules, OrientedCapsules, MirroredCapsules):
    jax.export.register_namedtuple_serialization(_kind, serialized_name=f"capsjax.{_kind.__name__}")


def gathered(capsules: Any, activations: Any) -> Capsules:
    """A layer's input, which `nnx.Sequential` spreads over two arguments."""
    if isinstance(capsules, Capsules) == (activations is not None):
        raise TypeError(
            f"Expected nn.Capsules, with any options by keyword, but received "
            f"{type(capsules).__name__}{'' if activations is None else ' and a second argument'}."
        )
    return capsules if activations is None else Capsules(capsules, activations)


def concatenate(capsules: Sequence[Capsules]) -> Capsules:
    """Join capsules that have the same grid and pose shape along their types.

    Examples:
        >>> some = Capsules(jnp.ones((6, 6, 2, 1, 8)), jnp.ones((6, 6, 2)))
        >>> concatenate([some, some]).poses.shape
        (6, 6, 4, 1, 8)
    """
    first = capsules[0].poses.shape
    for poses, activations in capsules:
        check_children(poses, activations, 0)
        expected = (*first[:-3], poses.shape[-3], *first[-2:])
        check_shape("poses", poses, expected, "..., *grid, types, rows, columns")
    return kind_of(capsules[0])(
        jnp.concatenate([x.poses for x in capsules], -3),
        jnp.concatenate([x.activations for x in capsules], -1),
    )


def add_skip(capsules: Capsules, skip: Capsules) -> Capsules:
    """Add a skip connection: the poses are summed, and the activations averaged.

    The rules that need lengths below 1 scale each pose to its activation before it votes, so no
    second squash is needed.

    Examples:
        >>> some = Capsules(jnp.ones((2, 1, 1)), jnp.array([0.25, 0.5]))
        >>> [x.ravel().tolist() for x in add_skip(some, some)]
        [[2.0, 2.0], [0.25, 0.5]]
    """
    check_shape("the skip's poses", skip.poses, capsules.poses.shape, "..., types, rows, columns")
    return kind_of(capsules)(
        capsules.poses + skip.poses, (capsules.activations + skip.activations) / 2
    )


def max_pool(
    capsules: Capsules,
    activations: Array | None = None,
    *,
    grid_rank: int = 2,
    mask: Array | None = None,
) -> Capsules:
    """Keep, of each type, the capsule with the highest activation on the grid.

    Args:
        capsules: Poses `[..., *grid, types, rows, columns]` and their activations.
        activations: As in `ConvCapsules`.
        grid_rank: The number of grid axes.
        mask: `[..., *grid]` or `[..., *grid, types]`, True for a real capsule. A type with none
            comes out as zeros.

    Returns:
        Poses `[..., types, rows, columns]` and their activations.

    Examples:
        >>> row = Capsules(jnp.arange(3.0).reshape(3, 1, 1, 1), jnp.array([[0.1], [0.9], [0.3]]))
        >>> max_pool(row, grid_rank=1).poses.tolist()
        [[[1.0]]]
    """
    check_count("grid_rank", grid_rank)
    poses, activations = gathered(capsules, activations)
    check_children(poses, activations, grid_rank)
    scores = activations
    if (mask := expand_mask(mask, activations)) is not None:
        poses = jnp.where(mask[..., None, None], poses, 0.0)
        activations, scores = jnp.where(mask, activations, 0.0), jnp.where(mask, scores, -jnp.inf)
    *batch, types = activations.shape[: -1 - grid_rank] + activations.shape[-1:]
    cells = (*batch, math.prod(activations.shape[len(batch) : -1]), types)
    best = scores.reshape(cells).argmax(-2, keepdims=True)
    poses = jnp.take_along_axis(poses.reshape(*cells, *poses.shape[-2:]), best[..., None, None], -4)
    activations = jnp.take_along_axis(activations.reshape(cells), best, -2)
    return kind_of(capsules)(poses.squeeze(-4), activations.squeeze(-2))
