"""The devices and hosts that share a batch."""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from capsjax._errors import InputError

T = TypeVar("T")

BATCH = "batch"


def make_mesh(devices: Sequence[jax.Device]) -> Mesh:
    """One axis over the devices, with each host's devices together."""
    return Mesh(np.array(sorted(devices, key=lambda d: (d.process_index, d.id))), (BATCH,))


def own_share(mesh: Mesh, indices: np.ndarray) -> np.ndarray:
    """The part of a batch's indices that this host's devices work on."""
    is_own = [device.process_index == jax.process_index() for device in mesh.devices]
    return indices.reshape(mesh.size, -1)[is_own].ravel()


def shard(mesh: Mesh, local: T) -> T:
    """Join every host's share of a batch into arrays split over the devices."""
    sharding = NamedSharding(mesh, jax.P(BATCH))
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), local)


def replicate(mesh: Mesh, tree: T) -> T:
    """Copy arrays that are the same on every host to every device."""
    sharding = NamedSharding(mesh, jax.P())
    return jax.tree.map(
        lambda x: jax.make_array_from_process_local_data(sharding, np.array(x), x.shape), tree
    )


@contextlib.contextmanager
def same_programs_on_all_hosts() -> Iterator[None]:
    """Keep Python tracebacks out of the programs that several hosts compile.

    They differ with the way that each host was started. On JAX 0.12, CPU hosts whose programs
    differ even in that wait for each other for ever in their first all-reduce.
    """
    option = "jax_traceback_in_locations_limit"
    limit = getattr(jax.config, option)
    jax.config.update(option, limit if jax.process_count() == 1 else 0)
    try:
        yield
    finally:
        jax.config.update(option, limit)


def is_first_host() -> bool:
    """Whether this process is the one that reads and writes the run folder."""
    if jax.process_count() == 1:
        return True
    # The process that was started as number 0. On a TPU pod `jax.process_index` follows the
    # chips' places instead, and JAX has no public name for this.
    from jax._src.distributed import global_state

    return global_state.process_id == 0 if global_state.client else jax.process_index() == 0


def on_any_host(flag: int) -> int:
    """The largest of the hosts' flags."""
    return flag if jax.process_count() == 1 else int(multihost_utils.process_allgather(flag).max())


def is_same_on_all_hosts(value: object) -> bool:
    """Whether every host has the first host's value."""
    return not on_any_host(int(share(value) != value))


def from_first_host(tree: T) -> T:
    """The first host's arrays, on all; the others pass arrays of the same shapes."""
    if jax.process_count() == 1:
        return tree
    return multihost_utils.broadcast_one_to_all(tree, is_source=is_first_host())


def on_first_host(action: Callable[[], T]) -> T | None:
    """Act on the first host only; if it fails, stop the others rather than leave them waiting."""
    try:
        result = action() if is_first_host() else None
    except Exception:
        on_any_host(1)
        raise
    if on_any_host(0):
        raise InputError("The first host stopped; its output says why.")
    return result


def share(value: Any) -> Any:
    """The first host's value, on all. The hosts of one run trust each other."""
    if jax.process_count() == 1:
        return value
    content = np.frombuffer(pickle.dumps(value), np.uint8)
    content = np.resize(content, int(from_first_host(np.int32(len(content)))))
    return pickle.loads(np.asarray(from_first_host(content), np.uint8).tobytes())
