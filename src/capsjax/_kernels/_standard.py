"""A switch that turns off every primitive of capsjax's own."""

import contextlib
from collections.abc import Iterator

import jax

_is_standard = jax.make_user_context(False)


@contextlib.contextmanager
def standard_operations() -> Iterator[None]:
    """Trace the equations as they are written. They compile sooner, and run slower."""
    with _is_standard(True):
        yield


def is_standard() -> bool:
    """Whether the function being traced must hold standard operations only."""
    return _is_standard.value
