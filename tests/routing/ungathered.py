"""Run with four devices: a sharded batch is routed where it lies."""

import re
import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding

import capsjax
from tests.helpers import assert_close, random_capsules

RANDOM = np.random.default_rng(0)
CHILDREN = random_capsules(24, 5, 2).replace(mask=RANDOM.random((24, 5)) < 0.8)
KERNEL = RANDOM.standard_normal((2, 2, 3, 3, 3), np.float32)


def conv(rule, **options):
    return lambda kernel, x: capsjax.route_conv(rule, x, kernel, **options).poses


def summed(kernel, x):
    return conv(capsjax.UniformRouting(), sum_window=True)(kernel[:, :1], x)


def function(kernel, x):
    return capsjax.dynamic_routing(x.poses[:, :, 0] * kernel[0, 0, 0, 0, 0], iterations=2).poses


def mesh_of(kind, *sizes):
    return jax.make_mesh(sizes, ("b", "model")[: len(sizes)], axis_types=(kind,) * len(sizes))


EM = conv(capsjax.EMRouting(iterations=2))
PLAIN = mesh_of(AxisType.Auto, 4)
CASES = [
    (EM, "auto", PLAIN),
    (EM, "jax", PLAIN),
    (EM, "auto", mesh_of(AxisType.Auto, 2, 2)),
    (EM, "auto", mesh_of(AxisType.Explicit, 4)),
    (EM, "jax", mesh_of(AxisType.Explicit, 4)),
    (conv(capsjax.SelfRouting()), "auto", PLAIN),
    (conv(capsjax.UniformRouting(), compete=False), "auto", PLAIN),
    (summed, "auto", PLAIN),
    (function, "auto", PLAIN),
    (function, "jax", PLAIN),
]

for layer, implementation, mesh in CASES:

    def loss(kernel, poses, x, layer=layer):
        return (layer(kernel, x.replace(poses=poses)) ** 2).sum()

    step = jax.value_and_grad(loss, (0, 1))
    args = KERNEL, CHILDREN.poses, CHILDREN
    batch = NamedSharding(mesh, jax.P("b"))
    shardings = NamedSharding(mesh, jax.P()), batch, batch
    expected = jax.jit(step)(*args)
    with capsjax.implementation(implementation), capsjax.chunking(5000):
        placed = jax.device_put(args, shardings)
        with jax.set_mesh(mesh if mesh.explicit_axes else None):
            programs = [jax.jit(step).lower(*placed).compile()]
        if layer is EM and mesh is PLAIN:
            programs.append(jax.jit(step, in_shardings=shardings).lower(*args).compile())
    for program in programs:
        text = program.as_text()
        moves = re.findall(r"all-gather|all-to-all|collective-permute", text)
        assert not moves and "all-reduce" in text, (layer, implementation, mesh, set(moves))
        assert_close(program(*placed), expected, 1e-3)
    print(".", end="", file=sys.stderr, flush=True)
print("none gathered")
