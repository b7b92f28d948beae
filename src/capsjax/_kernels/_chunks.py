"""Maps a function over a batch in chunks that fit a memory budget."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from capsjax._core import KEPT, is_standard
from capsjax._errors import InputError, check_count
from capsjax._kernels._partitioning import may_be_partitioned

# Bytes of votes held at once. A CPU is fastest when they stay in its cache; an accelerator
# needs large chunks to keep busy.
_BUDGETS = {"cpu": 4 << 20, "gpu": 256 << 20, "tpu": 512 << 20}

Mapped = Callable[[PyTree, PyTree], PyTree]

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
    """The settings of `chunking`, as a value that outlasts its block."""

    budget: int | None
    platform: str | None

    @classmethod
    def current(cls) -> Self:
        """The settings for the function being traced."""
        return cls(_budget.value, _platform.value)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Make these the current settings again."""
        with _budget(self.budget), _platform(self.platform):
            yield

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


def map_in_chunks(function: Mapped, shared: PyTree, examples: PyTree, example_bytes: int) -> PyTree:
    """Map `function(shared, example)` over the leading axis of `examples`.

    The backward pass recomputes a chunk's votes, so no more than one chunk's ever exist.
    """
    settings = Chunking.current()
    if is_standard() and settings.budget is None:
        return jax.vmap(function, in_axes=(None, 0))(shared, examples)
    chunk = jax.checkpoint(
        jax.vmap(function, in_axes=(None, 0)),
        policy=jax.checkpoint_policies.save_only_these_names(KEPT),
        prevent_cse=False,
    )
    if jax.export.is_symbolic_dim(example_bytes):
        return chunk(shared, examples)
    batch = jax.tree.leaves(examples)[0].shape[0]

    @functools.cache  # Platforms with chunks of one size share a branch, which is traced once.
    def in_chunks_of(size: int) -> Callable[[], PyTree]:
        return functools.partial(chunked(chunk, examples, size), shared, examples)

    def on(platform: str) -> Callable[[], PyTree]:
        size = settings.budget_on(platform) // example_bytes
        return in_chunks_of(max(1, min(size, batch) if isinstance(batch, int) else size))

    others = {platform: on(platform) for platform in ("cpu", "tpu") if on(platform) != on("gpu")}
    return lax.platform_dependent(**others, default=on("gpu")) if others else on("gpu")()


def chunked(function: Mapped, examples: PyTree, size: int | None) -> Mapped:
    """Have `function(shared, examples)` see at most `size` examples at a time on each device."""
    is_symbolic = jax.export.is_symbolic_dim(jax.tree.leaves(examples)[0].shape[0])
    if size is not None:
        function = functools.partial(_loop_of_any_length if is_symbolic else _loop, function, size)
    shardings = (jax.typeof(x).sharding for x in jax.tree.leaves(examples))
    sharding = next((x for x in shardings if x.spec and x.spec[0] is not None), None)
    if sharding is None:
        return function
    # Under an explicit mesh, each device loops over its own share.
    split = jax.P(sharding.spec[0])
    mapped = jax.shard_map(function, mesh=sharding.mesh, in_specs=(jax.P(), split), out_specs=split)
    return lambda shared, batch: mapped(shared, jax.reshard(batch, sharding.update(spec=split)))


def _shares(examples: PyTree, size: int) -> tuple[int, int]:
    """The shares that an automatic mesh may cut the batch into, and a chunk's size in each."""
    leaves = jax.tree.leaves(examples)
    if not may_be_partitioned():
        return 1, size
    mesh = max((jax.typeof(x).sharding.mesh for x in leaves), key=lambda mesh: mesh.size)
    if not mesh.empty:
        devices = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
        return math.gcd(len(leaves[0]), devices), size
    # Only jit's `in_shardings` can still spread it. Allow for that within one device's budget.
    shares = math.gcd(len(leaves[0]), jax.device_count())
    return (shares, size // shares) if size >= shares else (1, size)


def _loop(function: Mapped, size: int, shared: PyTree, examples: PyTree) -> PyTree:
    """A loop over a sharded axis would gather it, so each chunk has a part of every share."""
    shares, size = _shares(examples, size)
    length = len(jax.tree.leaves(examples)[0]) // shares
    if 0 < length <= size:
        return function(shared, examples)
    count = -(-length // size)
    size = -(-length // max(count, 1))  # Equal chunks need the least padding.

    def split_up(x: Array) -> Array:
        rest = x.shape[1:]
        x = x.reshape(shares, length, *rest)
        # The last example fills the last chunk. On zeros, a rule's gradient might be NaN.
        if spare := count * size - length:
            x = jnp.concatenate([x, jnp.broadcast_to(x[:, -1:], (shares, spare, *rest))], 1)
        x = x.reshape(shares, count, size, *rest).swapaxes(0, 1)
        return x.reshape(count, shares * size, *rest)

    def join(x: Array) -> Array:
        rest = x.shape[2:]
        x = x.reshape(count, shares, size, *rest).swapaxes(0, 1)
        return x.reshape(shares, count * size, *rest)[:, :length].reshape(shares * length, *rest)

    chunks = lax.map(functools.partial(function, shared), jax.tree.map(split_up, examples))
    return jax.tree.map(join, chunks)


def _loop_of_any_length(function: Mapped, most: int, shared: PyTree, examples: PyTree) -> PyTree:
    """`_loop` for an export, whose batch size is symbolic."""
    batch = jax.tree.leaves(examples)[0].shape[0]
    size = jax.core.min_dim(most, batch)
    count = jax.core.max_dim((batch + size - 1) // size, 1)

    def split_up(x: Array) -> Array:
        return x.take(jnp.arange(count * size), 0, mode="clip").reshape(count, size, *x.shape[1:])

    def join(x: Array) -> Array:
        # JAX cannot prove that a slice of symbolic length fits.
        return x.reshape(count * size, *x.shape[2:]).take(jnp.arange(batch), 0, mode="clip")

    chunks = lax.map(functools.partial(function, shared), jax.tree.map(split_up, examples))
    return jax.tree.map(join, chunks)
