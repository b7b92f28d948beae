"""The shape of a point cloud around some of its points, as vectors and as plain numbers.

A rotation of the cloud turns every vector and changes no number. Nothing here has weights.
Products are taken at full precision, since rounding would not turn with the cloud.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from capsjax._core import fence, is_standard
from capsjax._kernels import map_in_chunks

# Those of the neighbourhoods, where the points' root mean square distance from their mean is 1.
RADII = (0.12, 0.25, 0.5)
VECTORS = 12 + 4 * len(RADII)
NUMBERS = 9 + 9 * len(RADII)

_SQUARINGS = 3  # Of a covariance, after which little is left but its longest axis.
_TINY = 1e-12


class Patches(NamedTuple):
    """What `describe` finds at each centre of each cloud."""

    places: Array  # [clouds, centres, 3]
    vectors: Array  # [clouds, centres, 3, VECTORS]
    numbers: Array  # [clouds, centres, NUMBERS + features * len(RADII)]
    mask: Array  # [clouds, centres]; a small cloud has only as many centres as points.


def describe(points: Array, mask: Array, features: Array, centres: int) -> Patches:
    """Describe clouds `[clouds, n, 3]`, with their masks and features `[clouds, n, features]`."""
    shares = mask / jnp.maximum(mask.sum(-1, keepdims=True), 1).astype(points.dtype)
    points = _standardized(jnp.where(mask[..., None], points, 0), shares)
    points = jnp.where(mask[..., None], points, 0)
    features = jnp.where(mask[..., None], features, 0)
    products = _outer(points, points).reshape(*mask.shape, 9)
    covariance = _product(shares[:, None], products).reshape(-1, 1, 3, 3)
    places = _spread_out(points, mask, covariance, centres)
    axes = _principal_axes(covariance)

    vectors = [places, _times(covariance, places), *(_times(axis, places) for axis in axes)]
    numbers = [_dot(places, places), _dot(covariance, covariance, 2)]
    numbers += [_dot(covariance, axis, 2) for axis in axes]
    numbers += [jnp.sqrt(_dot(x, x) + 0.01) for x in vectors[2:]]
    skews = _skews(points, products, shares, axes)
    vectors += skews
    numbers.append(_dot(skews[0], skews[0]))

    ones = jnp.ones_like(points[..., :1])
    terms = shares[..., None] * jnp.concatenate([ones, points, features], -1)
    pair_bytes = 8 * centres * points.shape[1] * points.dtype.itemsize
    neighbourhoods = map_in_chunks(_neighbourhoods, None, (places, points, terms), pair_bytes)
    averages = []
    for radius, (sums, moments) in zip(RADII, neighbourhoods, strict=True):
        mass = sums[..., 0] + _TINY
        moments /= mass[..., None, None]
        shift = moments[..., 0]
        spread = (moments[..., 1:] - _outer(shift, places + shift)) / radius**2
        offset = shift / radius
        minors = _adjugate(spread)  # It projects on a flat neighbourhood's normal.
        vectors += [offset, _times(spread, offset), _times(spread, places), _times(minors, places)]
        numbers += [jnp.log(mass / radius**2 + 1e-3), _dot(offset, offset), _trace(spread)]
        numbers += [_trace(minors), _dot(minors, spread, 2), _dot(minors, covariance, 2)]
        numbers += [_dot(spread, axis, 2) for axis in axes]
        averages.append(sums[..., 4:] / mass[..., None])
    return Patches(
        places,
        jnp.stack(jnp.broadcast_arrays(*vectors), -1),
        jnp.concatenate([jnp.stack(jnp.broadcast_arrays(*numbers), -1), *averages], -1),
        jnp.arange(centres)[None] < mask.sum(-1, keepdims=True),
    )


def squared_distances(first: Array, second: Array) -> Array:
    """`[clouds, m, n]` between `[clouds, m, 3]` and `[clouds, n, 3]`."""
    planes = zip(jnp.moveaxis(first, -1, 0), jnp.moveaxis(second, -1, 0), strict=True)
    x, y, z = (jnp.square(a[:, :, None] - b[:, None]) for a, b in planes)
    return x + y + z


def _neighbourhoods(_: None, cloud: tuple[Array, Array, Array]) -> list[tuple[Array, Array]]:
    """For each radius, the weighted sums of the terms, and of `(point - place) (1, point)^T`.

    Squares about the origin would cost less. But they nearly cancel in a small neighbourhood, and
    the rounding that is left does not turn with the cloud.
    """
    places, points, terms = cloud
    gaps = [fence(points[None, :, k]) - places[:, None, k] for k in range(3)]
    distances = gaps[0] ** 2 + gaps[1] ** 2 + gaps[2] ** 2
    found = []
    for radius in RADII:
        nearness = jnp.exp(distances * (-0.5 / radius**2))
        moments = jnp.stack([_product(nearness * gap, terms[:, :4]) for gap in gaps], -2)
        found.append((_product(nearness, terms), moments))
    return found


def _standardized(points: Array, shares: Array) -> Array:
    """Move the mean to 0, and scale the root mean square distance from it to 1."""
    for _ in range(2):  # The second mean is what rounding has left of the first.
        points = points - _product(shares[:, None], points)
    variance = (shares * _dot(points, points)).sum(1)[:, None, None]
    return points * lax.rsqrt(jnp.where(variance > 0, variance, 1))


def _spread_out(points: Array, mask: Array, covariance: Array, count: int) -> Array:
    """Farthest-point sampling: each centre is the point that is farthest from those before it.

    Points on a lattice are often equally far. A small term that no rotation changes then decides,
    where rounding or their order would.
    """
    fixed = lax.stop_gradient(points)
    radii = _dot(fixed, fixed)
    reaches = _dot(fixed, _product(fixed, covariance[:, 0]))
    favours = 1 + 0.0731 * jnp.tanh(radii) + 0.0417 * jnp.tanh(reaches)
    favours = jnp.where(mask, lax.stop_gradient(favours), -1)
    planes = jnp.moveaxis(fixed, -1, 0)

    def step(gaps: Array, _: None = None) -> tuple[Array, Array]:
        index = (gaps * favours).argmax(-1, keepdims=True)
        offsets = (x - jnp.take_along_axis(x, index, -1, mode="clip") for x in planes)
        return jnp.minimum(gaps, sum(x * x for x in offsets) + _TINY), index[:, 0]

    gaps = radii + 100 * radii.max(-1, keepdims=True) + 1  # The first is far from the mean.
    if is_standard():  # Other formats take no loop.
        chosen = []
        for _ in range(count):
            gaps, index = step(gaps)
            chosen.append(index)
        indices = jnp.stack(chosen)
    else:
        _, indices = lax.scan(step, gaps, length=count, unroll=8)  # Fewer launches on a GPU.
    return jnp.take_along_axis(points, indices.T[..., None], 1, mode="clip")


def _principal_axes(covariance: Array) -> list[Array]:
    """Projections on the longest axis, the shortest and the third. Equal axes blend, smoothly."""
    identity = np.eye(3, dtype=covariance.dtype)[None, None]
    lifted = covariance + 0.01 * identity
    axes = []
    for matrix in (lifted, _adjugate(lifted)):
        for _ in range(_SQUARINGS):
            matrix = (matrix[..., None] * matrix[..., None, :, :]).sum(-2)
            matrix = matrix / _trace(matrix)[..., None, None]
        axes.append(matrix)
    return [*axes, identity - axes[0] - axes[1]]


def _skews(points: Array, products: Array, shares: Array, axes: list[Array]) -> list[Array]:
    """The directions in which a cloud is lopsided, which tell one end of an axis from the other."""
    forms = jnp.concatenate(axes, 1).reshape(-1, 3, 9)
    weights = shares[:, None] * _product(forms, products.mT)  # Each point's square along each axis.
    moments = _product(weights, points)
    overall = moments.sum(1, keepdims=True)
    moments /= jnp.abs(weights).sum(-1, keepdims=True) + 0.01
    skews = [overall]
    for axis, moment in zip(axes, jnp.split(moments, 3, 1), strict=True):
        skews += [_times(axis, moment), _times(axis, overall)]
    return [x * lax.rsqrt(_dot(x, x)[..., None] + 0.1**2) for x in skews]


def _product(x: Array, y: Array) -> Array:
    return jnp.matmul(x, y, precision="highest")


def _dot(x: Array, y: Array, rank: int = 1) -> Array:
    return (x * y).sum(tuple(range(-rank, 0)))


def _outer(x: Array, y: Array) -> Array:
    return x[..., None] * y[..., None, :]


def _times(matrix: Array, vector: Array) -> Array:
    return _dot(matrix, vector[..., None, :])


def _trace(matrix: Array) -> Array:
    return matrix[..., 0, 0] + matrix[..., 1, 1] + matrix[..., 2, 2]


def _adjugate(matrix: Array) -> Array:
    """The adjugate of a symmetric matrix, whose eigenvalues are products of the other two."""
    first, second, third = (matrix[..., k] for k in range(3))
    columns = jnp.cross(second, third), jnp.cross(third, first), jnp.cross(first, second)
    return jnp.stack(columns, -1)
