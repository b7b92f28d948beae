"""The measurements. Each function runs in a process of its own, and returns plain values."""

import functools
import importlib.resources
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

import capsjax
from capsjax import models, nn
from capsjax._kernels import LAUNCH_SHAPES, Implementation, identity, launch_shape, load_library
from capsjax.routing import RULES

_Layer = nn.DenseCapsules | nn.ConvCapsules | nn.ClassCapsules
_EM = nn.EMRouting()
_PAPER = nn.EMRouting(normalize=False, variance_floor=0.01, inverse_temperature=0.05)


class _Case(NamedTuple):
    """A layer. With no stride it is a class layer, and with no grid a dense one."""

    rule: nn.Routing
    grid: tuple[int, ...]
    types: int
    parents: int
    stride: int | None = None
    padding: str = "VALID"
    batch: int = 3
    is_hard: bool = False
    pose: tuple[int, int, int] = (4, 4, 4)  # The rows, the columns, and the parents' columns.

    def layer(self) -> _Layer:
        kind: Callable[..., _Layer] = nn.DenseCapsules
        if self.stride:
            window = (3,) * len(self.grid)
            kind = functools.partial(
                nn.ConvCapsules, kernel_size=window, strides=self.stride, padding=self.padding
            )
        elif self.grid:
            kind = functools.partial(nn.ClassCapsules, grid_rank=len(self.grid))
        sizes = {"pose_shape": self.pose[:2], "out_columns": self.pose[2]}
        return kind(self.types, self.parents, **sizes, routing=self.rule, rngs=nnx.Rngs(0))

    def inputs(self) -> tuple[nn.Capsules, np.ndarray]:
        random = np.random.default_rng(0)
        shape = (self.batch, *self.grid, self.types)
        poses = random.standard_normal((*shape, *self.pose[:2]), np.float32)
        activations = random.uniform(0.1, 1, shape).astype(np.float32)
        mask = np.ones(shape, bool)
        if self.is_hard:  # Zeros, identical children, no activation, nearly none, and masks.
            poses[0], poses[1], activations[2], mask[3] = 0, 1, 0, False
            activations[4] *= 1e-13
            mask[5] = random.random(shape[1:]) < 0.6
            poses[~mask] = np.nan
        return nn.Capsules(jnp.asarray(poses), jnp.asarray(activations)), mask


_CASES = (
    _Case(_EM, (5, 4), 3, 5, 2, "SAME", 6, True),
    _Case(nn.DynamicRouting(iterations=2, leaky=True), (7,), 5, 3, 1, "SAME", 6, True),
    _Case(_PAPER, (), 37, 3, batch=6, is_hard=True),
    _Case(_EM, (12, 12), 8, 16, 2),  # The first and the last layer of matrix-small.
    _Case(_EM, (3, 3), 16, 10),
    _Case(_EM, (5, 5), 32, 32, 1),  # The widest of matrix.
    # On a GPU, these reach the kernel as given votes.
    _Case(nn.DynamicRouting(), (), 1152, 10, pose=(1, 8, 16)),
    _Case(_EM, (7,), 5, 3, 1, "SAME", 6, True, pose=(1, 8, 10)),
)


def machine() -> dict[str, Any]:
    """What the verdict will be stored under."""
    return identity()


def obstacle() -> str | None:
    """Why the kernel cannot be loaded."""
    found = load_library(jax.default_backend())
    return found if isinstance(found, str) else None


@jax.jit
def _gradient(layer: _Layer, children: nn.Capsules, mask: Array | None) -> PyTree:
    def score(layer: _Layer, children: nn.Capsules) -> tuple[ArrayLike, nn.Capsules]:
        parents = layer(children, mask=mask)
        weighted = (
            x * np.cos(np.arange(x.size, dtype=np.float32)).reshape(x.shape) for x in parents
        )
        return sum(x.sum() for x in weighted), parents

    return jax.grad(score, (0, 1), has_aux=True)(layer, children)


def _error(found: PyTree, expected: PyTree) -> float:
    """The largest relative error of any weight's gradient, or of any one example's array."""
    (weights, children), parents = found
    (true_weights, true_children), true_parents = expected
    examples, true_examples = (children, parents), (true_children, true_parents)
    pairs = list(zip(jax.tree.leaves(weights), jax.tree.leaves(true_weights), strict=True))
    for x, y in zip(jax.tree.leaves(examples), jax.tree.leaves(true_examples), strict=True):
        pairs += zip(x, y, strict=True)
    errors = [
        np.linalg.norm(np.float64(x) - y) / (np.linalg.norm(np.float64(y)) + 1e-2) for x, y in pairs
    ]
    return float(np.nan_to_num(errors, nan=np.inf).max())


def _results(
    case: _Case, implementation: Implementation, device: jax.Device, shape: int = 0
) -> PyTree:
    with capsjax.implementation(implementation), jax.default_matmul_precision("highest"):
        arguments = jax.device_put((case.layer(), *case.inputs()), device)
        with capsjax.chunking(platform=device.platform), launch_shape(shape):
            return jax.device_get(_gradient(*arguments))


def _largest(error: Callable[[_Case], float], cases: Sequence[_Case]) -> float:
    with ThreadPoolExecutor() as pool:  # Compiling is what takes the time.
        return max(pool.map(error, cases))


def kernel_error(is_tiny: bool) -> float:
    """The kernel's values and gradients against the equations': in each shape, on every card."""
    first, *others = jax.local_devices()
    trials = [(first, 0)]
    if first.platform == "gpu":
        trials += [(first, shape) for shape in LAUNCH_SHAPES] + [(card, 0) for card in others]

    def error(case: _Case) -> float:
        expected = _results(case, "jax", first)
        return max(_error(_results(case, "native", *trial), expected) for trial in trials)

    return _largest(error, _CASES[2:3] if is_tiny else _CASES)


def rules_error() -> float:
    """Every rule's equations on the device against the same on the CPU."""

    def error(case: _Case) -> float:
        devices = jax.local_devices()[0], jax.devices("cpu")[0]
        return _error(*(_results(case, "jax", device) for device in devices))

    return _largest(error, [_Case(rule(), (5, 4), 3, 5, 2, "SAME") for rule in RULES.values()])


def training(implementation: Implementation, is_tiny: bool) -> dict[str, float]:
    """Train matrix-small's network on the bundled digits: its step's seconds, and its accuracy."""
    with (importlib.resources.files("capsjax") / "data/sample/mnist.npz").open("rb") as file:
        digits = dict(np.load(file))
    images = digits["train_images"][..., None] / np.float32(255)
    labels = digits["train_labels"]
    steps, batch, side = (4, 8, 17) if is_tiny else (300, 32, 28)
    sizes: dict[str, Any] = {"channels": 64, "types": (8, 16, 16)}
    if is_tiny:
        sizes = {"channels": 4, "types": (2, 2, 2), "routing": nn.EMRouting(iterations=1)}
    graph, params = nnx.split(models.MatrixCapsNet((side, side, 1), 10, **sizes, rngs=nnx.Rngs(0)))
    optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, 0.01, steps // 10, steps))

    def loss(params: PyTree, images: Array, labels: Array) -> tuple[Array, Array]:
        activations = nnx.merge(graph, params)(images[:, :side, :side]).activations
        is_right = activations.argmax(-1) == labels
        return capsjax.spread_loss(activations, labels, 0.5).mean(), is_right

    @jax.jit
    def step(
        params: PyTree, state: optax.OptState, images: Array, labels: Array
    ) -> tuple[PyTree, optax.OptState, Array]:
        grads, is_right = jax.grad(loss, has_aux=True)(params, images, labels)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, is_right.mean()

    state = optimizer.init(params)
    times = []
    accuracies = []
    with capsjax.implementation(implementation):
        for rows in np.arange(steps * batch).reshape(steps, batch):  # Each digit is new.
            start = time.perf_counter()
            params, state, accuracy = step(params, state, images[rows], labels[rows])
            accuracies.append(float(accuracy))
            times.append(time.perf_counter() - start)
    return {"seconds": statistics.median(times[1:]), "accuracy": statistics.fmean(accuracies[-50:])}
