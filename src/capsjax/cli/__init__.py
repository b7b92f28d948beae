"""The `capsjax` command: arguments and printing, over `capsjax.training`."""

from capsjax.cli._main import main

__all__ = ["main"]
