"""The layer that routes a sequence of plain vectors, as a pure function."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._checks import at_least_float32, broadcast_mask, check_params, check_rank, check_shape
from capsjax._core import sharded_like, zero_unless
from capsjax._errors import InputError
from capsjax._layers._capsules import Capsules
from capsjax._layers._layer import returned
from capsjax.routing import init_sequence, sequence_routing


@functools.partial(jax.jit, static_argnames=("return_couplings", "return_all"))
def route_sequence(
    tokens: Array,
    params: Mapping[str, Array],
    *,
    mask: Array | None = None,
    parent_mask: Array | None = None,
    pair_mask: Array | None = None,
    return_couplings: bool = False,
    return_all: bool = False,
) -> Any:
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
        tokens: `[..., tokens, in_features]`, the children.
        params: Like those of `init_sequence`.
        mask: `[..., tokens]`, True for a real token. The others have no effect.
        parent_mask: `[..., J]`, as in `route_dense`.
        pair_mask: `[..., tokens, J]`, True where a token counts for a parent.
        return_couplings: Also return the couplings, `[..., tokens, J]`.
        return_all: Also return a dictionary of the `"couplings"` and the `"logits"`.

    Returns:
        `Capsules` with poses `[..., J, 1, out_features]`.

    Examples:
        >>> params = init_sequence(jax.random.key(0), 32, 4, 16)
        >>> route_sequence(jnp.ones((2, 50, 32)), params).poses.shape
        (2, 4, 1, 16)

    References:
        Heinsen 2022, An Algorithm for Routing Vectors in Sequences.
    """
    in_features, parents = _checked_sizes(params)
    check_rank("tokens", tokens, ("tokens", "in_features"))
    *lead, length, _ = tokens.shape
    check_shape("tokens", tokens, (*lead, length, in_features), "..., tokens, in_features")
    masks = (
        broadcast_mask("mask", mask, lead, (length,), "tokens"),
        broadcast_mask("parent_mask", parent_mask, lead, (parents,), "parents"),
        broadcast_mask("pair_mask", pair_mask, lead, (length, parents), "tokens, parents"),
    )
    tokens, (mask, parent_mask, pair_mask) = sharded_like((tokens, masks), tokens, len(lead))
    if parent_mask is not None:
        is_parent = jnp.broadcast_to(parent_mask[..., None, :], (*lead, length, parents))
        pair_mask = is_parent if pair_mask is None else pair_mask & is_parent
    if pair_mask is not None:  # A token with no parent is not real.
        mask = zero_unless(mask, pair_mask.any(-1))
    found = sequence_routing(
        sharded_like(params, tokens), at_least_float32(tokens), mask, pair_mask
    )
    poses, activations, extras = zero_unless(
        parent_mask, (found.poses, found.activations, found.extras)
    )
    capsules = Capsules(poses[..., None, :], activations, parent_mask)
    extras = {"couplings": found.couplings, **extras}
    return returned(capsules, extras, return_couplings, return_all)


def _checked_sizes(params: Mapping[str, Array]) -> tuple[int, int]:
    """A token's entries and the parents, once all parameters are seen to fit them."""
    if any(jnp.ndim(params.get(name, 0)) != 2 for name in ("f1", "f2")):
        raise InputError(
            "Expected params like those of init_sequence, with the matrices f1 and f2, but "
            f"received {jax.tree.map(jnp.shape, params)}."
        )
    parents, in_features = params["f1"].shape
    sizes = (in_features, parents, params["f2"].shape[1])
    check_params("route_sequence", params, init_sequence.eval_shape(jax.random.key(0), *sizes))
    return in_features, parents
