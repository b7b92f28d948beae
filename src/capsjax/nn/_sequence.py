"""The layer that routes a sequence of plain vectors."""

from typing import Unpack

from flax import nnx
from jaxtyping import Array

from capsjax._layers import route_sequence
from capsjax.nn._routed import LayerOutput, MaskOptions
from capsjax.routing import init_sequence


class SequenceCapsules(nnx.Module):
    """Route a sequence of any length, such as a transformer's tokens, without making votes.

    `capsjax.route_sequence` has the equations.

    Args:
        in_features: A token's entries.
        out_capsules: The parents, J.
        out_features: A parent's entries.
        rngs: The source of random first values.

    Examples:
        >>> layer = SequenceCapsules(32, 4, 16, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 50, 32))).poses.shape
        (2, 4, 1, 16)
    """

    def __init__(
        self, in_features: int, out_capsules: int, out_features: int, *, rngs: nnx.Rngs
    ) -> None:
        weights = init_sequence(rngs.params(), in_features, out_capsules, out_features)
        self.routing_params = nnx.Dict({name: nnx.Param(x) for name, x in weights.items()})

    @property
    def params(self) -> dict[str, Array]:
        """The parameters, as the pure function takes them."""
        return {name: x[...] for name, x in self.routing_params.items()}

    def __call__(self, tokens: Array, **options: Unpack[MaskOptions]) -> LayerOutput:
        """Route `[..., tokens, in_features]` to capsules with poses `[..., J, 1, out_features]`.

        The options are those of `capsjax.route_sequence`.
        """
        return route_sequence(tokens, self.params, **options)
