"""Checks of arrays that run at trace time and say what to change."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from capsjax._errors import InputError


def check_rank(name: str, x: Array, axes: Sequence[str]) -> None:
    """Require the named trailing axes, none of them empty."""
    if x.ndim < len(axes) or 0 in x.shape[x.ndim - len(axes) :]:
        raise InputError(
            f"Expected {name} of shape [..., {', '.join(axes)}] with no empty axis, "
            f"but received {x.shape}."
        )


def check_shape(name: str, x: Array, expected: Sequence[int], axes: str) -> None:
    """Require exactly the shape `expected`, whose axes `axes` names."""
    if x.shape != tuple(expected):
        raise InputError(
            f"Expected {name} of shape [{axes}] = {tuple(expected)}, but received {x.shape}."
        )


def broadcast(
    name: str, x: ArrayLike | None, lead: Sequence[int], last: Sequence[int], axes: str
) -> Any:
    """Give an optional argument the leading axes `lead`. Its `last` axes must be there in full."""
    if x is None:
        return None
    x = jnp.asarray(x)
    shape = (*lead, *last)
    own_lead = x.shape[: -len(last)]
    pairs = zip(reversed(own_lead), reversed(lead), strict=False)
    fits = len(own_lead) <= len(lead) and all(size in (1, wanted) for size, wanted in pairs)
    if not fits or x.shape[-len(last) :] != tuple(last):
        check_shape(name, x, shape, f"..., {axes}")
    return jnp.broadcast_to(x, shape)


def broadcast_mask(
    name: str, mask: ArrayLike | None, lead: Sequence[int], last: Sequence[int], axes: str
) -> Any:
    """`broadcast` for a mask, which comes back as booleans."""
    return None if mask is None else as_mask(name, broadcast(name, mask, lead, last, axes))


def as_mask(name: str, mask: ArrayLike) -> Array:
    """A mask as booleans. Floats are refused: one of 0 and -inf would be read as its opposite."""
    mask = jnp.asarray(mask)
    if not jnp.isdtype(mask.dtype, ("bool", "integral")):
        raise InputError(
            f"Expected {name} as booleans or as integers 0 and 1, but received {mask.dtype}. For "
            f"an attention mask of 0 and -inf, give `{name} == 0`."
        )
    return mask.astype(bool)


def check_params(owner: str, params: PyTree, expected: PyTree) -> None:
    """Require a tree of parameters with the names and shapes of another."""

    def shapes(tree: PyTree) -> dict[str, tuple[int, ...]]:
        leaves = jax.tree.leaves_with_path(tree)
        return {jax.tree_util.keystr(k, simple=True, separator="."): np.shape(x) for k, x in leaves}

    if shapes(params) != shapes(expected):
        raise InputError(
            f"Expected params for {owner} with the names and shapes {shapes(expected)}, but "
            f"received {shapes(params)}."
        )


def at_least_float32(x: ArrayLike) -> Array:
    """Widen integers and half precision, so that sums and logs stay accurate."""
    x = jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
