"""Checks that a layer's or a network's outputs turn with its input."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree
from scipy.spatial.transform import Rotation

from capsjax._errors import InputError
from capsjax._layers import Capsules
from capsjax._turning import moves, rows_after

# Each move's matrix, and what it does to a batch of grids.
_TURNS = {
    f"a turn of {90 * k} degrees": (
        moves(4, False)[k],
        functools.partial(np.rot90, k=k, axes=(1, 2)),
    )
    for k in (1, 2, 3)
}
_MIRROR = {"a mirror image": (np.diag([-1, 1]), functools.partial(np.flip, axis=2))}
_ROTATIONS = ((0, 0, 90), (37, -61, 112), (-150, 23, -74))
_CAUSES = (
    "an ordinary convolution, a stride or a pooling that is not even about the middle, or weights "
    "for single rows or cells"
)
_CAUSES_IN_SPACE = (
    "an ordinary layer on coordinates or on a pose's first three rows, features that turn, or "
    "capsules that have lost their symmetry"
)


def check_equivariance(
    function: Callable[[PyTree], PyTree],
    inputs: PyTree,
    *,
    mirrors: bool = False,
    rotations: bool | None = None,
    tolerance: float | None = None,
) -> None:
    """Check that quarter turns of the input, or rotations in space, turn every output rightly.

    The input and the outputs are recognised by their ranks, with one batch axis:

    | Value | A turn |
    |---|---|
    | Logits `[n, classes]` | Changes nothing |
    | Oriented features `[n, rows, channels]` | Rolls the rows |
    | Images `[n, height, width, channels]` | Turns the grid |
    | Oriented features `[n, height, width, rows, channels]` | Does both |
    | Boolean or integer masks `[n, height, width]` | Turns the grid |
    | `Capsules`, with or without a grid | Rolls the poses' rows, and turns any grid and its mask |

    A rotation in space turns any points `[n, points, 3]` and the first three rows of any pose, and
    changes nothing else. Pass features of three channels in a closure, so that they stay.

    Check after training too: weights that start alike in all rows can hide a fault. Other angles
    cannot be exact on a grid of pixels, so they are not tried there.

    Args:
        function: A layer, a network in evaluation mode, or any function of one argument.
        inputs: A batch for it, or any tree of them, which should not itself be symmetric.
        mirrors: Whether the layers have `mirrors=True`. A mirror image is then tried too.
        rotations: Whether to try rotations in space. By default they are tried if capsules among
            the inputs or the outputs have that symmetry.
        tolerance: The largest error, as a share of an output's largest value. By default 1e-3, and
            1e-4 for rotations in space.

    Raises:
        AssertionError: An output does not follow, and the message names the turn. Or no output
            depends on the input, which would prove nothing.

    Examples:
        >>> from flax import nnx
        >>> from capsjax import nn
        >>> layer = nn.OrientedConv(1, 2, 3, from_image=True, rngs=nnx.Rngs(0))
        >>> check_equivariance(layer, np.arange(20.0).reshape(1, 4, 5, 1))
    """
    with jax.default_matmul_precision("highest"):
        outputs = jax.device_get(function(inputs))
        chex.assert_tree_all_finite(outputs)
        _require_response(outputs, jax.device_get(function(_disturbed(inputs))))
        if rotations is None:
            values = jax.tree.leaves((inputs, outputs), is_leaf=_is_capsules)
            rotations = any(_is_capsules(x) and x.symmetry == "rotations" for x in values)
        if tolerance is None:
            tolerance = 1e-4 if rotations else 1e-3
        for name, moved in _moves(mirrors, rotations).items():
            found = jax.tree.leaves(function(moved(inputs)))
            for x, expected in zip(found, jax.tree.leaves(moved(outputs)), strict=True):
                try:
                    pair = np.float64(x), np.float64(expected)
                    chex.assert_trees_all_close(
                        *pair, rtol=0, atol=tolerance * np.abs(pair[1]).max()
                    )
                except AssertionError as error:
                    raise AssertionError(
                        f"An output of shape {x.shape} does not follow {name}. Likely causes: "
                        f"{_CAUSES_IN_SPACE if rotations else _CAUSES}.\n{error}"
                    ) from None


def _moves(mirrors: bool, rotations: bool) -> dict[str, Callable[[PyTree], PyTree]]:
    """By its name, what each move does to inputs and outputs."""
    if not rotations:
        return {
            name: functools.partial(_moved, move=move, on_grid=on_grid, mirrors=mirrors)
            for name, (move, on_grid) in (_TURNS | _MIRROR if mirrors else _TURNS).items()
        }
    if mirrors:
        raise InputError("Capsules in space follow rotations, and no mirror. Leave out mirrors.")
    return {
        f"a rotation of {angles} degrees about x, y and z": functools.partial(
            _rotated, rotation=Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
        )
        for angles in _ROTATIONS
    }


def _rotated(value: PyTree, rotation: np.ndarray) -> PyTree:
    def each(x: Any) -> Any:
        if _is_capsules(x):
            poses = np.array(x.poses)
            poses[..., :3, :] = rotation @ poses[..., :3, :]
            return x.replace(poses=poses)
        are_points = _is_float(x) and np.ndim(x) >= 3 and x.shape[-1] == 3
        return (np.asarray(x) @ rotation.T).astype(x.dtype) if are_points else x

    return jax.tree.map(each, value, is_leaf=_is_capsules)


def _is_capsules(x: object) -> bool:
    return isinstance(x, Capsules)


def _is_float(x: Any) -> bool:
    return jax.dtypes.issubdtype(np.asarray(x).dtype, np.floating)


def _disturbed(inputs: PyTree) -> PyTree:
    """Other values of the same range, under the same masks."""
    random = np.random.default_rng(0)

    def disturb(x: Any) -> Any:
        is_mask = not _is_float(x) and (np.ndim(x) == 3 or np.asarray(x).dtype == bool)
        return x if is_mask else (x * random.uniform(size=np.shape(x))).astype(x.dtype)

    return jax.tree.map(disturb, inputs)


def _require_response(outputs: PyTree, others: PyTree) -> None:
    pairs = zip(jax.tree.leaves(outputs), jax.tree.leaves(others), strict=True)
    if all(np.allclose(np.float64(x), np.float64(y), rtol=1e-6, atol=0) for x, y in pairs):
        raise AssertionError("The outputs do not depend on the input, so every turn would pass.")


def _moved(value: PyTree, move: np.ndarray, on_grid: Callable[[Any], Any], mirrors: bool) -> PyTree:
    def array(x: ArrayLike, has_grid: bool, has_rows: bool) -> np.ndarray:
        x = on_grid(x) if has_grid else np.asarray(x)
        if not has_rows or x.shape[-2] == 1:
            return x
        orientations = x.shape[-2] // (1 + mirrors)
        if orientations % 4:
            raise InputError(
                f"A quarter turn needs a multiple of 4 orientations, not {orientations}."
            )
        return x[..., rows_after(move, moves(orientations, mirrors)), :]

    def each(x: Any) -> Any:
        if isinstance(x, Capsules):
            has_grid = x.activations.ndim == 4
            mask = x.mask
            if mask is not None and has_grid:  # It may lack the batch axis.
                mask = on_grid(mask if mask.ndim > 2 else mask[None])
            poses, activations = (
                array(x.poses, has_grid, True),
                array(x.activations, has_grid, False),
            )
            return x.replace(poses=poses, activations=activations, mask=mask)
        if x.ndim == 3 and not _is_float(x):
            return on_grid(x)
        return array(x, x.ndim >= 4, x.ndim in (3, 5))

    return jax.tree.map(each, value, is_leaf=_is_capsules)
