"""What `capsjax check-device` found of the kernel on a card, and the library that it built."""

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


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Whether the kernel gave the equations' results, and whether it was the faster."""

    passed: bool
    is_faster: bool
    reason: str


@functools.cache
def identity() -> dict[str, Any]:
    """All that a verdict depends on. None of it is private."""
    device = jax.local_devices()[0]
    sources = hashlib.sha256()
    for path in sorted((*SOURCES.glob("*.h"), *SOURCES.glob("*.cu"))):
        sources.update(path.read_bytes())
    driver = re.search(r"\d+\.\d+(\.\d+)?", _DRIVER.read_text()) if _DRIVER.exists() else None
    return {
        "platform": device.platform,
        "device": device.device_kind,
        "architecture": getattr(device, "compute_capability", None),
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


def write_verdict(about: dict[str, Any], verdict: Verdict) -> None:
    """Store it for all later processes."""
    content = json_bytes({"identity": about, "verdict": dataclasses.asdict(verdict)})
    write_atomically(verdict_folder(about) / "verdict.json", content)
