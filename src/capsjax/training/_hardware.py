"""Says what a run computes on."""

import contextlib
import socket
from pathlib import Path

import jax
from jax.sharding import Mesh

from capsjax import _kernels as kernels
from capsjax._devices import is_same_on_all_hosts, on_any_host
from capsjax._runs import RunNetwork, modules_of
from capsjax.nn._routed import RoutedLayer

_NVIDIA_CARDS = Path("/proc/driver/nvidia/gpus")


def describe_hardware(network: RunNetwork, mesh: Mesh) -> list[str]:
    """Lines that name the devices and the implementation, and warn of cards that lie idle."""
    device = mesh.devices.flat[0]
    kind = "the CPU" if device.platform == "cpu" else device.device_kind
    line = f"Training on {kind}" + (f" ({mesh.size} devices)" if mesh.size > 1 else "")
    is_routed = bool(modules_of(network.template, RoutedLayer))
    if is_routed:
        line += f", implementation {_implementation(network, device.platform)}"
    lines = [f"{line}."]
    wants_kernel = is_routed and not kernels.is_declined()
    if wants_kernel and kernels.load_library(device.platform) == kernels.UNCHECKED:
        lines.append(
            "capsjax check-device would build the GPU kernel, test and time it on this card, and "
            "have later runs use it if it is right and faster."
        )
    if jax.process_count() > 1:
        lines.append(f"Of the {jax.process_count()} hosts, {socket.gethostname()} keeps the run.")
    cards = len(list(_NVIDIA_CARDS.glob("*")))
    if cards and device.platform == "cpu" and jax.config.values["jax_platforms"] != "cpu":
        lines.append(
            "This machine has an NVIDIA card that JAX is not using. Install capsjax with its "
            "extra [cuda], or [cuda12] for a V100, a P100 or a driver older than 580."
        )
    return lines


def common_implementation() -> contextlib.AbstractContextManager[None]:
    """Have several hosts use the kernel only if all of them can, since they need one program."""
    if jax.process_count() == 1:
        return contextlib.nullcontext()
    lacks_kernel = isinstance(kernels.load_library(jax.default_backend()), str)
    has_other_verdict = not is_same_on_all_hosts(str(kernels.launch_shapes()))
    declines = lacks_kernel or has_other_verdict or kernels.is_declined()
    if on_any_host(int(declines)) and not kernels.is_demanded():
        return kernels.implementation("jax")
    return contextlib.nullcontext()


def _implementation(network: RunNetwork, platform: str) -> str:
    library = kernels.load_library(platform)
    if kernels.is_declined() or isinstance(library, str):
        return "jax"
    if library.is_cuda and not kernels.is_demanded():
        won = "; ".join(kernels.launch_shapes())
        return f"native (cuda) for {won}, and otherwise jax" if won else "jax"
    try:
        with kernels.implementation("native"):
            network.traced()
    except kernels.NoKernelError as error:
        return f"jax where the kernel does not apply ({error.reason})"
    return f"native ({library.name})"
