import jax
import pytest

import capsjax
from capsjax._kernels import _choice, _libraries
from tests.kernels.emulated import emulated_library

IS_GPU = jax.default_backend() == "gpu"


@pytest.fixture(scope="module")
def native():
    """Demand the kernel, where this install has one."""
    if isinstance(reason := _libraries.load_library(jax.default_backend()), str):
        pytest.skip(f"no native kernel: {reason}")


EMULATED = pytest.param("emulated", marks=pytest.mark.whole)
LIBRARIES = ["cuda", "jax"] if IS_GPU else [*_libraries.WIDTHS, EMULATED, "jax"]


@pytest.fixture(scope="module", params=LIBRARIES)
def library(request):
    """Each build of the kernel that this machine can run, and the JAX equations."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param != "jax":
            load = emulated_library if request.param == "emulated" else _libraries.load_named
            if isinstance(found := load(request.param), str):
                pytest.skip(found)
            patch.setattr(_choice, "load_library", lambda _: found)
        jax.clear_caches()
        yield request.param
    jax.clear_caches()


@pytest.fixture
def implementation(library):
    with capsjax.implementation("jax" if library == "jax" else "native"):
        yield library
