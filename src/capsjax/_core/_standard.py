"""The implementation that has been chosen for the function being traced."""

import jax

chosen = jax.make_user_context("auto")


def is_standard() -> bool:
    """Whether it must hold none of capsjax's own primitives."""
    return chosen.value == "standard"
