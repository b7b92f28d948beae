"""Compiles the native kernel. It needs jaxlib's headers and imports nothing of capsjax.

Installing the package calls this. As a script, it builds into the folder given, or beside the
sources. `CXX` names the compiler and `CXXFLAGS` adds flags. The CUDA library is built only on
request: `CAPSJAX_CUDA_ARCH` names the card (sm_90, or native), and `nvcc` must be on the path.
"""

import importlib.util
import os
import platform
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent / "native"

_X86_FLAGS = {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512f", "-mavx512dq", "-mfma"]}


def headers() -> Path:
    """The folder of XLA's headers."""
    jaxlib = importlib.util.find_spec("jaxlib")
    if jaxlib is None or jaxlib.origin is None:
        raise ModuleNotFoundError("Building capsjax's kernel needs jaxlib, for its headers.")
    return Path(jaxlib.origin).parent / "include"


def _own_runtime(compiler: list[str]) -> list[str]:
    """Link the C++ library in, since the process may have an older one, as conda's often is."""
    try:
        found = subprocess.check_output([*compiler, "-print-file-name=libstdc++.a"], text=True)
    except (OSError, subprocess.CalledProcessError):
        return []
    is_there = sys.platform == "linux" and Path(found.strip()).is_absolute()
    return ["-static-libstdc++", "-Wl,--exclude-libs,ALL"] if is_there else []


def cuda_command(nvcc: str, architecture: str) -> list[str]:
    """How to compile the CUDA library, but for where it goes."""
    return [
        *(nvcc, "-std=c++17", "-shared", "-isystem", str(headers())),
        *("-O3", "-fmad=false", "-ftz=true", f"-arch={architecture}"),
        *("-Xcompiler=-fPIC,-fvisibility=hidden", str(SOURCES / "cuda.cu")),
    ]


def _commands() -> dict[str, list[str]]:
    """How to compile each library that this machine can have."""
    common = ["-std=c++17", "-shared", "-isystem", str(headers())]
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    cpu = [
        *compiler,
        *_own_runtime(compiler),
        *common,
        *("-O2", "-fPIC", "-fvisibility=hidden", "-pthread", "-ffp-contract=off"),
        *("-fno-math-errno", *shlex.split(os.environ.get("CXXFLAGS", ""))),
        str(SOURCES / "cpu.cc"),
    ]
    commands = {"baseline": cpu}
    if platform.machine().lower() in ("x86_64", "amd64"):
        commands |= {name: cpu + flags for name, flags in _X86_FLAGS.items()}
    if architecture := os.environ.get("CAPSJAX_CUDA_ARCH"):
        commands["cuda"] = cuda_command("nvcc", architecture)
    return commands


def _failure(command: list[str]) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        return str(error)
    return None if done.returncode == 0 else done.stderr or f"{command[0]} failed."


def build(folder: Path) -> dict[str, str]:
    """Write `NAME.so` for each library, and return the errors of those that failed."""

    def compile_one(name: str, command: list[str]) -> str | None:
        # A running process may have the old file mapped, and a failure must not leave it in use.
        path = folder / f"{name}.so"
        path.unlink(missing_ok=True)
        return _failure([*command, "-o", str(path)])

    folder.mkdir(parents=True, exist_ok=True)
    commands = _commands()
    with ThreadPoolExecutor() as pool:
        errors = zip(commands, pool.map(compile_one, commands, commands.values()), strict=True)
    return {name: error for name, error in errors if error is not None}


if __name__ == "__main__":
    sys.exit("\n".join(build(Path(sys.argv[1]) if sys.argv[1:] else SOURCES).values()) or None)
