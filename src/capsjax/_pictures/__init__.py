"""The pictures that the commands draw. Matplotlib is slow to load, so it waits for the first."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from capsjax._pictures._clouds import *  # noqa: F403
    from capsjax._pictures._plots import *  # noqa: F403


def __getattr__(name: str) -> Any:
    for module in () if name.startswith("_") else ("_plots", "_clouds"):
        if found := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
            return found
    raise AttributeError(name)
