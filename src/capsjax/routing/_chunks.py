"""Maps a function over a batch in chunks that fit a memory budget."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from capsjax._checks import check_count
from capsjax.routing._votes import STATISTIC

# Bytes of votes held at once. A CPU is fastest when they stay in its cache; an accelerator
# needs large chunks to keep busy.
_BUDGETS = {"cpu": 4 << 20, "gpu": 1 << 30, "tpu": 512 << 20}

_budget = jax.make_user_context(None)
_platform = jax.make_user_context(None)


@contextlib.contextmanager
def chunking(memory_budget: int | None = None, *, platform: str | None = None) -> Iterator[None]:
    """Set how many examples the routed layers work on at once.

    The results do not depend on it. The setting is read when a function is traced and is part
    of `jax.jit`'s cache key, so it also applies to functions that were called before.

    Args:
        memory_budget: Bytes of votes per chunk and device. A backward pass needs about three
            times as much. A chunk is never less than one example. The defaults are 4 MiB on a
            CPU, 1 GiB on a GPU and 512 MiB on a TPU.
        platform: `"cpu"`, `"gpu"` or `"tpu"`: the platform to plan for, when it is not JAX's
            default one, as in lowering for another machine.

    Examples:
        >>> with chunking(256 * 2**20):
        ...     pass  # call or train a model here
    """
    if platform is not None and platform not in _BUDGETS:
        raise ValueError(f"platform must be one of {list(_BUDGETS)}, but is {platform!r}.")
    if memory_budget is not None:
        check_count("memory_budget", memory_budget)
    with _budget(memory_budget or _budget.value), _platform(platform or _platform.value):
        yield


def target_platform() -> str:
    """The platform that the function being traced will run on."""
    return _platform.value or jax.default_backend()


def memory_budget() -> int:
    """The bytes of votes that one chunk may hold."""
    return _budget.value or _BUDGETS.get(target_platform(), _BUDGETS["gpu"])


def map_in_chunks(
    function: Callable[[Any, Any], Any], shared: Any, examples: Any, example_bytes: int
) -> Any:
    """Map `function(shared, example)` over the leading axis of `examples`.

    The backward pass recomputes a chunk's votes, so no more than one chunk's ever exist.
    """
    chunk = jax.checkpoint(
        jax.vmap(function, in_axes=(None, 0)),
        policy=jax.checkpoint_policies.save_only_these_names(STATISTIC),
        prevent_cse=False,
    )
    return map_chunks(chunk, shared, examples, max(1, memory_budget() // example_bytes))


def map_chunks(function: Callable[[Any, Any], Any], shared: Any, examples: Any, size: Any) -> Any:
    """Apply `function(shared, chunk)` to at most `size` examples at a time; join the results."""
    sharding = jax.typeof(jax.tree.leaves(examples)[0]).sharding
    if sharding.spec and sharding.spec[0] is not None:
        # A loop over a sharded axis would gather it; let each device loop over its own share.
        split = jax.P(sharding.spec[0])
        return jax.shard_map(
            lambda shared, examples: map_chunks(function, shared, examples, size),
            mesh=sharding.mesh,
            in_specs=(jax.P(), split),
            out_specs=split,
        )(shared, jax.reshard(examples, sharding.update(spec=split)))

    batch = jax.tree.leaves(examples)[0].shape[0]
    if isinstance(batch, int):
        count = -(-batch // size)
        size = -(-batch // max(count, 1))  # Equal chunks need the least padding.
    else:  # The batch size is symbolic in an export.
        size = jax.core.min_dim(size, batch)
        count = jax.core.max_dim((batch + size - 1) // size, 1)

    def split_up(x: Array) -> Array:
        padding = [(0, count * size - batch, 0)] + [(0, 0, 0)] * (x.ndim - 1)
        return lax.pad(x, jnp.zeros((), x.dtype), padding).reshape(count, size, *x.shape[1:])

    def join(x: Array) -> Array:
        x = x.reshape(count * size, *x.shape[2:])
        # JAX cannot prove that a slice of symbolic length fits.
        return x[:batch] if isinstance(batch, int) else x.take(jnp.arange(batch), 0, mode="clip")

    chunks = lax.map(lambda part: function(shared, part), jax.tree.map(split_up, examples))
    return jax.tree.map(join, chunks)
