"""Refuses a network that would not fit the memory, before it is built."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import jax
import psutil

from capsjax._analysis import layer_sizes, training_bytes
from capsjax._runs import RunNetwork

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _cgroup_limits() -> Iterator[int]:
    """The memory limits of this process's control groups and their parents, in both versions."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if not controllers or "memory" in controllers.split(","):
            root, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):  # Not mounted here, or "max".
                    yield int((_CGROUPS / root / folder / name).read_text())


def available_bytes() -> int:
    """The memory that one device can use."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    return min([psutil.virtual_memory().available, *_cgroup_limits()]) // jax.local_device_count()


def check_fits(network: RunNetwork, examples: int, limit: float | None) -> None:
    """Refuse to train a network that would need more than `limit` GB, or than there is."""
    layers = layer_sizes(network.template, network.preprocessing)
    available = available_bytes() if limit is None else limit * 1e9
    if (needed := training_bytes(layers, examples)) > available:
        size = "x".join(map(str, network.input_shape[:-1]))
        raise MemoryError(
            f"This network has {sum(layer.parameters for layer in layers):,} parameters on "
            f"{size} examples and needs about {needed / 1e9:.1f} GB to train, but "
            f"{available / 1e9:.1f} GB are free. Use a smaller --image-size, --crop-size, "
            "--batch-size or preset, or a larger --accumulate. --memory-limit GB overrides this."
        )
