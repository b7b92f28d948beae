"""Builds the CUDA library with the toolkit's compiler, or with that of the extra `cuda`."""

import shutil
import sys
from pathlib import Path

from capsjax._device_check._process import PartError, run_within
from capsjax._kernels import SOURCES, cuda_command

_SECONDS = 300


def compilers() -> list[Path]:
    """Every nvcc that can be found, the toolkit's first."""
    toolkit = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
    packaged = (x for folder in sys.path for x in sorted(Path(folder).glob("nvidia/*/bin/nvcc")))
    return [*map(Path, filter(None, [toolkit])), *packaged]


def build_cuda(folder: Path, architecture: str, candidates: list[Path]) -> None:
    """Write `cuda.so`. A toolkit may be too old for the card, so each compiler is tried."""
    folder.mkdir(parents=True, exist_ok=True)
    library, unfinished = folder / "cuda.so", folder / "cuda.unfinished.so"
    failure = PartError(
        "there is no nvcc, which the extra `cuda12` does not bring; install the CUDA toolkit, or "
        "the extra `cuda` if the driver is of version 580 or later"
    )
    for nvcc in candidates:
        paths = ["-L", str(nvcc.parents[1] / "lib"), "-o", str(unfinished)]
        try:
            run_within([*cuda_command(str(nvcc), architecture), *paths], _SECONDS, {})
        except PartError as error:
            failure = PartError(f"nvcc failed: {error}")
        else:
            unfinished.replace(library)
            return
    if not (SOURCES / "cuda.so").exists():
        raise failure
    shutil.copy(SOURCES / "cuda.so", library)  # It was built with CAPSJAX_CUDA_ARCH.
