"""Says what a run computes on."""

import socket
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from capsjax import _kernels as kernels
from capsjax._runs import Network
from capsjax.data._internal import apply_model
from capsjax.nn._internal import RoutedLayer

_NVIDIA_CARDS = Path("/proc/driver/nvidia/gpus")


def describe_hardware(network: Network, mesh: Mesh) -> list[str]:
    """Lines that name the devices and the implementation, and warn of cards that lie idle."""
    device = mesh.devices.flat[0]
    kind = "the CPU" if device.platform == "cpu" else device.device_kind
    line = f"Training on {kind}" + (f" ({mesh.size} devices)" if mesh.size > 1 else "")
    if any(isinstance(x, RoutedLayer) for _, x in nnx.iter_modules(network.template)):
        line += f", implementation {_implementation(network, device.platform)}"
    lines = [f"{line}."]
    if jax.process_count() > 1:
        lines.append(f"Of the {jax.process_count()} hosts, {socket.gethostname()} keeps the run.")
    cards = len(list(_NVIDIA_CARDS.glob("*")))
    if cards and device.platform == "cpu" and jax.config.values["jax_platforms"] != "cpu":
        lines.append(
            "This machine has an NVIDIA card that JAX is not using. Install capsjax with its "
            "extra [cuda], or [cuda12] for a V100, a P100 or a driver older than 580."
        )
    return lines


def _implementation(network: Network, platform: str) -> str:
    library = kernels.load_library(platform)
    if kernels.is_declined() or isinstance(library, str):
        return "jax"
    try:
        with kernels.implementation("native"):
            jax.eval_shape(
                lambda x: apply_model(
                    network.skeleton.fill(x),
                    jnp.zeros((1, *network.input_shape)),
                    network.preprocessing,
                ),
                network.shapes,
            )
    except kernels.NoKernelError as error:
        return f"jax where the kernel does not apply ({error.reason})"
    return f"native ({library.name})"
