"""Checks of arrays that run at trace time and say what to change."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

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


def check_mask(mask: Array, expected: Sequence[int], axes: str) -> Array:
    """Return a mask as booleans, after checking its shape."""
    check_shape("mask", mask, expected, axes)
    return mask.astype(bool)


def broadcast(
    name: str, x: Array | None, lead: Sequence[int], last: Sequence[int], axes: str
) -> Array | None:
    """Give an optional argument the leading axes `lead`. Its `last` axes must be there in full."""
    if x is None:
        return None
    shape = (*lead, *last)
    own_lead = x.shape[: -len(last)]
    pairs = zip(reversed(own_lead), reversed(lead), strict=False)
    fits = len(own_lead) <= len(lead) and all(size in (1, wanted) for size, wanted in pairs)
    if not fits or x.shape[-len(last) :] != tuple(last):
        check_shape(name, x, shape, f"..., {axes}")
    return jnp.broadcast_to(x, shape)


def at_least_float32(x: ArrayLike) -> Array:
    """Widen integers and half precision, so that sums and logs stay accurate."""
    x = jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
