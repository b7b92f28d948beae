"""The CUDA source, compiled for the CPU with `cuda/emulation.h`."""

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from capsjax._kernels import SOURCES
from capsjax._kernels._build import headers
from capsjax._kernels._libraries import register
from capsjax._kernels._operation import Library

EMULATION = Path(__file__).parent / "cuda"


@functools.cache
def emulated_library(name, change=None):
    """`change` is a file, a piece of its text, and what to put in that piece's place."""
    compiler = os.environ.get("CXX", "c++")
    if not shutil.which(compiler) or "LD_PRELOAD" in os.environ:
        pytest.skip("the emulation needs a compiler, and its stacks confuse the sanitizers")
    with tempfile.TemporaryDirectory() as folder:
        sources = Path(shutil.copytree(SOURCES, folder, dirs_exist_ok=True))
        if change:
            file, before, after = change
            text = (sources / file).read_text()
            assert text.count(before) == 1
            (sources / file).write_text(text.replace(before, after))
        flags = ["-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"]
        includes = ["-isystem", headers(), "-I", EMULATION, "-include", "emulation.h"]
        files = ["-x", "c++", sources / "cuda.cu", "-o", sources / "emulated.so"]
        subprocess.run([compiler, *flags, *includes, *files], check=True)
        library = Library(name, ctypes.CDLL(str(sources / "emulated.so")), "cpu", is_cuda=True)
    register(library)
    return library
