"""Capsules from a point cloud, whose poses turn with it."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax._checks import at_least_float32, broadcast_mask, check_rank, check_shape
from capsjax._core import is_standard
from capsjax._draws import lecun_normal
from capsjax._errors import InputError, check_count
from capsjax._layers import Capsules
from capsjax.nn._clouds import NUMBERS, RADII, VECTORS, Patches, describe, squared_distances

_HEADS = 4
_VECTORS, _DOTS, _CROSSES = 16, 32, 4


class PointConv(nnx.Linear):
    """A convolution whose window is one centre.

    With no bias, it mixes vectors `[..., 3, channels]` into others that turn alike.
    """


_Linear = functools.partial(PointConv, kernel_init=lecun_normal, precision="highest")


def _in_order(x: Array) -> Array:
    """An identity that makes XLA lay out the array, and its gradient, row by row."""
    return x if is_standard() else jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)


def _mixed(linear: nnx.Linear, vectors: Array) -> Array:
    """Mix vectors linearly. For a GPU, XLA fails if it can fuse a transpose into this product."""
    return _in_order(linear(_in_order(vectors)))


class _Exchange(nnx.Module):
    """The centres attend to each other. Then each one's vectors and numbers update each other."""

    def __init__(self, channels: int, **options: Any) -> None:
        self.norms = nnx.List(nnx.LayerNorm(channels, **options) for _ in range(2))
        self.attention = _Linear(channels, 3 * channels, **options)
        self.nearness = nnx.Param(jnp.linspace(-3, 2, _HEADS, dtype=options["param_dtype"]))
        self.messages = _Linear(_VECTORS, 2 * _HEADS, use_bias=False, **options)
        outputs = 2 * (_DOTS + _CROSSES)
        self.factors = _Linear(_VECTORS + 3 * _HEADS, outputs, use_bias=False, **options)
        self.hidden = _Linear(2 * channels + _DOTS + _CROSSES, 2 * channels, **options)
        self.update = _Linear(2 * channels, channels + _VECTORS, **options)
        self.mix = _Linear(_VECTORS + 3 * _HEADS + _CROSSES, _VECTORS, use_bias=False, **options)

    def __call__(self, numbers: Array, vectors: Array, patches: Patches) -> tuple[Array, Array]:
        clouds, centres, channels = numbers.shape
        places = patches.places
        heads = self.attention(self.norms[0](numbers))
        heads = heads.reshape(clouds, centres, 3, _HEADS, channels // _HEADS)
        queries, keys, values = heads.transpose(2, 0, 3, 1, 4)
        distances = squared_distances(places, places)[:, None]
        logits = jnp.matmul(queries, keys.mT, precision="highest") / math.sqrt(keys.shape[-1])
        logits -= jnp.exp(self.nearness[...])[None, :, None, None] * distances
        weights = jax.nn.softmax(jnp.where(patches.mask[:, None, None], logits, -1e9))

        # Each head carries numbers, two vectors, and the places that it has attended to.
        sent = (
            _mixed(self.messages, vectors).reshape(clouds, centres, 6, _HEADS).transpose(0, 3, 1, 2)
        )
        sources = jnp.broadcast_to(places[:, None], (clouds, _HEADS, centres, 3))
        carried = jnp.concatenate([values, sent, sources], -1)
        received = jnp.matmul(weights, carried, precision="highest").transpose(0, 2, 3, 1)
        heard, arrows, sources = jnp.split(received, [values.shape[-1], values.shape[-1] + 6], 2)
        arrows = arrows.reshape(clouds, centres, 3, 2 * _HEADS)
        known = jnp.concatenate([vectors, arrows, sources - places[..., None]], -1)

        left, right = jnp.split(_mixed(self.factors, known), 2, -1)
        crosses = jnp.cross(left[..., _DOTS:], right[..., _DOTS:], axis=-2)
        crosses *= jax.lax.rsqrt(1 + jnp.square(crosses).sum(-2, keepdims=True))
        dots = (left[..., :_DOTS] * right[..., :_DOTS]).sum(-2)
        volumes = (crosses * left[..., :_CROSSES]).sum(-2)  # A mirror image has their opposites.
        products = jax.nn.soft_sign(jnp.concatenate([dots, volumes], -1))
        heard = heard.reshape(clouds, centres, channels)
        inputs = jnp.concatenate([self.norms[1](numbers), heard, products], -1)
        change, gates = jnp.split(self.update(jax.nn.silu(self.hidden(inputs))), [channels], -1)
        mixed = _mixed(self.mix, jnp.concatenate([known, crosses], -1))
        return numbers + change, vectors + jnp.tanh(gates)[:, :, None] * mixed


class PointCapsules(nnx.Module):
    """Turns a cloud of points into capsules whose symmetry is `"rotations"`.

    It picks centres that are spread over the cloud, describes the points around each, and lets the
    centres attend to each other. A pose has four rows. A rotation of the cloud multiplies the first
    three from the left, and changes neither the fourth nor the activations. `ClassCapsules` with
    `grid_rank=1`, and `DenseCapsules`, keep this property. The points' order, their padding, and
    the cloud's position and size make no difference.

    Args:
        types: The capsules per centre.
        in_features: The numbers that each point has beside its place. They must not depend on the
            rotation, so a colour is one and a normal is not.
        centres: How many to pick. Time and memory grow as the points times the centres.
        columns: Those of a pose.
        channels: The numbers that describe a centre; a multiple of 4.
        depth: How often the centres attend to each other.
        param_dtype: The precision of the parameters. It computes in float32 or wider.
        rngs: The source of random first values.

    Examples:
        >>> layer = PointCapsules(4, centres=16, depth=0, rngs=nnx.Rngs(0))
        >>> jax.eval_shape(layer, jnp.ones((2, 100, 3))).poses.shape, layer.pose_shape
        ((2, 16, 4, 4, 8), (4, 8))
    """

    def __init__(
        self,
        types: int,
        *,
        in_features: int = 0,
        centres: int = 64,
        columns: int = 8,
        channels: int = 64,
        depth: int = 2,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        sizes = {"types": types, "centres": centres, "columns": columns, "channels": channels}
        for name, size in sizes.items():
            check_count(name, size)
        check_count("in_features", in_features, 0)
        check_count("depth", depth, 0)
        if channels % _HEADS:
            raise InputError(f"channels must be a multiple of {_HEADS}, but is {channels}.")
        options: dict[str, Any] = {"param_dtype": param_dtype, "rngs": rngs}
        self.types, self.pose_shape = types, (4, columns)
        self.in_features, self.centres = in_features, centres
        self.numbers = _Linear(NUMBERS + in_features * len(RADII), channels, **options)
        self.vectors = _Linear(VECTORS, _VECTORS, use_bias=False, **options)
        self.exchanges = nnx.List(_Exchange(channels, **options) for _ in range(depth))
        self.norm = nnx.LayerNorm(channels, **options)
        self.turning = _Linear(_VECTORS, types * columns, use_bias=False, **options)
        self.still = _Linear(channels, types * (2 * columns + 1), **options)

    def __call__(
        self, points: Array, features: Array | None = None, *, mask: Array | None = None
    ) -> Capsules:
        """Turn points `[..., n, 3]` into `[..., centres, types]` capsules.

        Args:
            points: One that is not finite is masked.
            features: `[..., n, in_features]`.
            mask: `[..., n]`, True for a real point. Of a cloud with fewer points than there are
                centres, the spare capsules are masked.
        """
        points = at_least_float32(jnp.asarray(points))
        check_rank("points", points, ("points", "3"))
        *lead, count, _ = points.shape
        check_shape("points", points, (*lead, count, 3), "..., points, 3")
        if not count:
            raise InputError("A cloud needs at least one point, which may be masked.")
        features = jnp.zeros((*lead, count, 0)) if features is None else jnp.asarray(features)
        check_shape("features", features, (*lead, count, self.in_features), "..., points, features")
        is_real = jnp.isfinite(points).all(-1)
        if mask is not None:
            is_real &= broadcast_mask("mask", mask, lead, (count,), "points")

        clouds = math.prod(lead)
        patches = describe(
            points.reshape(clouds, count, 3),
            is_real.reshape(clouds, count),
            features.reshape(clouds, count, self.in_features).astype(points.dtype),
            self.centres,
        )
        numbers, vectors = self.numbers(patches.numbers), _mixed(self.vectors, patches.vectors)
        for exchange in self.exchanges:
            numbers, vectors = exchange(numbers, vectors, patches)

        cells = (*lead, self.centres)
        columns = self.pose_shape[1]
        still = self.still(self.norm(numbers)).reshape(*cells, self.types, 1, 2 * columns + 1)
        gates, fourth_rows, logits = jnp.split(still, [columns, 2 * columns], -1)
        turning = (
            _mixed(self.turning, vectors).reshape(*cells, 3, self.types, columns).swapaxes(-3, -2)
        )
        return Capsules(
            jnp.concatenate([jnp.tanh(gates) * turning, fourth_rows], -2),
            jax.nn.sigmoid(logits[..., 0, 0]),
            patches.mask.reshape(cells),
            symmetry="rotations",
        )
