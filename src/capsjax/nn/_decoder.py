"""The network that draws an image from one class capsule."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import PrecisionLike
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from capsjax._checks import at_least_float32
from capsjax._core import zero_unless
from capsjax._draws import lecun_normal
from capsjax._errors import check_count, per_axis
from capsjax._layers import Capsules, check_capsules, mask_of
from capsjax.losses import _targets


class Decoder(nnx.Module):
    """Zeroes all class capsules but one, and maps the poses to pixels between 0 and 1.

    Args:
        num_classes: The class capsules.
        output_shape: The shape of one image.
        pose_shape: The rows and columns of a class capsule's pose.
        hidden: The widths of the ReLU layers.
        dtype: The precision of the products. The images are float32 or wider.
        param_dtype: The precision of the parameters.
        precision: As in `jax.lax.dot_general`.
        rngs: The source of random first values.

    Examples:
        >>> decoder = Decoder(3, (8, 8, 1), rngs=nnx.Rngs(0))
        >>> decoder(Capsules(jnp.ones((5, 3, 1, 16)), jnp.ones((5, 3)))).shape
        (5, 8, 8, 1)
    """

    def __init__(
        self,
        num_classes: int,
        output_shape: Sequence[int],
        *,
        pose_shape: tuple[int, int] = (1, 16),
        hidden: Sequence[int] = (512, 1024),
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_count("num_classes", num_classes)
        self.output_shape = per_axis("output_shape", output_shape, len(output_shape))
        self.capsule_shape = (num_classes, *per_axis("pose_shape", pose_shape, 2))
        widths = (math.prod(self.capsule_shape), *hidden, math.prod(output_shape))
        self.layers = nnx.List(
            nnx.Linear(
                a,
                b,
                kernel_init=lecun_normal,
                dtype=dtype,
                param_dtype=param_dtype,
                precision=precision,
                rngs=rngs,
            )
            for a, b in itertools.pairwise(widths)
        )

    def __call__(self, capsules: Capsules, labels: ArrayLike | None = None) -> Array:
        """Draw `[..., *output_shape]` from `[..., classes]` capsules.

        Args:
            capsules: The class capsules.
            labels: The capsule to keep, as class ids `[...]` or 0/1 `[..., classes]`; by default
                the most active. `each` draws several classes apart.
        """
        check_capsules(capsules, 0, self.capsule_shape)
        poses, activations = zero_unless(mask_of(capsules, 0), tuple(capsules))
        keep = _targets(
            at_least_float32(activations), activations.argmax(-1) if labels is None else labels
        )
        x = at_least_float32(poses) * keep[..., None, None]
        x = x.reshape(*poses.shape[:-3], math.prod(self.capsule_shape))
        for layer in self.layers[:-1]:
            x = jax.nn.relu(layer(x))
        pixels = jax.nn.sigmoid(at_least_float32(self.layers[-1](x)))
        return pixels.reshape(*x.shape[:-1], *self.output_shape)

    def each(self, capsules: Capsules, class_ids: Array) -> Array:
        """Draw one image for each of the class ids `[..., k]`: `[..., k, *output_shape]`."""
        return jax.vmap(lambda ids: self(capsules, ids), -1, class_ids.ndim - 1)(class_ids)
