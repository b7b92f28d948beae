"""Times each kind of work by the kernel, by the equations and by plain JAX, in turns."""

import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

import capsjax
from capsjax._device_check import _plain
from capsjax._kernels import LAUNCH_SHAPES, Implementation, launch_shape

_ROUNDS, _SECONDS = 30, 3
_RULES = {
    "em": (capsjax.EMRouting(), _plain.em),
    "dynamic": (capsjax.DynamicRouting(), _plain.dynamic),
}
_SIDE, _TYPES = 7, 16  # Those of the benchmark's EM layer.

# From poses or votes, activations and a kernel to the parents' poses and activations.
_Work = Callable[[Array, Array, Array], PyTree]


def _windows(x: Array) -> Array:
    """`[n, side, side, types, ...]` as `[n * windows, 9 * types, ...]`."""
    room = _SIDE - 2
    slots = [x[:, i : i + room, j : j + room] for i in range(3) for j in range(3)]
    return jnp.stack(slots, 3).reshape(-1, 9 * _TYPES, *x.shape[4:])


def _work(kind: str, batch: int) -> tuple[_Work, _Work, list[tuple[int, ...]]]:
    """A kind of work by capsjax and by plain JAX, and the shapes of its three arguments."""
    name, source = kind.split(", ")
    rule, plain = _RULES[name]

    def convolve(poses: Array, activations: Array, kernel: Array) -> PyTree:
        return capsjax.route_conv(rule, capsjax.Capsules(poses, activations), kernel)

    def convolve_plainly(poses: Array, activations: Array, kernel: Array) -> PyTree:
        votes = jnp.einsum("nipq,ijqr->nijpr", _windows(poses), kernel.reshape(-1, _TYPES, 4, 4))
        return plain(votes.reshape(*votes.shape[:3], 16), _windows(activations))

    def connect(poses: Array, activations: Array, kernel: Array) -> PyTree:
        return capsjax.route_dense(rule, capsjax.Capsules(poses, activations), kernel)

    def connect_plainly(poses: Array, activations: Array, kernel: Array) -> PyTree:
        return plain(jnp.einsum("niq,ijqr->nijr", poses[:, :, 0], kernel), activations)

    def route(votes: Array, activations: Array, _: Array) -> PyTree:
        return capsjax.route(rule, votes, activations if name == "em" else None)[:2]

    if source == "4x4 layers":
        cells = (batch, _SIDE, _SIDE, _TYPES)
        return convolve, convolve_plainly, [(*cells, 4, 4), cells, (3, 3, _TYPES, _TYPES, 4, 4)]
    children = (batch, 1152)  # Those of CapsNet.
    if source == "other layers":
        return connect, connect_plainly, [(*children, 1, 8), children, (1152, 10, 8, 16)]
    return route, lambda votes, x, _: plain(votes, x), [(*children, 10, 16), children, (1,)]


def times(kind: str, with_kernel: bool, is_tiny: bool) -> dict[str, float]:
    """Median seconds, forward and backward. The kernel's are named by their launch shapes."""
    is_card = jax.default_backend() != "cpu"
    ours, plain, shapes = _work(kind, 2 if is_tiny else 256 if is_card else 16)
    random = np.random.default_rng(0)
    arguments = jax.device_put([random.random(shape, np.float32) / 2 for shape in shapes])

    def contender(
        work: _Work, implementation: Implementation, shape: int = 0
    ) -> Callable[[], float]:
        gradient = jax.jit(jax.grad(lambda *xs: sum(y.sum() for y in work(*xs)), (0, 1, 2)))

        def seconds() -> float:
            with capsjax.implementation(implementation), launch_shape(shape):
                start = time.perf_counter()
                jax.block_until_ready(gradient(*arguments))
                return time.perf_counter() - start

        return seconds

    contenders = {"equations": contender(ours, "jax"), "plain": contender(plain, "jax")}
    for shape in (LAUNCH_SHAPES if is_card else (0,)) if with_kernel else ():
        contenders[str(shape)] = contender(ours, "native", shape)
    found: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_ROUNDS):
        for name, seconds in contenders.items():
            if sum(found[name][1:]) < _SECONDS:
                found[name].append(seconds())
    return {name: statistics.median(x[1:]) for name, x in found.items()}  # The first compiles.
