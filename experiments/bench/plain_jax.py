"""The networks in plain JAX: einsum votes, broadcast and sum, the whole batch at once."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax

from experiments.bench.geometry import ITERATIONS, LAMBDAS, class_offsets, window_cells

Params = Mapping[str, Array]
Gaussians = tuple[Array, Array, Array]  # Means, variances and activation logits.


def em_layer(
    params: Params,
    name: str,
    poses: Array,
    activations: Array,
    stride: int | None,
    offsets: Array | None = None,
    unroll: bool = False,
) -> tuple[Array, Array]:
    """A 3x3 layer on `[batch, side, side, types, 4, 4]`; with no stride, the class layer."""
    batch, side, _, types = activations.shape
    cells = window_cells(side, stride)  # [positions, slots]
    kernel = params[f"{name}/kernel"].reshape(-1, types, *params[f"{name}/kernel"].shape[-3:])
    beta_u, beta_a = (params[f"{name}/routing_params/{beta}"] for beta in ("beta_u", "beta_a"))
    poses = poses * lax.rsqrt((poses**2).mean((-2, -1), keepdims=True) + 1e-6)
    poses = poses.reshape(batch, -1, types, 4, 4)[:, cells]
    inputs = activations.reshape(batch, -1, types, 1)[:, cells]
    if stride is None:
        votes = jnp.einsum("bnkipq,ijqr->bnkijpr", poses, kernel[0]) + offsets
    else:
        votes = jnp.einsum("bnkipq,kijqr->bnkijpr", poses, kernel)
    votes = votes.reshape(*votes.shape[:-2], 16)

    def compete(logits: Array) -> Array:
        blank = jnp.zeros((len(logits), side * side, types))
        top = (blank - jnp.inf).at[:, cells].max(lax.stop_gradient(logits).max(-1))
        weights = jnp.exp(logits - top[:, cells, :, None])
        return weights / blank.at[:, cells].add(weights.sum(-1))[:, cells, :, None]

    def m_step(couplings: Array, lam: Array) -> Gaussians:
        r = (couplings * inputs)[..., None]
        mass = r.sum((2, 3), keepdims=True) + 1e-12
        mean = (r * votes).sum((2, 3), keepdims=True) / mass
        variance = (r * (votes - mean) ** 2).sum((2, 3), keepdims=True) / mass + 1.0
        cost = ((beta_u[:, None] + jnp.log(variance) / 2) * mass).mean(-1) / expected_mass
        return mean, variance, lam * (beta_a - cost)

    def iteration(t: Array, state: tuple[Gaussians, Array]) -> tuple[Gaussians, Array]:
        (mean, variance, logits), scores = state
        density = -((votes - mean) ** 2 / (2 * variance) + jnp.log(variance) / 2).sum(-1)
        scores += (jax.nn.log_sigmoid(logits) + density) / (ITERATIONS - 1)
        return m_step(compete(scores), jnp.array(LAMBDAS)[t]), scores

    uniform = compete(jnp.zeros((1, *votes.shape[1:-1])))
    expected_mass = uniform.sum((2, 3), keepdims=True)
    first = m_step(uniform, LAMBDAS[0]), jnp.zeros(votes.shape[:-1])
    unroll = unroll or jax.default_backend() != "cpu"  # It moves a third of the bytes on a GPU.
    (mean, _, logits), _ = lax.fori_loop(1, ITERATIONS, iteration, first, unroll=unroll)
    out = round(len(cells) ** 0.5)
    return mean.reshape(batch, out, out, -1, 4, 4), jax.nn.sigmoid(logits).reshape(
        batch, out, out, -1
    )


def _conv(params: Params, name: str, x: Array, stride: int) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(
        x, params[f"{name}/kernel"], (stride, stride), "VALID", dimension_numbers=layout
    )
    return y + params.get(f"{name}/bias", 0)


def matrix_network(params: Params, images: Array) -> tuple[Array, Array]:
    """The class poses and activations of `MatrixCapsNet`."""
    x = _conv(params, "primary/conv", jax.nn.relu(_conv(params, "conv", images, 2)), 1)
    types = x.shape[-1] // 17
    capsules = x[..., :-types].reshape(*x.shape[:-1], types, 4, 4), jax.nn.sigmoid(x[..., -types:])
    capsules = em_layer(params, "conv_capsules_1", *capsules, 2)
    capsules = em_layer(params, "conv_capsules_2", *capsules, 1)
    offsets = class_offsets(capsules[1].shape[1], images.shape[1])
    poses, activations = em_layer(params, "classes", *capsules, None, offsets)
    return poses[:, 0, 0], activations[:, 0, 0]


def _squash(s: Array) -> Array:
    squared = (s**2).sum(-1, keepdims=True)
    return s * jnp.sqrt(squared + 1e-20) / (1 + squared)


def capsnet(params: Params, images: Array) -> tuple[Array, Array]:
    """The class poses and activations of `CapsNet`."""
    x = _conv(params, "primary/conv", jax.nn.relu(_conv(params, "conv", images, 1)), 2)
    votes = jnp.einsum(
        "biq,ijqr->bijr", _squash(x.reshape(len(x), -1, 8)), params["classes/kernel"]
    )

    def parents(logits: Array) -> Array:
        total = (jax.nn.softmax(logits)[..., None] * votes).sum(1)
        return _squash(total + params["classes/routing_params/bias"])

    def iteration(_: Array, logits: Array) -> Array:
        return logits + (votes * parents(logits)[:, None]).sum(-1)

    poses = parents(lax.fori_loop(1, ITERATIONS, iteration, jnp.zeros(votes.shape[:-1])))
    return poses, jnp.linalg.norm(poses, axis=-1)


def matrix_loss(params: Params, images: Array, targets: Array) -> Array:
    """The spread loss at a margin of 0.5."""
    activations = matrix_network(params, images)[1]
    gaps = (activations * targets).sum(-1, keepdims=True) - activations
    return ((1 - targets) * jax.nn.relu(0.5 - gaps) ** 2).sum(-1).mean()


def capsnet_loss(params: Params, images: Array, targets: Array) -> Array:
    """The margin loss and the weighted reconstruction loss."""
    poses, lengths = capsnet(params, images)
    margin = targets * jax.nn.relu(0.9 - lengths) ** 2
    margin += 0.5 * (1 - targets) * jax.nn.relu(lengths - 0.1) ** 2
    x = (poses * targets[..., None]).reshape(len(poses), -1)
    for k, activate in enumerate((jax.nn.relu, jax.nn.relu, jax.nn.sigmoid)):
        x = activate(x @ params[f"decoder/layers/{k}/kernel"] + params[f"decoder/layers/{k}/bias"])
    return (margin.sum(-1) + 0.0005 * ((x - images.reshape(x.shape)) ** 2).sum(-1)).mean()
