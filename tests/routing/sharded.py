"""Run with two devices: routing under shard_map and on explicitly sharded arrays."""

import jax
import numpy as np
from flax import nnx

import capsjax
from capsjax import nn
from tests.helpers import assert_close, random_capsules

mesh, batch = jax.make_mesh((2,), ("b",)), jax.P("b")
poses, activations = random_capsules(8, 4, 2)
kernel, beta = np.random.default_rng(0).standard_normal((2, 2, 3, 3, 2)), np.zeros(3)


def convolution(kernel, poses, activations):
    return capsjax.conv_em_routing(poses, activations, kernel, beta, beta, variance_floor=0.1).poses


def dense(kernel, poses, activations):
    votes = poses.transpose(0, 1, 4, 2, 3)[..., 0] * kernel[0, 0, 0, 0, 0]
    em = capsjax.em_routing(votes, activations[..., 0], beta, beta, variance_floor=0.1)
    return em.poses + capsjax.dynamic_routing(votes).poses


def value_and_gradient(function, *args):
    return jax.jit(jax.value_and_grad(lambda *xs: (function(*xs) ** 2).sum(), (0, 1)))(*args)


for function in (convolution, dense):
    expected = value_and_gradient(function, kernel, poses, activations)
    with jax.set_mesh(mesh):
        args = kernel, *jax.device_put((poses, activations), batch)
        mapped = jax.shard_map(function, in_specs=(jax.P(), batch, batch), out_specs=batch)
        assert_close(value_and_gradient(mapped, *args), expected, 1e-3)
        assert_close(value_and_gradient(function, *args), expected, 1e-3)


def by_function(votes, parent_mask):
    return capsjax.dynamic_routing(votes, parent_mask=parent_mask > 0).poses


def by_layer(poses, kernel):
    layer = nn.DenseCapsules(4, 2, pose_shape=(2, 3), rngs=nnx.Rngs(0))
    layer.kernel.set_value(kernel)
    return layer(nn.Capsules(poses, activations[..., 0])).poses


# Along the children and the parents, arrays are gathered.
votes, children, parents = poses[..., 0], jax.P(None, "b"), jax.P(None, None, "b")
for function, args, specs in (
    (by_function, (votes, np.ones((8, 2))), (children, batch)),
    (by_function, (votes, np.ones((8, 2))), (parents, jax.P(None, "b"))),
    (by_layer, (poses[:, :, 0], np.ones((4, 2, 3, 3))), (children, jax.P(None, "b"))),
):
    expected = value_and_gradient(function, *args)
    with jax.set_mesh(mesh):
        assert_close(value_and_gradient(function, *jax.device_put(args, specs)), expected, 1e-3)
print("all equal")
