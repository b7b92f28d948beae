"""Picks the command, and turns a user's mistake into one message."""

import logging
import os
import sys
import warnings
from collections.abc import Sequence

import capsjax
from capsjax._errors import InputError
from capsjax._text import printable

_USERS_MISTAKES = (InputError, OSError, MemoryError, FloatingPointError)


def main(args: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    args = sys.argv[1:] if args is None else list(args)
    if args == ["--version"]:
        print(f"capsjax {capsjax.__version__}")
        return 0
    try:
        if args[:1] == ["check-device"]:  # It must start on machines that lack tyro.
            from capsjax._device_check import check_device

            return check_device(args[1:])
        _dispatch(args)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt as stop:
        print(str(stop) or "Stopped.", file=sys.stderr)
        return 128 + getattr(stop, "signal_number", 2)
    except (*_USERS_MISTAKES, RuntimeError) as error:
        message = str(error)
        if isinstance(error, RuntimeError):  # JAX's, if it is about memory.
            if "RESOURCE_EXHAUSTED" not in message:
                raise
            message = "Out of memory. Lower --memory-budget or --batch-size, or raise --accumulate."
        if os.environ.get("CAPSJAX_TRACEBACK"):
            raise
        print("capsjax:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
        return 1
    return 0


def _dispatch(args: Sequence[str]) -> None:
    import tyro

    from capsjax.cli._commands import COMMANDS, CheckDevice
    from capsjax.cli._flags import with_switches

    command = tyro.extras.subcommand_cli_from_dict(
        COMMANDS | {"check-device": CheckDevice},
        prog="capsjax",
        description="Train and use capsule networks.",
        args=with_switches(args) or ["--help"],
        config=(tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone),
    )
    # These load JAX, so they wait until the arguments have been parsed.
    from capsjax.cli import _actions
    from capsjax.cli._cache import start_caching

    warnings.filterwarnings("ignore", module="PIL")  # A bad image gets an error of its own.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("absl").setLevel(logging.ERROR)
    start_caching()
    getattr(_actions, type(command).__name__.lower())(command)
    sys.stdout.flush()
