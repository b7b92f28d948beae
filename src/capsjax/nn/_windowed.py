"""The routed layers whose parents each see a window of the grid."""

from collections.abc import Sequence
from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax.nn._capsules import Capsules, kind_of
from capsjax.nn._routed import EM, Initializer, Output, RoutedLayer
from capsjax.routing import Geometry, Padding, Routing, output_mask


class ConvCapsules(RoutedLayer):
    """Capsules that each see a window of the grid below, with weights shared over positions.

    Parents at all positions compete for the children that their windows share.

    Args:
        in_types: The child types, B.
        out_types: The parent types, C.
        kernel_size: The window, with 1 to 3 axes. As in Flax, one integer means one axis.
        strides: One integer, or one per axis.
        padding: `"VALID"`, `"SAME"`, one number, a number or a pair for each axis, or on one axis
            `"CAUSAL"`. Padding is not a child. Causal windows do not compete, since that would let
            later children reach earlier parents: a child's couplings sum to 1 in each window.
        kernel_dilation: The step between the cells of a window; one integer, or one per axis.
        sum_window: Vote as SegCaps does. All child types share one kernel, and each type casts
            one vote: the sum over its window. Each position is routed alone. It is far cheaper.
        pose_shape: The rows and columns of a child's pose; `(1, n)` for vectors.
        out_columns: The columns of a parent's pose; by default a child's.
        routing: The rule.
        kernel_init: Replaces the rule's own initialiser.
        dtype: The precision of the votes. Routing statistics and results are float32 or wider.
        param_dtype: The precision of the parameters.
        rngs: The source of random first values.

    Examples:
        >>> layer = ConvCapsules(2, 5, (3, 3), strides=2, rngs=nnx.Rngs(0))
        >>> layer(Capsules(jnp.ones((7, 7, 2, 4, 4)), jnp.ones((7, 7, 2)))).poses.shape
        (3, 3, 5, 4, 4)
    """

    _transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_types: int,
        out_types: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] = 1,
        *,
        padding: Padding = "VALID",
        kernel_dilation: int | Sequence[int] = 1,
        sum_window: bool = False,
        pose_shape: tuple[int, int] = (4, 4),
        out_columns: int | None = None,
        routing: Routing = EM,
        kernel_init: Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        geometry = Geometry.sliding(
            kernel_size,
            strides,
            padding,
            kernel_dilation,
            transposed=self._transposed,
            summed=sum_window,
        )
        self.kernel_size = geometry.window
        self.strides = geometry.strides
        self.padding = geometry.padding
        super().__init__(
            geometry, in_types, out_types,
            pose_shape, out_columns, routing, kernel_init, dtype, param_dtype, rngs,
        )  # fmt: skip

    def __call__(
        self,
        capsules: Capsules,
        activations: Array | None = None,
        *,
        mask: Array | None = None,
        start: Array | None = None,
        return_couplings: bool = False,
    ) -> Output:
        """Route `[..., *grid, B]` capsules to `[..., *out, C]`.

        Args:
            capsules: The children.
            activations: Only for `nnx.Sequential`, which passes the children as two arguments.
            mask: `[..., *grid]` or `[..., *grid, B]`, True for a real child.
            start: `[..., *out, C, rows, out_columns]`, the parents' first poses, if the rule
                iterates.
            return_couplings: Also return the couplings, `[..., *out, *window, B, C]`; with
                `sum_window`, `[..., *out, B, C]`.
        """
        children = self._children(capsules, activations, mask)
        return self._route(kind_of(capsules), children, return_couplings, None, start)

    def output_mask(self, mask: Array) -> Array:
        """Turn a mask `[..., *grid]` into the next layer's: the windows with a real child."""
        return output_mask(self._geometry, mask)


class ConvTransposeCapsules(ConvCapsules):
    """Capsules on a finer grid than their children's, for the rising half of a U-shaped network.

    It takes the arguments of `ConvCapsules`, and has the geometry of `nnx.ConvTranspose`: the
    strides spread the children out, and the window then moves one cell at a time. With
    `padding="SAME"` each axis grows by its stride. The gaps between children are not children.

    Examples:
        >>> layer = ConvTransposeCapsules(2, 3, (4, 4), 2, padding="SAME", rngs=nnx.Rngs(0))
        >>> layer(Capsules(jnp.ones((3, 5, 2, 4, 4)), jnp.ones((3, 5, 2)))).poses.shape
        (6, 10, 3, 4, 4)
    """

    _transposed = True
