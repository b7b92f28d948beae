"""Checks that a user's own model, loss and optimiser fit a run, and are those that it had."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import PyTree

from capsjax._errors import InputError
from capsjax._runs import Arrays, RunNetwork, arrays_of, modules_of
from capsjax._spec import Code, Request, RunSpec
from capsjax.data import Dataset
from capsjax.data._dataset import Batch
from capsjax.nn._routed import RoutedLayer
from capsjax.training._optimizer import CONVOLUTIONS
from capsjax.training._start import trained_names
from capsjax.training._step import nested


def check_parts(spec: RunSpec, network: RunNetwork, request: Request) -> None:
    """Refuse a model with the wrong output, or without the part that a given setting acts on."""
    model, given = network.template, request.given
    if request.code.model:
        spec.task().check_output(network.traced().out_info, (2, *network.input_shape))
    trained = trained_names(model, spec.settings.freeze)
    layers = [x for prefix, x in modules_of(model).items() if f"{prefix}kernel" in trained]
    by_muon = (RoutedLayer, *CONVOLUTIONS) if spec.muon_moves_convolutions else RoutedLayer
    needs = {
        "reconstruction_weight": (
            "attribute decoder that is an nn.Decoder",
            isinstance(getattr(model, "decoder", None), nnx.Module),
        ),
        "capsule_rate_factor": ("routed layer", any(isinstance(x, RoutedLayer) for x in layers)),
        "muon": (
            "convolution or routed layer to train",
            any(isinstance(x, by_muon) for x in layers),
        ),
        "weight_decay": ("kernel to train", any(name.endswith("kernel") for name in trained)),
        "freeze": ("weights to freeze", trained != arrays_of(model, nnx.Param).keys()),
    }
    for name, (part, is_there) in needs.items():
        if given.get(name) and not is_there:
            raise InputError(f"{name} would have no effect: the model has no {part}.")


def probe(spec: RunSpec, network: RunNetwork, code: Code, dataset: Dataset) -> dict[str, float]:
    """A number for a user's loss and optimiser, which shows that a run is resumed with others."""
    found = {}
    if code.loss:
        output = jax.tree.map(
            lambda x: np.linspace(0.1, 0.9, x.size, dtype=x.dtype).reshape(x.shape),
            network.traced().out_info,
        )
        batch = Batch(None, dataset.train.labels[[0, -1]])
        found["loss"] = jax.jit(spec.task(code.loss).main_loss)(None, output, batch, 0.0).sum()
    if code.optimizer:
        names = trained_names(network.template, spec.settings.freeze)
        shapes = {name: x for name, x in network.shapes.items() if name in names}
        found["optimizer"] = jax.jit(lambda: _first_moves(code.optimizer, shapes))()
    return {name: float(np.nan_to_num(x)) for name, x in found.items()}


def _first_moves(optimizer: optax.GradientTransformation, shapes: Arrays) -> jax.Array:
    """How far an optimiser moves the weights in its first steps, on made-up gradients."""
    params = nested({name: jnp.ones(x.shape, x.dtype) for name, x in shapes.items()})
    update = optax.with_extra_args_support(optimizer).update

    def step(state: optax.OptState, size: jax.Array) -> tuple[optax.OptState, PyTree]:
        grads = jax.tree.map(lambda x: x * size.astype(x.dtype), params)
        updates, state = update(grads, state, params, value=size)
        return state, sum(jnp.abs(x).mean(dtype=jnp.float32) for x in jax.tree.leaves(updates))

    return jax.lax.scan(step, optimizer.init(params), 1 / jnp.arange(1.0, 9.0))[1].sum()
