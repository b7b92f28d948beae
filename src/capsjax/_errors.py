"""The error for a user's mistake, and the checks of plain numbers. They need no JAX."""

from collections.abc import Sequence
from numbers import Integral


class InputError(ValueError):
    """A user's mistake. The command line prints it as a message, and any other error as a bug."""


def check_count(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> None:
    """Require an integer from `minimum` to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, but is {value!r}.")
    if maximum is not None and int(value) > maximum:
        raise InputError(f"{name} can be at most {maximum:,}, but is {value!r}.")


def check_positive(name: str, value: float) -> None:
    """Require a number above 0, which NaN is not."""
    if not value > 0:
        raise InputError(f"{name} must be above 0, but is {value}.")


def per_axis(name: str, value: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """Expand one positive integer, or one per grid axis, to a tuple."""
    values = tuple(value) if isinstance(value, Sequence) else (value,) * rank
    if len(values) != rank:
        raise InputError(f"{name} must be one integer or {rank} of them, but is {value!r}.")
    for item in values:
        check_count(name, item)
    return values
