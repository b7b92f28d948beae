"""Keeps compiled programs from one command to the next, unless the user has chosen a place."""

import jax

from capsjax.data import _cache_folder as cache_folder

_OPTION = "jax_compilation_cache_dir"


def start_caching() -> None:
    """Use capsjax's own folder."""
    if jax.config.values[_OPTION] is None:
        jax.config.update(_OPTION, str(cache_folder() / "compiled"))


def stop_caching() -> None:
    """Undo `start_caching`, for a run on several hosts.

    JAX writes to the first host's cache alone. On resuming, that host would skip a compilation in
    which the others, on GPUs, wait for its share of the tuning.
    """
    if jax.config.values[_OPTION] == str(cache_folder() / "compiled"):
        jax.config.update(_OPTION, None)
