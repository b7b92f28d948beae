"""The stored result of `capsjax check-device` for a card, and the library that it built."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import re
from pathlib import Path
from typing import Any

import jax
import jaxlib

import capsjax
from capsjax._files import cache_folder, json_bytes, write_atomically
from capsjax._kernels._build import SOURCES

_DRIVER = Path("/proc/driver/nvidia/version")
KINDS = tuple(
    f"{rule}, {source}"
    for rule in ("em", "dynamic")
    for source in ("4x4 layers", "other layers", "given votes")
)


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The device check's result.

    Attributes:
        passed: Whether the kernel gave the equations' results.
        launch_shapes: For each of `KINDS` in which it was also faster, its fastest launch shape.
    """

    passed: bool
    reason: str
    launch_shapes: dict[str, int] = dataclasses.field(default_factory=dict)


@functools.cache
def identity() -> dict[str, Any]:
    """All that a verdict depends on. None of it is private."""
    devices = jax.local_devices()
    device = devices[0]
    architectures = {str(getattr(x, "compute_capability", "")) for x in devices}
    sources = hashlib.sha256()
    for path in sorted((*SOURCES.glob("*.h"), *SOURCES.glob("*.cu"))):
        sources.update(path.read_bytes())
    driver = re.search(r"\d+\.\d+(\.\d+)?", _DRIVER.read_text()) if _DRIVER.exists() else None
    return {
        "platform": device.platform,
        "device": " and ".join(sorted({x.device_kind for x in devices})),
        "architecture": " and ".join(sorted(architectures)),
        "driver": driver and driver[0],
        "capsjax": capsjax.__version__,
        "kernel": sources.hexdigest()[:12],
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
        "back end": " ".join(device.client.platform_version.split()),
    }


def verdict_folder(about: dict[str, Any]) -> Path:
    """Where the library and the verdict of a card, a driver and some versions are kept."""
    key = hashlib.sha256(json.dumps(about, sort_keys=True).encode()).hexdigest()
    return cache_folder() / "kernels" / key[:16]


def read_verdict(about: dict[str, Any]) -> Verdict | None:
    """None if there is none, or it is damaged."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        return Verdict(
            **json.loads((verdict_folder(about) / "verdict.json").read_bytes())["verdict"]
        )
    return None


def launch_shapes() -> dict[str, int]:
    """The launch shape for each kind of work that this machine's verdict gives to the kernel."""
    verdict = read_verdict(identity())
    return verdict.launch_shapes if verdict and verdict.passed else {}


def write_verdict(about: dict[str, Any], verdict: Verdict) -> None:
    """Store it for all later processes."""
    content = json_bytes({"identity": about, "verdict": dataclasses.asdict(verdict)})
    write_atomically(verdict_folder(about) / "verdict.json", content)
