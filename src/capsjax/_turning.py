"""Turns and mirror images, as they act on the plane, on space and on the rows of a pose.

With n orientations, row r stands for a turn of r / n anticlockwise. With mirrors, row n + r stands
for a mirror from left to right, followed by that turn.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from capsjax._checks import at_least_float32, check_rank
from capsjax._errors import InputError

_COARSE_ANGLES, _NEWTON_STEPS = 360, 3
# The harmonic that alternates from row to row has no phase, and would pull every angle towards a
# whole number of rows. With this weight it only breaks ties.
_ALTERNATING_WEIGHT = 1e-3


def moves(orientations: int, mirrors: bool) -> np.ndarray:
    """Each row's matrix `[rows, 2, 2]`, for x to the right and y upwards."""
    angles = 2 * np.pi * np.arange(orientations) / orientations
    cos = np.cos(angles)
    sin = np.sin(angles)
    turns = np.moveaxis(np.array([[cos, -sin], [sin, cos]]), -1, 0)
    return np.concatenate([turns, turns * [-1, 1]]) if mirrors else turns


def rows_after(move: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each row of a moved image's pose, the row of the original's that it holds."""
    return np.abs((move.T @ rows)[:, None] - rows).sum((-2, -1)).argmin(-1)


def places(height: int, width: int) -> np.ndarray:
    """Each cell's x and y from the middle of a grid, `[height, width, 2]`."""
    rows, columns = np.indices((height, width))
    return np.stack([columns - (width - 1) / 2, (height - 1) / 2 - rows], -1)


def angle_between(poses: Array, turned: Array, *, mirrors: bool = False) -> Array:
    """How far an object has turned from one pose to another, if their rows are orientations.

    It is the peak of the poses' cyclic cross-correlation along the rows, which a Fourier series
    interpolates between them.

    Args:
        poses: `[..., rows, columns]`, from capsules above `nn.OrientedPrimaryCapsules`.
        turned: The same capsules' poses for the turned image.
        mirrors: Whether the layers have `mirrors=True`.

    Returns:
        Degrees anticlockwise, from 0 to 360, `[...]`.

    Examples:
        >>> pose = jnp.arange(16.0).reshape(8, 2)
        >>> round(float(angle_between(pose, jnp.roll(pose, 2, 0))))
        90
    """
    poses, turned = at_least_float32(jnp.asarray(poses)), at_least_float32(jnp.asarray(turned))
    check_rank("poses", poses, ("rows", "columns"))
    rows, is_odd = divmod(poses.shape[-2], 1 + mirrors)
    if turned.shape[-2:] != poses.shape[-2:] or rows < 2 or is_odd:
        raise InputError(
            "The poses need one shape, with a row for each of two or more orientations, but have "
            f"{poses.shape} and {turned.shape}."
        )
    before, after = (
        jnp.fft.rfft(x.reshape(*x.shape[:-2], -1, rows, x.shape[-1]), axis=-2)
        for x in jnp.broadcast_arrays(poses, turned)
    )
    spectrum = (after * before.conj()).sum((-3, -1))[..., None, 1:]
    harmonics = np.broadcast_to(np.arange(1.0, rows // 2 + 1), spectrum.shape)
    spectrum *= np.where(2 * harmonics == rows, _ALTERNATING_WEIGHT, 1)

    def correlation(angles: Array, derivative: int = 0) -> Array:
        waves = (1j * harmonics) ** derivative * jnp.exp(1j * harmonics * angles[..., None])
        return (spectrum * waves).real.sum(-1)

    step = 2 * np.pi / _COARSE_ANGLES
    coarse = jnp.broadcast_to(
        step * jnp.arange(_COARSE_ANGLES), (*spectrum.shape[:-2], _COARSE_ANGLES)
    )
    angle = step * correlation(coarse).argmax(-1, keepdims=True)
    for _ in range(_NEWTON_STEPS):
        slope, curvature = correlation(angle, 1), correlation(angle, 2)
        angle -= (slope / jnp.where(curvature < 0, curvature, -jnp.inf)).clip(-step, step)
    degrees = jnp.degrees(angle[..., 0]) % 360
    return jnp.where(degrees > 360 - 1e-3, 0.0, degrees)


def rotation_between(poses: Array, turned: Array) -> Array:
    """The rotation in space that takes one pose to another, if their first three rows turn.

    It is the proper rotation `R` for which `R @ poses[:3]` is nearest to `turned[:3]` (Kabsch's
    solution). Two directions among the columns settle it, so a flat pose is enough. With fewer,
    it is one of the rotations that fit.

    Args:
        poses: `[..., 4, columns]`, from capsules above `nn.PointCapsules`; or `[..., 3, columns]`.
        turned: The same capsules' poses for the turned object.

    Returns:
        `[..., 3, 3]`. The turned object's points are about `points @ R.T`.

    Examples:
        >>> pose = jnp.array([[1.0, 0], [0, 2], [0, 0], [5, 5]])
        >>> turned = jnp.array([[0.0, -2], [1, 0], [0, 0], [5, 5]])
        >>> rotation_between(pose, turned).round().astype(int).tolist()
        [[0, -1, 0], [1, 0, 0], [0, 0, 1]]
    """
    poses, turned = at_least_float32(jnp.asarray(poses)), at_least_float32(jnp.asarray(turned))
    check_rank("poses", poses, ("rows", "columns"))
    if turned.shape[-2:] != poses.shape[-2:] or poses.shape[-2] not in (3, 4):
        raise InputError(
            "The poses need one shape, with three rows that turn and perhaps a fourth, but have "
            f"{poses.shape} and {turned.shape}."
        )
    before, after = jnp.broadcast_arrays(poses[..., :3, :], turned[..., :3, :])
    left, _, right = jnp.linalg.svd(jnp.matmul(after, before.mT, precision="highest"))
    # Where the best fit is a mirror image, its weakest direction is reversed.
    sign = jnp.sign(jnp.linalg.det(left) * jnp.linalg.det(right))
    return jnp.matmul(left.at[..., 2].multiply(sign[..., None]), right, precision="highest")
