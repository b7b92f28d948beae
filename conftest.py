"""Settings for the tests and the doctests."""

import gc
import importlib.metadata
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

# Through the environment, so that the processes that tests start get them too. The programs are
# tiny, so compiling them is what takes the time, and the results are kept for the next run.
_scratch = tempfile.TemporaryDirectory(prefix="capsjax-tests-")
os.environ["CAPSJAX_CACHE"] = _scratch.name
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent / ".compiled_cache"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # A flag that XLA lacks is fatal.
    _QUICK = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] = f"{_QUICK} {os.environ.get('XLA_FLAGS', '')}"
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import hypothesis  # noqa: E402
import jax  # noqa: E402
import jaxtyping  # noqa: E402

# Tracing makes millions of objects that stay, and a full collection walks them all.
gc.set_threshold(100_000, 20, 100)

_MAPPINGS, _MOST_MAPPINGS = Path("/proc/self/maps"), 25_000

# The modules whose annotations have shapes.
jaxtyping.install_import_hook("capsjax._core._votes", "beartype.beartype")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=15, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace: dict[str, Any]) -> None:
    doctest_namespace.update(jax=jax, jnp=jax.numpy)


@pytest.fixture(autouse=True, scope="module")
def _forget_programs() -> Iterator[None]:
    """Modules share their programs, until thousands would exhaust the system's memory mappings."""
    yield
    if not _MAPPINGS.exists() or _MAPPINGS.read_bytes().count(b"\n") > _MOST_MAPPINGS:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def float64() -> Iterator[None]:
    """Double precision, for comparisons with NumPy and with finite differences."""
    with jax.enable_x64(True):
        yield
