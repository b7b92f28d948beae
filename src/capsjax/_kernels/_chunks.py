"""Maps a function over a batch in chunks that fit a memory budget."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from capsjax._errors import InputError, check_count
from capsjax._kernels._standard import is_standard

# Bytes of votes held at once. A CPU is fastest when they stay in its cache; an accelerator
# needs large chunks to keep busy.
_BUDGETS = {"cpu": 4 << 20, "gpu": 256 << 20, "tpu": 512 << 20}

_STATISTIC = "capsjax_statistic"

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
            CPU, 256 MiB on a GPU and 512 MiB on a TPU. The native kernel holds no votes: on a GPU
            it keeps its working memory within the same bound, and on a CPU it ignores the budget.
        platform: `"cpu"`, `"gpu"` or `"tpu"`: use that platform's budget and convolutions. By
            default a program gets those of the platform that it is lowered for.

    Examples:
        >>> with chunking(256 * 2**20):
        ...     pass  # call or train a model here
    """
    if platform is not None and platform not in _BUDGETS:
        raise InputError(f"platform must be one of {list(_BUDGETS)}, but is {platform!r}.")
    if memory_budget is not None:
        check_count("memory_budget", memory_budget)
    with _budget(memory_budget or _budget.value), _platform(platform or _platform.value):
        yield


@dataclasses.dataclass(frozen=True)
class Chunking:
    """What `chunking` has set, as a value that outlasts its block."""

    budget: int | None
    platform: str | None

    @classmethod
    def current(cls) -> Self:
        """The settings for the function being traced."""
        return cls(_budget.value, _platform.value)

    @property
    def expected_platform(self) -> str:
        """Where the function will run, unless it is lowered for somewhere else."""
        return self.platform or jax.default_backend()

    def budget_on(self, platform: str) -> int:
        """The bytes of votes that one chunk may hold."""
        return self.budget or _BUDGETS.get(self.platform or platform, _BUDGETS["gpu"])


def memory_budget() -> int:
    """The bytes of votes that one chunk may hold on the expected platform."""
    settings = Chunking.current()
    return settings.budget_on(settings.expected_platform)


def keep(x: Array) -> Array:
    """Have the backward pass keep a small value that takes a pass over the votes to recompute."""
    return x if is_standard() else checkpoint_name(x, _STATISTIC)


def map_in_chunks(
    function: Callable[[Any, Any], Any],
    shared: Any,
    examples: Any,
    example_bytes: int,
    settings: Chunking,
) -> Any:
    """Map `function(shared, example)` over the leading axis of `examples`.

    The backward pass recomputes a chunk's votes, so no more than one chunk's ever exist.
    """
    if is_standard() and settings.budget is None:
        return jax.vmap(function, in_axes=(None, 0))(shared, examples)
    chunk = jax.checkpoint(
        jax.vmap(function, in_axes=(None, 0)),
        policy=jax.checkpoint_policies.save_only_these_names(_STATISTIC),
        prevent_cse=False,
    )
    if jax.export.is_symbolic_dim(example_bytes):
        return chunk(shared, examples)
    batch = jax.tree.leaves(examples)[0].shape[0]

    @functools.cache  # Platforms with chunks of one size share a branch, which is traced once.
    def in_chunks_of(size: int) -> Callable[[], Any]:
        return lambda: map_chunks(chunk, shared, examples, size)

    def on(platform: str) -> Callable[[], Any]:
        size = settings.budget_on(platform) // example_bytes
        return in_chunks_of(max(1, min(size, batch) if isinstance(batch, int) else size))

    others = {platform: on(platform) for platform in ("cpu", "tpu") if on(platform) != on("gpu")}
    return lax.platform_dependent(**others, default=on("gpu")) if others else on("gpu")()


def unsharded(tree: Any, batch_rank: int = 0) -> Any:
    """Gather explicitly sharded arrays along all but their first `batch_rank` axes."""

    def gather(x: Array) -> Array:
        sharding = jax.typeof(x).sharding
        if all(axis is None for axis in sharding.spec[batch_rank:]):
            return x
        return jax.reshard(x, sharding.update(spec=jax.P(*sharding.spec[:batch_rank])))

    return jax.tree.map(gather, tree)


def _per_device(function: Callable[[Any, Any], Any], shared: Any, examples: Any) -> Any:
    """Apply `function(shared, examples)`, to each device's share if the batch is sharded."""
    shardings = (jax.typeof(x).sharding for x in jax.tree.leaves(examples))
    sharding = next((x for x in shardings if x.spec and x.spec[0] is not None), None)
    if sharding is None:
        return function(shared, examples)
    split = jax.P(sharding.spec[0])
    mapped = jax.shard_map(function, mesh=sharding.mesh, in_specs=(jax.P(), split), out_specs=split)
    return mapped(shared, jax.reshard(examples, sharding.update(spec=split)))


def map_chunks(
    function: Callable[[Any, Any], Any], shared: Any, examples: Any, size: int | None
) -> Any:
    """Apply `function(shared, chunk)` to at most `size` examples at a time; join the results."""
    # A loop over a sharded axis would gather it; let each device loop over its own share.
    return _per_device(functools.partial(_loop, function, size), shared, examples)


def _loop(function: Callable[[Any, Any], Any], size: Any, shared: Any, examples: Any) -> Any:
    batch = jax.tree.leaves(examples)[0].shape[0]
    if size is None or (isinstance(batch, int) and 0 < batch <= size):
        return function(shared, examples)
    if isinstance(batch, int):
        count = -(-batch // size)
        size = -(-batch // max(count, 1))  # Equal chunks need the least padding.
    else:  # The batch size is symbolic in an export.
        size = jax.core.min_dim(size, batch)
        count = jax.core.max_dim((batch + size - 1) // size, 1)

    def split_up(x: Array) -> Array:
        # The last example fills the last chunk. On zeros, a rule's gradient might be NaN.
        if not isinstance(batch, int):
            x = x.take(jnp.arange(count * size), 0, mode="clip")
        elif spare := count * size - batch:
            x = jnp.concatenate([x, jnp.broadcast_to(x[-1:], (spare, *x.shape[1:]))])
        return x.reshape(count, size, *x.shape[1:])

    def join(x: Array) -> Array:
        x = x.reshape(count * size, *x.shape[2:])
        # JAX cannot prove that a slice of symbolic length fits.
        return x[:batch] if isinstance(batch, int) else x.take(jnp.arange(batch), 0, mode="clip")

    chunks = lax.map(lambda part: function(shared, part), jax.tree.map(split_up, examples))
    return jax.tree.map(join, chunks)
