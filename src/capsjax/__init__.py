"""Capsule networks for JAX.

This module holds the pure functions and the rules, which need no Flax. Layers are in `capsjax.nn`,
networks in `capsjax.models`, data in `capsjax.data` and the training loop in `capsjax.training`.
Everything loads on first use, so that the command line can answer at once.
"""

import functools
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from capsjax._functions import *  # noqa: F403

__version__ = "0.1.0"

_MODULES = ("data", "losses", "models", "nn", "routing", "testing", "training")


@functools.cache
def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"capsjax.{name}")
    if name == "__all__" or not name.startswith("_"):
        functions = importlib.import_module("capsjax._functions")
        if name in ("__all__", *functions.__all__):
            return getattr(functions, name)
    raise AttributeError(f"module 'capsjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *_MODULES, *__getattr__("__all__")]
