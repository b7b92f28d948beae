"""capsjax and plain JAX, set up to do the same work on the same numbers."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import capsjax
from capsjax import models, nn
from experiments.bench import plain_jax
from experiments.bench.by_shape import kernel_bytes
from experiments.bench.workloads import MATRIX_SIZES, OURS, Work

_ADAM = optax.adam(1e-6)
_OWN_RULE = Path(__file__).parents[2] / "examples" / "own_rule.py"


def _rule(work: Work) -> nn.Routing:
    if work.rule != "SoftKMeans":
        return getattr(nn, work.rule)()
    with mock.patch("capsjax.testing.check_routing"):  # The example's check is slow.
        return runpy.run_path(str(_OWN_RULE))["SoftKMeans"]()


def _module(work: Work, rule: nn.Routing) -> Any:
    rngs = nnx.Rngs(0)
    if work.network == "layer":
        layer = nn.ConvCapsules(16, 16, (3, 3), padding=work.padding, routing=rule, rngs=rngs)
        return nnx.Dict(layer=layer)
    if work.network == "capsnet":
        return models.CapsNet((28, 28, 1), 10, rngs=rngs)
    if work.network == "segcaps":
        return models.SegCaps((work.side, work.side, 1), 1, rngs=rngs)
    channels, types = MATRIX_SIZES[work.network]
    shape = (work.side, work.side, 1)
    return models.MatrixCapsNet(shape, 10, channels=channels, types=types, rngs=rngs)


def make_inputs(work: Work) -> tuple[dict[str, np.ndarray], tuple[np.ndarray, ...]]:
    """Seeded parameters and a batch. A layer's inputs count as parameters, to get gradients."""
    random = np.random.default_rng(0)
    state = nnx.to_flat_state(nnx.state(_module(work, _rule(work))))
    params = {"/".join(map(str, path)): np.asarray(x[...]) for path, x in state}
    if work.network == "layer":
        shape = (work.batch, *work.grid, 16)
        params["poses"] = random.standard_normal((*shape, 4, 4), np.float32)
        params["activations"] = random.random(shape, np.float32)
        return params, ()
    images = random.random((work.batch, work.side, work.side, 1), np.float32)
    if work.network == "segcaps":
        return params, (images, np.float32(images > 0.5))
    return params, (images, np.eye(10, dtype=np.float32)[random.integers(10, size=work.batch)])


def _capsjax_function(work: Work) -> Callable[..., Any]:
    rule = _rule(work)
    graph, state = nnx.split(nnx.eval_shape(lambda: _module(work, rule)))

    def function(params: Any, *batch: Any) -> Any:
        flat = nnx.to_flat_state(state)
        filled = [(path, x.replace(params["/".join(map(str, path))])) for path, x in flat]
        module = nnx.merge(graph, nnx.from_flat_state(filled))
        if work.network == "layer":
            return module["layer"](nn.Capsules(params["poses"], params["activations"]))
        images, targets = batch
        classes = module(images)
        if work.mode == "inference":
            return classes.activations
        if work.network == "segcaps":
            return jnp.square(classes.activations - targets).mean()
        if work.network != "capsnet":
            return capsjax.spread_loss(classes.activations, targets, 0.5).mean()
        error = capsjax.reconstruction_loss(module.decoder(classes, targets), images)
        return (capsjax.margin_loss(classes.activations, targets) + 0.0005 * error).mean()

    return function


def _plain_function(work: Work) -> Callable[..., Any]:
    if work.network == "layer":
        return lambda p: plain_jax.em_layer(
            p, "layer", p["poses"], p["activations"], 1, unroll=work.unroll
        )
    is_capsnet = work.network == "capsnet"
    if work.mode == "train":
        return plain_jax.capsnet_loss if is_capsnet else plain_jax.matrix_loss
    network = plain_jax.capsnet if is_capsnet else plain_jax.matrix_network
    return lambda params, images, _: network(params, images)[1]


def make_step(name: str, work: Work) -> Any:
    """A contender's jitted `(state, batch) -> (results, new state)`."""
    function = (_capsjax_function if name in OURS else _plain_function)(work)

    @capsjax.implementation("jax" if name == OURS[1] else "auto")
    @capsjax.chunking(work.budget)
    def step(state: Any, batch: Any) -> tuple[Any, Any]:
        params, moments = state
        if work.mode == "inference":
            return {"activations": function(params, *batch)}, ()
        if work.network == "layer":
            loss, grads = jax.value_and_grad(lambda p: sum((x**2).sum() for x in function(p)))(
                params
            )
            return {"loss": loss, **grads}, ()
        loss, grads = jax.value_and_grad(function)(params, *batch)
        updates, moments = _ADAM.update(grads, moments)
        return {"loss": loss}, (optax.apply_updates(params, updates), moments)

    return jax.jit(step, donate_argnums=(0,) if work.trains else ())


def first_state(work: Work, params: Any) -> Any:
    """The parameters, and Adam's moments if the work has an update."""
    return params, _ADAM.init(params) if work.trains else ()


class JaxContender:
    """Compiles when it is made; `step` does the work once and waits for it."""

    def __init__(self, name: str, work: Work, params: Any, batch: Any) -> None:
        self._trains = work.trains
        params, self._batch = jax.tree.map(jnp.array, (params, batch))
        self._state = first_state(work, params)
        self._compiled = make_step(name, work).lower(self._state, self._batch).compile()

    def step(self) -> None:
        """Do the work once."""
        self._output, state = jax.block_until_ready(self._compiled(self._state, self._batch))
        self._state = state or self._state

    def values(self) -> dict[str, np.ndarray]:
        """After the first step: its results and gradients."""
        grads = jax.tree.map(lambda x: 10 * x, self._state[1][0].mu) if self._trains else {}
        return jax.tree.map(np.array, self._output | grads)  # Adam's first moment is a tenth.

    def memory(self) -> dict[str, int | None]:
        """XLA's and the kernel's temporary memory, and the accelerator's peak."""
        planned = self._compiled.memory_analysis().temp_size_in_bytes
        return {
            "temporary_bytes": planned + kernel_bytes(),
            "device_peak_bytes": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
        }
