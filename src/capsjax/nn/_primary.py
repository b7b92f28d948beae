"""The layer that turns a feature map into capsules."""

from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax._checks import at_least_float32, broadcast_mask, check_rank, check_shape
from capsjax._core import Geometry, Padding, capsule_length, squash, zero_unless
from capsjax._draws import lecun_normal
from capsjax._errors import InputError, check_count, per_axis
from capsjax._layers import Capsules, output_mask
from capsjax.nn._convolution import make_conv


class PrimaryCapsules(nnx.Module):
    """A convolution whose channels at each position become that position's capsules.

    Args:
        in_features: The feature map's channels.
        types: The capsules per position.
        kernel_size: The window, with 1 to 3 axes. As in Flax, one integer means one axis.
        strides: One integer, or one per axis.
        padding: As in `ConvCapsules`.
        kernel_dilation: The step between the cells of a window; one integer, or one per axis.
        pose_shape: The rows and columns of a pose; `(1, n)` for vectors.
        activation: `"sigmoid"` takes it from a channel of its own, as matrix capsules do.
            `"length"` squashes the pose and takes its length, as CapsNet does.
        use_bias: Whether the convolution has a bias.
        kernel_init: The convolution's initialiser.
        dtype: The precision of the convolution and of the poses. Activations are float32 or wider.
        param_dtype: The precision of the parameters.
        precision: As in `jax.lax.conv_general_dilated`.
        rngs: The source of random first values.

    Examples:
        >>> layer = PrimaryCapsules(32, 8, (1, 1), rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 6, 6, 32))).poses.shape
        (2, 6, 6, 8, 4, 4)
    """

    def __init__(
        self,
        in_features: int,
        types: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] = 1,
        *,
        padding: Padding = "VALID",
        kernel_dilation: int | Sequence[int] = 1,
        pose_shape: tuple[int, int] = (4, 4),
        activation: Literal["sigmoid", "length"] = "sigmoid",
        use_bias: bool = True,
        kernel_init: Callable[..., Array] = lecun_normal,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        rngs: nnx.Rngs,
    ) -> None:
        if activation not in ("sigmoid", "length"):
            raise InputError(f'activation must be "sigmoid" or "length", but is {activation!r}.')
        geometry = Geometry.sliding(kernel_size, strides, padding, kernel_dilation)
        check_count("in_features", in_features)
        check_count("types", types)
        rows, columns = per_axis("pose_shape", pose_shape, 2)
        self.types, self.pose_shape, self.activation = types, (rows, columns), activation
        self._geometry = geometry
        self.conv = make_conv(
            in_features,
            types * (rows * columns + (activation == "sigmoid")),
            geometry.window,
            geometry.strides,
            padding=geometry.padding,
            kernel_dilation=geometry.dilation,
            use_bias=use_bias,
            kernel_init=kernel_init,
            dtype=dtype,
            param_dtype=param_dtype,
            precision=precision,
            rngs=rngs,
        )

    @property
    def kernel_size(self) -> tuple[int, ...]:
        """The window."""
        return self._geometry.window

    @property
    def strides(self) -> tuple[int, ...]:
        """The window's steps."""
        return self._geometry.strides

    @property
    def padding(self) -> Padding:
        """The grid's padding."""
        return self._geometry.padding

    def __call__(self, features: Array, *, mask: Array | None = None) -> Capsules:
        """Turn `[..., *grid, in_features]` into `[..., *out, types]` capsules.

        Args:
            features: The feature map.
            mask: `[..., *grid]`, True for a real cell. The others count as zeros, like the padding
                of `"SAME"`, and the capsules of a window with no real cell are masked.
        """
        axes = (*["grid"] * len(self.kernel_size), "in_features")
        check_rank("features", features, axes)
        expected = (*features.shape[:-1], self.conv.in_features)
        check_shape("features", features, expected, ", ".join(("...", *axes)))
        lead, grid = features.shape[: -len(axes)], features.shape[-len(axes) : -1]
        self._geometry.over(grid)
        mask = broadcast_mask("mask", mask, lead, grid, "*grid")

        channels = at_least_float32(self.conv(zero_unless(mask, features)))
        shape = (*channels.shape[:-1], self.types, *self.pose_shape)
        if self.activation == "sigmoid":
            poses, logits = jnp.split(channels, [channels.shape[-1] - self.types], axis=-1)
            poses, activations = poses.reshape(shape), jax.nn.sigmoid(logits)
        else:
            poses = squash(channels.reshape(shape), axis=(-2, -1))
            activations = capsule_length(poses, axis=(-2, -1))
        if mask is not None:
            mask = self.output_mask(mask)[..., None].repeat(self.types, -1)
        return Capsules(poses.astype(self.conv.dtype or poses.dtype), activations, mask)

    def output_mask(self, mask: Array) -> Array:
        """Turn a mask `[..., *grid]` into that of the output: the windows with a real cell."""
        return output_mask(self._geometry, mask)
