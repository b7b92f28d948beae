"""The functions and layers of `shapes.py` as a good JAX user would write them, in several forms."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from experiments.bench.geometry import ITERATIONS, LAMBDAS
from experiments.bench.shapes import WINDOW, Shape

Params = Mapping[str, Array]
Function = Callable[[Params], tuple[Array, Array]]


def forms(shape: Shape) -> dict[str, Function]:
    """Each maps the parameters and inputs to the parents' flat poses and their activations."""
    if shape.kind == "sequence":
        return {"einsum": _sequence}
    names = ["einsum", "broadcast"]
    if shape.kind == "mind":
        return {name: functools.partial(_mind, name) for name in names}
    if shape.kind == "class" and shape.rule == "dynamic":
        names.append("no votes")
    return {name: functools.partial(_route, shape, name) for name in names}


def _prepared(shape: Shape, params: Params) -> Array:
    squares = (params["poses"] ** 2).sum((-2, -1), keepdims=True)
    if shape.rule == "em":
        return params["poses"] * lax.rsqrt(squares / (shape.pose[0] * shape.pose[1]) + 1e-6)
    return params["poses"] * (params["activations"][..., None, None] * lax.rsqrt(squares))


def _windows(shape: Shape, x: Array) -> Array:
    """Turn `[batch, cells, ...]` into `[batch, positions, slots, ...]`."""
    positions = shape.grid[0] - WINDOW + 1
    return jnp.stack([x[:, slot : slot + positions] for slot in range(WINDOW)], 2)


def _votes(shape: Shape, params: Params) -> tuple[Array, Array]:
    """The votes, `[batch, positions, I, J, D]`, and the children's activations."""
    activations = params["activations"]
    if shape.kind == "function":
        return params["votes"][:, None], activations[:, None]
    poses = _prepared(shape, params)
    kernel = params["kernel"]
    positions = 1
    if shape.kind == "conv":
        votes = jnp.einsum("bnkipq,kijqr->bnkijpr", _windows(shape, poses), kernel)
        activations = _windows(shape, activations)
        positions = votes.shape[1]
    elif shape.kind == "summed":
        planes = jnp.moveaxis(poses, (3, 4), (1, 2)).reshape(-1, *shape.grid, shape.pose[1])
        kernel = kernel[:, :, 0].swapaxes(2, 3).reshape(WINDOW, WINDOW, shape.pose[1], -1)
        layout = ("NHWC", "HWIO", "NHWC")
        votes = lax.conv_general_dilated(planes, kernel, (1, 1), "VALID", None, None, layout)
        positions = votes.shape[1] * votes.shape[2]
        votes = votes.reshape(shape.batch, shape.types, shape.pose[0], positions, shape.parents, -1)
        votes = votes.transpose(0, 3, 1, 4, 2, 5)
        window, ones = (1, WINDOW, WINDOW, 1), (1,) * 4
        activations = (
            lax.reduce_window(activations, 0.0, lax.add, window, ones, "VALID") / WINDOW**2
        )
    else:
        votes = jnp.einsum("...ipq,ijqr->...ijpr", poses, kernel)
    votes = votes.reshape(shape.batch, positions, -1, shape.parents, shape.dim)
    return votes, activations.reshape(votes.shape[:3])


def _softmax(shape: Shape, logits: Array) -> Array:
    """Over each child's parents, in all the windows that hold it."""
    if shape.kind != "conv":
        return jax.nn.softmax(logits)

    def across(x: Array, combine: Callable[..., Array], fill: float) -> Array:
        x = x.reshape(*x.shape[:2], WINDOW, shape.types)
        margins = ([(0, 0), (slot, WINDOW - 1 - slot), (0, 0)] for slot in range(WINDOW))
        slots = (jnp.pad(x[:, :, k], pad, constant_values=fill) for k, pad in enumerate(margins))
        return _windows(shape, functools.reduce(combine, slots)).reshape(*logits.shape[:3], 1)

    weights = jnp.exp(logits - across(lax.stop_gradient(logits).max(-1), jnp.maximum, -np.inf))
    return weights / across(weights.sum(-1), jnp.add, 0)


def _uniform(shape: Shape, votes: Array) -> Array:
    if shape.kind != "conv":
        return jnp.full(votes.shape[:-1], 1 / shape.parents)
    return jnp.broadcast_to(_softmax(shape, jnp.zeros((1, *votes.shape[1:-1]))), votes.shape[:-1])


def _sum(form: str, weights: Array, votes: Array) -> Array:
    if form == "einsum":
        return jnp.einsum("bnij,bnijd->bnjd", weights, votes)
    return (weights[..., None] * votes).sum(2)


def _dot(form: str, votes: Array, poses: Array) -> Array:
    if form == "einsum":
        return jnp.einsum("bnijd,bnjd->bnij", votes, poses)
    return (votes * poses[:, :, None]).sum(-1)


def _route(shape: Shape, form: str, params: Params) -> tuple[Array, Array]:
    votes, activations = _votes(shape, params)
    if shape.rule == "em":
        return _em(shape, form, params, votes, activations)
    total = functools.partial(_sum, form, votes=votes)
    agreement = functools.partial(_dot, form, votes)
    if form == "no votes":
        poses = _prepared(shape, params)
        kernel = params["kernel"]

        def total(weights: Array) -> Array:
            mixed = jnp.einsum("bcij,bcipq->bijpq", weights.reshape(*poses.shape[:3], -1), poses)
            sums = jnp.einsum("bijpq,ijqr->bjpr", mixed, kernel)
            return sums.reshape(shape.batch, 1, shape.parents, -1)

        def agreement(parents: Array) -> Array:
            parents = parents.reshape(shape.batch, shape.parents, shape.pose[0], -1)
            pulled = jnp.einsum("bjpr,ijqr->bijpq", parents, kernel)
            return jnp.einsum("bcipq,bijpq->bcij", poses, pulled).reshape(votes.shape[:-1])

    logits = 0
    couplings = _uniform(shape, votes)
    scale = 1 / shape.grid[0] if shape.kind == "class" else 1
    if shape.kind == "conv":
        scale = votes.shape[2] / couplings[:1].sum((2, 3), keepdims=True)
    for iteration in range(1, ITERATIONS + 1):
        sums = total(couplings) * scale + params["bias"]
        squares = (sums**2).sum(-1, keepdims=True)
        parents = sums * jnp.sqrt(squares) / (1 + squares)
        if iteration < ITERATIONS:
            logits += agreement(parents)
            couplings = _softmax(shape, logits)
    return parents, jnp.linalg.norm(parents, axis=-1)


def _em(
    shape: Shape, form: str, params: Params, votes: Array, activations: Array
) -> tuple[Array, Array]:
    """A layer's rule has relative costs and damping, and the function has the paper's."""
    is_layer = shape.kind != "function"
    scores = 0
    couplings = _uniform(shape, votes)
    unit = shape.dim * couplings[:1].sum(2) if is_layer else 1
    for iteration, lam in enumerate(LAMBDAS, 1):
        weights = couplings * activations[..., None]
        mass = weights.sum(2)
        shares = weights / mass[:, :, None]
        mean = _sum(form, shares, votes)
        squares = (votes - mean[:, :, None]) ** 2
        variance = _sum(form, shares, squares) + 1
        log_width = jnp.log(variance).sum(-1) / 2
        cost = (shape.dim * params["beta_u"] + log_width) * mass / unit
        logits = lam * (1 if is_layer else 1e-4) * (params["beta_a"] - cost)
        if iteration < ITERATIONS:
            peak = jax.nn.log_sigmoid(logits) - log_width
            density = peak[:, :, None] - _dot(form, squares, 0.5 / variance)
            scores = scores + density / (ITERATIONS - 1) if is_layer else density
            couplings = _softmax(shape, scores)
    return mean, jax.nn.sigmoid(logits)


def mind_masks(batch: int, items: int, interests: int) -> tuple[np.ndarray, np.ndarray]:
    """The users' real items and interests, for histories of every length."""
    lengths = 2 + np.arange(batch)[:, None] % (items - 1)
    return np.arange(items) < lengths, np.arange(1, interests + 1) <= np.log2(lengths)


def _mind(form: str, params: Params) -> tuple[Array, Array]:
    votes, logits = params["votes"][:, :, 0], params["logits"]
    mask, parent_mask = mind_masks(*logits.shape)
    for iteration in range(1, ITERATIONS + 1):
        couplings = jax.nn.softmax(logits, where=parent_mask[:, None]) * mask[..., None]
        if form == "einsum":
            sums = jnp.einsum("bij,bid->bjd", couplings, votes)
        else:
            sums = (couplings[..., None] * votes[:, :, None]).sum(1)
        squares = (sums**2).sum(-1, keepdims=True) + 1e-20
        parents = sums * jnp.sqrt(squares) / (1 + squares)
        if iteration < ITERATIONS:
            logits += jnp.einsum("bid,bjd->bij", votes, parents)
    return parents, (squares / (1 + squares))[..., 0]


def _sequence(w: Params) -> tuple[Array, Array]:
    x = w["tokens"]
    z = x / x.shape[1] ** 0.5
    f = jax.nn.sigmoid(z @ w["w_a"] + w["b_a"])
    use, ignore = x @ w["w_use"] + w["b_use"], x @ w["w_ignore"] + w["b_ignore"]
    couplings = 1 / len(w["f1"])
    for iteration in (1, 2):
        phi = use * f * couplings - ignore * f * (1 - couplings)
        y = (jnp.einsum("bij,bid->bjd", phi, z) * w["f1"]) @ w["f2"]
        y = jax.nn.standardize(y + phi.sum(1)[..., None] * w["b_f"])
        if iteration == 1:
            scores = jnp.einsum("bid,bjd->bij", x, y @ w["g1"] * w["g2"] + w["b_g"])
            couplings = jax.nn.softmax(jax.nn.log_sigmoid(w["w_s"] * scores + w["b_s"]))
    return y, jax.nn.sigmoid(phi.sum(1) / x.shape[1] ** 0.5)
