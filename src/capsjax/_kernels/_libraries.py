"""Loads the kernel's libraries, and trusts each only after a real call gives the right answer."""

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from capsjax._core import Geometry
from capsjax._kernels._build import SOURCES
from capsjax._kernels._operation import Library
from capsjax._kernels._routing import Operands, Route, RuleOptions
from capsjax._kernels._verdict import identity, read_verdict, verdict_folder

# The CPU's libraries, best first, with the floats in a vector of each.
WIDTHS = {"avx512": 16, "avx2": 8, "baseline": 4}


UNCHECKED = "this card has not been checked; run capsjax check-device"


def _open(name: str) -> ctypes.CDLL:
    chosen = os.environ.get("CAPSJAX_KERNELS")
    path = Path(chosen or SOURCES, f"{name}.so")
    if name == "cuda" and not chosen:
        path = cuda_library(path)
    if not path.exists():
        raise OSError("it was not compiled when capsjax was installed")
    return ctypes.CDLL(str(path))


def cuda_library(installed: Path) -> Path:
    """The CUDA library that the device check approved or, with no verdict, the installed one."""
    verdict = read_verdict(identity())
    if verdict is None:
        if installed.exists():
            return installed
        raise OSError(UNCHECKED)
    if not verdict.passed:
        raise OSError(f"capsjax check-device found that {verdict.reason}")
    checked = verdict_folder(identity()) / "cuda.so"
    if not checked.exists():
        raise OSError(UNCHECKED)
    return checked


def _probe(library: Library) -> None:
    """One child votes with a matrix of ones, and so makes a parent of length 16 / 17."""
    route = Route(library, RuleOptions("dynamic"), Geometry())
    shapes = [(1, 1, 4, 4), (1, 1, 16), (0, 16), (1, 1, 1, 4, 4), (1, 1, 1), (1, 1, 1), (1, 1)]
    shapes += [(1, 1, 0), (1, 1, 1, 0)]
    values = [1, 0, 0, 0.25, 1, 0, 1, 0, 0]
    arrays: Any = (
        np.full((1, *shape), x, np.float32) for shape, x in zip(shapes, values, strict=True)
    )
    operands = jax.device_put(Operands(*arrays), jax.local_devices(backend=library.platform)[0])
    poses = jax.jit(lambda x: route.forward(x, keep=False)[0])(operands)
    if not np.allclose(poses, 4 / 17):
        raise RuntimeError("it gave a wrong answer to a test")


def register(library: Library) -> None:
    """Give XLA a library's entry points, and try one."""
    platform = "CUDA" if library.platform == "cuda" else "cpu"
    for entry in ("route",) if library.is_cuda else ("route", "sweep", "convolve"):
        handler = jax.ffi.pycapsule(getattr(library.handle, f"capsjax_{entry}"))
        jax.ffi.register_ffi_target(library.target(entry), handler, platform=platform)
    with ThreadPoolExecutor(1) as thread:  # Outside whatever the caller is tracing.
        thread.submit(_probe, library).result()


@functools.cache
def load_named(name: str) -> Library | str:
    """One library, or why it cannot be used."""
    try:
        if name in WIDTHS and WIDTHS[name] > _open("baseline").capsjax_widest():
            return f"this processor has no {name}"
        is_cuda = name == "cuda"
        library = Library(name, _open(name), "cuda" if is_cuda else "cpu", is_cuda)
        register(library)
    except (OSError, AttributeError, RuntimeError, ValueError) as error:
        return str(error).partition("\n")[0].rstrip(".")
    return library


def load_library(platform: str) -> Library | str:
    """The best library for a platform, or why there is none."""
    found: Library | str = f"there is none for a {platform.upper()}"
    for name in {"cpu": list(WIDTHS), "gpu": ["cuda"]}.get(platform, []):
        if isinstance(found := load_named(name), Library):
            break
    return found
