"""Keeps compiled programs from one command to the next, unless the user has chosen a place."""

import re
import warnings
from typing import Any

import jax

from capsjax._files import cache_folder

_OPTION = "jax_compilation_cache_dir"
_MOST_BYTES, _LEAST_SECONDS = 1 << 30, 0.1
_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")


def start_caching() -> None:
    """Use capsjax's own folder, from which JAX drops the programs that were used least lately."""
    if jax.config.values[_OPTION] is not None:
        return
    folder = cache_folder() / "compiled"
    show = warnings.showwarning
    jax.config.update(_OPTION, str(folder))
    jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", _LEAST_SECONDS)
    for program in folder.glob("*-cache"):  # JAX cannot drop one that has no time of last use.
        if not program.with_name(program.name.removesuffix("cache") + "atime").exists():
            program.unlink(missing_ok=True)

    def mend(message: Any, *args: Any, **options: Any) -> None:
        """JAX only warns of a damaged program, and never replaces it."""
        unreadable = _UNREADABLE.match(str(message))
        if unreadable is None:
            return show(message, *args, **options)
        for file in folder.glob(f"{unreadable[1]}-*"):
            file.unlink(missing_ok=True)

    warnings.showwarning = mend


def stop_caching() -> None:
    """Undo `start_caching`, for a run on several hosts.

    JAX writes to the first host's cache alone. On resuming, that host would skip a compilation in
    which the others, on GPUs, wait for its share of the tuning.
    """
    if jax.config.values[_OPTION] == str(cache_folder() / "compiled"):
        jax.config.update(_OPTION, None)
