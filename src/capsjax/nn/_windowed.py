"""The routed layers whose parents each see a window of the grid."""

from collections.abc import Sequence
from typing import ClassVar, Unpack

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax._core import Geometry, Padding
from capsjax._layers import Capsules, output_mask, route_conv
from capsjax.nn._routed import EM, CallOptions, Initializer, LayerOutput, RoutedLayer
from capsjax.routing import Routing


class ConvCapsules(RoutedLayer):
    """Capsules that each see a window of the grid below, with weights shared over positions.

    Parents at all positions compete for the children that their windows share.

    Args:
        in_types: The child types, B.
        out_types: The parent types, C.
        kernel_size: The window, with 1 to 3 axes. As in Flax, one integer means one axis.
        strides: As in `capsjax.route_conv`, like the next four.
        padding: `"VALID"`, `"SAME"`, `"CAUSAL"` or numbers.
        kernel_dilation: The step between the cells of a window.
        sum_window: Vote as SegCaps does, with the sum over a window.
        compete: False routes each window alone.
        pose_shape: The rows and columns of a child's pose; `(1, n)` for vectors.
        out_columns: The columns of a parent's pose; by default a child's.
        routing: The rule.
        kernel_init: Replaces the rule's own initialiser.
        dtype: The precision of the votes and of the parents' poses. Routing statistics and
            activations are float32 or wider.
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
        compete: bool | None = None,
        pose_shape: tuple[int, int] = (4, 4),
        out_columns: int | None = None,
        routing: Routing = EM,
        kernel_init: Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        geometry = Geometry.sliding(kernel_size, strides, padding, kernel_dilation)
        self._window = geometry.window
        self.strides = geometry.strides
        self.padding = geometry.padding
        self.kernel_dilation = geometry.dilation
        self.sum_window = sum_window
        self.compete = compete
        super().__init__(
            in_types, out_types,
            pose_shape, out_columns, routing, kernel_init, dtype, param_dtype, rngs,
        )  # fmt: skip

    @property
    def kernel_size(self) -> tuple[int, ...]:
        """The window."""
        return self._window

    @property
    def _geometry(self) -> Geometry:
        return Geometry.sliding(
            self._window,
            self.strides,
            self.padding,
            self.kernel_dilation,
            transposed=self._transposed,
            summed=self.sum_window,
            compete=self.compete,
        )

    def __call__(self, capsules: Capsules, **options: Unpack[CallOptions]) -> LayerOutput:
        """Route `[..., *grid, B]` capsules to `[..., *out, C]` with `capsjax.route_conv`.

        The options are its `mask`, `parent_mask`, `pair_mask`, `start`, `key`, `return_couplings`
        and `return_all`.
        """
        return route_conv(
            self.routing,
            self._checked(capsules),
            self.kernel[...],
            self.params,
            strides=self.strides,
            padding=self.padding,
            kernel_dilation=self.kernel_dilation,
            transposed=self._transposed,
            sum_window=self.sum_window,
            compete=self.compete,
            dtype=self.dtype,
            **options,
        )

    def output_mask(self, mask: Array) -> Array:
        """Turn a mask `[..., *grid]` into that of the output: the windows with a real child."""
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
