"""Layers whose outputs turn with the image."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax._checks import at_least_float32, check_rank, check_shape
from capsjax._draws import he_normal
from capsjax._errors import InputError, check_count
from capsjax._kernels import convolve
from capsjax._layers import Capsules
from capsjax._turning import moves, places, rows_after

_RING_WIDTH, _OUTER_RING_WIDTH, _MOST_HARMONIC = 0.6, 0.45, 4


def _basis(side: int, rows: np.ndarray) -> np.ndarray:
    """Rings times angular harmonics, as each row sees them, `[rows, count, side, side]`."""
    x, y = np.einsum("hwi,gij->jghw", places(side, side), rows)
    radius = np.hypot(x, y)
    angle = np.arctan2(y, x)
    outer = side // 2
    shapes = []
    for ring in range(outer + 1):
        width = _OUTER_RING_WIDTH if ring == outer else _RING_WIDTH
        height = np.exp(-0.5 * ((radius - ring) / width) ** 2)
        shapes.append(height)
        for harmonic in range(1, min(ring + 1, _MOST_HARMONIC) + 1 if ring else 0):
            shapes += [height * (radius > 0) * wave(harmonic * angle) for wave in (np.cos, np.sin)]
    basis = np.stack(shapes, 1)
    norms = np.sqrt(np.square(basis).sum((2, 3), keepdims=True).mean(0))
    return basis / norms.clip(min=0.5)


class OrientedConv(nnx.Module):
    """A convolution that applies each filter at several orientations.

    It returns `[..., height, width, rows, out_features]`, with a row for each orientation. Turning
    the image anticlockwise by one orientation turns that grid, and rolls its rows by one. Quarter
    turns are exact if `orientations` is a multiple of 4; other angles are as near as pixels allow.

    Anything that treats all rows alike can follow it, such as `nnx.BatchNorm` and ReLU. To shrink
    the grid, pool evenly about its middle: 2x2 windows do that on even sides only.

    Args:
        in_features: The channels of the image, or of each row.
        out_features: The filters.
        kernel_size: The window's side, which is odd.
        orientations: How many there are.
        mirrors: Apply each filter's mirror image too, which doubles the rows.
        from_image: Take images `[..., height, width, in_features]`, and not oriented features.
        padding: `"SAME"` or `"VALID"`.
        use_bias: Whether each filter has a bias.
        dtype: The precision of the computation.
        param_dtype: The precision of the parameters.
        rngs: The source of random first values.

    Examples:
        >>> layer = OrientedConv(3, 5, 7, from_image=True, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 9, 9, 3))).shape
        (2, 9, 9, 8, 5)

    References:
        Weiler, Hamprecht and Storath 2018, Learning Steerable Filters for Rotation Equivariant
        CNNs.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int,
        *,
        orientations: int = 8,
        mirrors: bool = False,
        from_image: bool = False,
        padding: str = "SAME",
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        check_count("in_features", in_features)
        check_count("out_features", out_features)
        check_count("kernel_size", kernel_size)
        check_count("orientations", orientations, 2, 360)
        if kernel_size % 2 == 0 or padding not in ("SAME", "VALID"):
            raise InputError(
                'An oriented window needs a middle: an odd kernel_size, and "SAME" or "VALID" '
                f"padding. They are {kernel_size} and {padding!r}."
            )
        self.kernel_size, self.padding, self.dtype = kernel_size, padding, dtype
        self.orientations, self.mirrors, self.from_image = orientations, mirrors, from_image
        rows, shapes = _basis(kernel_size, moves(orientations, mirrors)).shape[:2]
        shape = (shapes, 1 if from_image else rows, in_features, out_features)
        self.kernel = nnx.Param(he_normal(rngs.params(), shape, param_dtype))
        self.bias = nnx.Param(jnp.zeros(out_features, param_dtype)) if use_bias else None

    def _filters(self) -> Array:
        """`[side, side, input rows, in_features, rows, out_features]`."""
        rows = moves(self.orientations, self.mirrors)
        kernel = self.kernel[...]
        basis = _basis(self.kernel_size, rows).astype(kernel.dtype)
        seen = [[0] if self.from_image else rows_after(move, rows) for move in rows]
        # A product, since a GPU would add a gather's gradient in no fixed order.
        picks = np.eye(kernel.shape[1], dtype=kernel.dtype)[np.array(seen)]
        rolled = jnp.einsum("ghk,bkio->bghio", picks, kernel, precision="highest")
        return jnp.einsum("gbyx,bghio->yxhigo", basis, rolled, precision="highest")

    def __call__(self, x: Array) -> Array:
        """Convolve images, or features `[..., height, width, rows, in_features]`."""
        filters = self._filters()
        inner = filters.shape[3:4] if self.from_image else filters.shape[2:4]
        axes = ["height", "width", "rows", "in_features"]
        if self.from_image:
            axes.remove("rows")
        name = "images" if self.from_image else "features (for images, give from_image=True)"
        check_rank(name, x, axes)
        check_shape(name, x, (*x.shape[: -len(inner)], *inner), ", ".join(("...", *axes)))
        *batch, height, width = x.shape[: -len(inner)]

        dtype = self.dtype or jnp.result_type(x, filters)
        flat = x.reshape(-1, height, width, int(np.prod(inner))).astype(dtype)
        kernel = filters.reshape(*filters.shape[:2], flat.shape[-1], -1).astype(dtype)
        y = convolve(flat, kernel, (1, 1), self.padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))
        y = y.reshape(*batch, *y.shape[1:3], *filters.shape[-2:])
        if self.bias is None:
            return y
        return y + jnp.broadcast_to(self.bias[...].astype(dtype), y.shape)


class OrientedPrimaryCapsules(nnx.Module):
    """Turns the features of `OrientedConv` into capsules whose poses have a row per orientation.

    A pose's last two columns are its cell's position, as each row's orientation sees it. Turning
    the image turns the grid, rolls the poses' rows and keeps the activations. `ClassCapsules` with
    the same `pose_shape`, and `DenseCapsules` above that, keep this property.

    Args:
        in_features: The channels of each row.
        types: The capsules per position.
        columns: Those of a pose, 3 or more.
        orientations: As in the convolutions below.
        mirrors: Likewise.
        dtype: The precision of the convolution and of the poses. Activations are float32 or wider.
        param_dtype: The precision of the parameters.
        rngs: The source of random first values.

    Examples:
        >>> layer = OrientedPrimaryCapsules(5, 4, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 3, 3, 8, 5))).poses.shape, layer.pose_shape
        ((2, 3, 3, 4, 8, 8), (8, 8))
    """

    def __init__(
        self,
        in_features: int,
        types: int,
        *,
        columns: int = 8,
        orientations: int = 8,
        mirrors: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        check_count("types", types)
        check_count("columns", columns, 3)
        options: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        self.conv = OrientedConv(
            in_features,
            types * (columns - 1),
            1,
            orientations=orientations,
            mirrors=mirrors,
            **options,
        )
        self.types, self.pose_shape = types, (orientations * (1 + mirrors), columns)

    def __call__(self, features: Array) -> Capsules:
        """Turn `[..., *grid, rows, in_features]` into `[..., *grid, types]` capsules."""
        channels = at_least_float32(self.conv(features))
        per_type = channels.shape[-1] // self.types
        channels = channels.reshape(*channels.shape[:-1], self.types, per_type).swapaxes(-3, -2)
        grid = channels.shape[-5:-3]
        rows = moves(self.conv.orientations, self.conv.mirrors)
        positions = np.einsum("hwi,gij->hwgj", places(*grid), rows) * 4 / max(grid)
        positions = jnp.broadcast_to(
            positions[:, :, None].astype(channels.dtype), (*channels.shape[:-1], 2)
        )
        poses = jnp.concatenate([channels[..., 1:], positions], -1)
        return Capsules(
            poses.astype(self.conv.dtype or poses.dtype),
            jax.nn.sigmoid(channels[..., 0].mean(-1)),
            symmetry="turns and mirrors" if self.conv.mirrors else "turns",
        )
