"""The layer that routes a sequence of plain vectors."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from capsjax._checks import at_least_float32, check_mask, check_rank, check_shape
from capsjax._errors import check_count
from capsjax._kernels import unsharded
from capsjax.nn._capsules import Capsules
from capsjax.nn._routed import Output
from capsjax.routing import init_sequence, route_sequence


class SequenceCapsules(nnx.Module):
    """Route a sequence of any length, such as a transformer's tokens, without making votes.

    With n real tokens `x_i`, `z_i = x_i / sqrt(n)`, and N a layer normalisation with no weights,
    the couplings R start uniform and the parents are computed twice:

        f_i = sigmoid(z_i . w_a + b_a)          U_ij = f_i R_ij
        phi_ij = use_j(x_i) U_ij - ignore_j(x_i) (f_i - U_ij)        both maps are affine
        y_j = ((sum_i phi_ij z_i) * f1_j) @ f2 + (sum_i phi_ij) b_f_j
        p_j = (N(y_j) @ g1) * g2_j + b_g_j
        R_ij = softmax_j(log_sigmoid(w_s_j x_i . p_j + b_s_j))

    The poses are `N(y)`, or y itself if it has one entry. Departure: the paper's parents have no
    activation, and here it is `sigmoid(sum_i phi_ij / sqrt(n))`.

    Args:
        in_features: A token's entries.
        out_capsules: The parents, J.
        out_features: A parent's entries.
        rngs: The source of random first values.

    Examples:
        >>> layer = SequenceCapsules(32, 4, 16, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 50, 32))).poses.shape
        (2, 4, 1, 16)

    References:
        Heinsen 2022, An Algorithm for Routing Vectors in Sequences.
    """

    def __init__(
        self, in_features: int, out_capsules: int, out_features: int, *, rngs: nnx.Rngs
    ) -> None:
        check_count("in_features", in_features)
        check_count("out_capsules", out_capsules)
        check_count("out_features", out_features)
        self.in_features = in_features
        weights = init_sequence(rngs.params(), in_features, out_capsules, out_features)
        self.routing_params = nnx.Dict({name: nnx.Param(x) for name, x in weights.items()})

    def __call__(
        self, tokens: Array, *, mask: Array | None = None, return_couplings: bool = False
    ) -> Output:
        """Route `[..., tokens, in_features]` to capsules with poses `[..., J, 1, out_features]`.

        Args:
            tokens: The children.
            mask: `[..., tokens]`, True for a real token. The others have no effect.
            return_couplings: Also return the couplings, `[..., tokens, J]`.
        """
        check_rank("tokens", tokens, ("tokens", "in_features"))
        expected = (*tokens.shape[:-1], self.in_features)
        check_shape("tokens", tokens, expected, "..., tokens, in_features")
        if mask is not None:
            mask = check_mask(mask, tokens.shape[:-1], "..., tokens")
        weights = unsharded({name: x[...] for name, x in self.routing_params.items()})
        tokens, mask = unsharded((at_least_float32(tokens), mask), tokens.ndim - 2)
        poses, activations, couplings = route_sequence(weights, tokens, mask)
        parents = Capsules(jnp.expand_dims(poses, -2), activations)
        return (parents, couplings) if return_couplings else parents
