"""Times capsjax beside the plain forms on one shape, in one process."""

import ctypes
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import capsjax
from capsjax import nn
from capsjax._kernels import load_library
from experiments.bench import plain_shapes
from experiments.bench.agreement import difference
from experiments.bench.geometry import LAMBDAS
from experiments.bench.shapes import WINDOW, Shape

_TOLERANCE = 2e-3
_SECONDS_EACH = 1.5


def _layer(shape: Shape) -> Any:
    if shape.kind == "sequence":
        return nn.SequenceCapsules(shape.pose[1], shape.parents, shape.dim, rngs=nnx.Rngs(0))
    rule = nn.EMRouting() if shape.rule == "em" else nn.DynamicRouting()
    options = {"pose_shape": shape.pose[:2], "out_columns": shape.pose[2], "routing": rule}
    sizes = (shape.types, shape.parents)
    rngs = nnx.Rngs(0)
    if shape.kind == "dense":
        return nn.DenseCapsules(*sizes, **options, rngs=rngs)
    if shape.kind == "class":
        return nn.ClassCapsules(
            *sizes, grid_rank=1, coordinate_addition=False, **options, rngs=rngs
        )
    window = (WINDOW,) * len(shape.grid)
    return nn.ConvCapsules(*sizes, window, sum_window=shape.kind == "summed", **options, rngs=rngs)


def make_params(shape: Shape) -> dict[str, np.ndarray]:
    """Seeded inputs and weights, of sizes that keep the couplings soft."""
    random = np.random.default_rng(0)
    children = (shape.batch, *shape.grid, shape.types)

    def normal(*sizes: int) -> np.ndarray:
        return random.standard_normal(sizes, np.float32)

    if shape.kind == "mind":
        return {
            "votes": normal(*children, 1, shape.dim) / 8,
            "logits": normal(*children, shape.parents),
        }
    if shape.kind == "sequence":
        weights = {name: np.asarray(x[...]) for name, x in _layer(shape).routing_params.items()}
        return weights | {"tokens": normal(*children, shape.pose[1])}
    params = {"activations": random.uniform(0.1, 1, children).astype(np.float32)}
    if shape.rule == "em":
        params |= {"beta_u": 0.1 * normal(shape.parents), "beta_a": 0.1 * normal(shape.parents)}
    else:
        params["bias"] = normal(shape.parents, shape.dim) / np.float32(shape.dim**0.5)
    if shape.kind == "function":
        return params | {
            "votes": normal(*children, shape.parents, shape.dim) / np.float32(shape.dim**0.5)
        }
    kernel = normal(*nnx.eval_shape(lambda: _layer(shape)).kernel.shape)
    kernel /= np.float32(shape.pose[1] * shape.pose[2]) ** 0.5
    return params | {"kernel": kernel, "poses": normal(*children, *shape.pose[:2])}


def ours(shape: Shape) -> Callable[[Mapping[str, jax.Array]], Any]:
    """capsjax as a function of `make_params`' arrays."""

    def function(params: Mapping[str, jax.Array]) -> Any:
        if shape.rule == "dynamic":
            return capsjax.dynamic_routing(params["votes"], bias=params["bias"])[:2]
        arrays = (params[name] for name in ("votes", "activations", "beta_u", "beta_a"))
        lambdas = [1e-4 * lam for lam in LAMBDAS]
        return capsjax.em_routing(*arrays, inverse_temperature=lambdas, variance_floor=1.0)[:2]

    def mind(params: Mapping[str, jax.Array]) -> Any:
        mask, parent_mask = plain_shapes.mind_masks(*params["logits"].shape)
        return capsjax.dynamic_routing(**params, mask=mask, parent_mask=parent_mask)[:2]

    def layer(params: Mapping[str, jax.Array]) -> Any:
        module = nnx.eval_shape(lambda: _layer(shape))
        for name, param in module.routing_params.items():
            param.set_value(params[name])
        if shape.kind == "sequence":
            return module(params["tokens"])
        module.kernel.set_value(params["kernel"])
        return module(nn.Capsules(params["poses"], params["activations"]))

    return {"function": function, "mind": mind}.get(shape.kind, layer)


def gradient_of(function: Callable[..., Any]) -> Any:
    """A jitted loss of the parents, and its gradient."""

    def loss(params: Any) -> jax.Array:
        poses, activations = function(params)
        return jnp.sin(poses + 1).sum() + jnp.square(activations).sum()

    return jax.jit(jax.value_and_grad(loss))


def kernel_bytes() -> int:
    """The most that the kernel's threads have held at once since this was last asked."""
    library = load_library(jax.default_backend())
    if isinstance(library, str) or library.is_cuda:
        return 0
    library.handle.capsjax_most_bytes.restype = ctypes.c_int64
    return library.handle.capsjax_most_bytes()


def _seconds(step: Callable[..., Any], params: Any) -> float:
    """One timing. A quick step is repeated, since the rival has emptied the caches."""
    seconds: list[float] = []
    while sum(seconds) < 0.02:
        start = time.perf_counter()
        jax.block_until_ready(step(params))
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def measure(shape: Shape, rounds: int) -> dict[str, dict[str, float]]:
    """Each contender's median time and temporary memory, once their values are seen to agree."""
    params = jax.device_put(make_params(shape))
    steps, results, reference = {}, {}, None
    for name, function in {"capsjax": ours(shape), **plain_shapes.forms(shape)}.items():
        step = steps[name] = gradient_of(function).lower(params).compile()
        loss, gradients = jax.device_get(step(params))
        values = {"loss": loss, **gradients}
        reference = reference or values
        error = difference(values, reference)
        if not error < _TOLERANCE * (1 if jax.default_backend() == "cpu" else 25):
            raise SystemExit(f"{shape.name}: {name} differs from capsjax by {error:.1e}.")
        memory = step.memory_analysis().temp_size_in_bytes + kernel_bytes()
        results[name] = {"relative_error": error, "temporary_bytes": memory}
    if shape.kind == "function":  # The floor: writing a gradient to fresh memory.
        steps["doubling"] = jax.jit(lambda x: 2 * x["votes"])
        results["doubling"] = {}
        steps["doubling"](params)
    timings: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, seconds in timings.items():
            if len(seconds) < 2 or sum(seconds) < _SECONDS_EACH:
                seconds.append(_seconds(steps[name], params))
    kernel_bytes()
    return {k: x | {"median_seconds": statistics.median(timings[k])} for k, x in results.items()}
