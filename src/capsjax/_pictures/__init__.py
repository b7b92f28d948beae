"""The pictures that the commands draw. Matplotlib is slow to load, so it waits for the first."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from capsjax._pictures._plots import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(importlib.import_module("capsjax._pictures._plots"), name)
