"""The operations of `Votes` in native code, each straight from the poses and the weights.

Every one of them, and its gradient, is one call of the sweep that `native/cpu_sweep.h` describes.
"""

import dataclasses
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from capsjax._core import Geometry, HeldVotes, keep
from capsjax._kernels._casting import cast_children_last
from capsjax._kernels._operation import Arrays, Library, Operation, Shape


@dataclasses.dataclass(frozen=True)
class _Sweep(Operation):
    """The operands are the kernel, the poses and the arguments of `HeldVotes.<name>`."""

    geometry: Geometry

    name = ""
    operands, shared = 3, 1
    moving: ClassVar[tuple[int, ...]] = (0, 1, 2)

    def in_jax(self, x: Arrays) -> Arrays:
        def one_example(poses: Array, *args: Array) -> PyTree:
            held = HeldVotes(cast_children_last(x[0], poses, self.geometry))
            return getattr(held, self.name)(*args)

        return jax.tree.leaves(jax.vmap(one_example)(*x[1:]))

    def per_parent(self, x: Arrays) -> Shape:
        kernel, poses = x[:2]
        positions = math.prod(self.geometry.out)
        dim = poses.shape[-2] * kernel.shape[-1]
        return (*poses.shape[:2], positions, kernel.shape[2], dim)

    def per_pair(self, x: Arrays) -> Shape:
        return (*self.per_parent(x)[:-1], math.prod(self.geometry.window) * x[1].shape[3])

    def sweep(self, x: Arrays, wanted: str, **given: Array) -> Arrays:
        """The results named in `wanted`, in the sweep's own order; the gradients are two."""
        names = wanted.split()
        nothing = jnp.zeros(0, jnp.float32)
        inputs = [given.get(k, nothing) for k in ("weights", "centres", "linear", "quadratic")]
        sizes = {
            "firsts": self.per_parent(x),
            "seconds": self.per_parent(x),
            "pairs": self.per_pair(x),
        }
        shapes = [shape if name in names else (0,) for name, shape in sizes.items()]
        has_gradients = "gradients" in names
        if has_gradients:
            shapes += [x[0].shape, x[1].shape]
        tables = self.geometry.cells(), self.geometry.positions()
        arguments = (*tables, *x[:2], *inputs)
        found = self.library.call("sweep", arguments, shapes, has_gradients=has_gradients)
        return [y for y in found if y.ndim > 1]


class _Sum(_Sweep):
    name = "weighted_sum"

    def shapes(self, x: Arrays) -> list[Shape]:
        return [self.per_parent(x)]

    def forward(self, x: Arrays, *, keep: bool) -> Arrays:
        return self.sweep(x, "firsts", weights=x[2])

    def backward(self, x: Arrays, kept: Arrays, cotangents: Arrays) -> Arrays:
        d_weights, *gradients = self.sweep(x, "pairs gradients", weights=x[2], linear=cotangents[0])
        return [*gradients, d_weights]


class _Agreement(_Sweep):
    name = "agreement"

    def shapes(self, x: Arrays) -> list[Shape]:
        return [self.per_pair(x)]

    def forward(self, x: Arrays, *, keep: bool) -> Arrays:
        return self.sweep(x, "pairs", linear=x[2])

    def backward(self, x: Arrays, kept: Arrays, cotangents: Arrays) -> Arrays:
        d_poses, *gradients = self.sweep(x, "firsts gradients", weights=cotangents[0], linear=x[2])
        return [*gradients, d_poses]


class _Moments(_Sweep):
    name = "moments"

    def shapes(self, x: Arrays) -> list[Shape]:
        return [self.per_parent(x)] * 2

    def kept_shapes(self, x: Arrays) -> list[Shape]:
        return [self.per_parent(x)]

    def forward(self, x: Arrays, *, keep: bool) -> Arrays:
        mean, variance = self.sweep(x, "firsts seconds", weights=x[2])
        return [mean, variance, mean] if keep else [mean, variance]

    def backward(self, x: Arrays, kept: Arrays, cotangents: Arrays) -> Arrays:
        mean = kept[0]
        d_mean, d_variance = cotangents
        about_mean, *gradients = self.sweep(
            x, "pairs gradients", weights=x[2], centres=mean, linear=d_mean, quadratic=d_variance
        )
        return [*gradients, about_mean + (mean * d_mean).sum(-1, keepdims=True)]


class _Distance(_Sweep):
    name = "distance"
    operands, moving = 4, (0, 1, 2, 3)

    def shapes(self, x: Arrays) -> list[Shape]:
        return [self.per_pair(x)]

    def forward(self, x: Arrays, *, keep: bool) -> Arrays:
        return self.sweep(x, "pairs", centres=x[2], quadratic=x[3])

    def backward(self, x: Arrays, kept: Arrays, cotangents: Arrays) -> Arrays:
        centres, scales = x[2:]
        gaps, d_scales, *gradients = self.sweep(
            x, "firsts seconds gradients", weights=cotangents[0], centres=centres, quadratic=scales
        )
        return [*gradients, -2 * scales * gaps, d_scales]


@dataclasses.dataclass(frozen=True)
class Swept(HeldVotes):
    """One example's votes, which native code makes again for each operation."""

    kernel: Array  # [own, J, Q, R]
    poses: Array  # [cells, types, P, Q]
    geometry: Geometry
    library: Library

    def weighted_sum(self, weights: Array) -> Array:
        return keep(self._apply(_Sum, weights)[0])

    def moments(self, shares: Array) -> tuple[Array, Array]:
        mean, variance = self._apply(_Moments, shares)
        return keep(mean), keep(variance)

    def agreement(self, poses: Array) -> Array:
        if poses.shape != self.values.shape[:-1]:
            return super().agreement(poses)
        return self._apply(_Agreement, poses)[0]

    def distance(self, centres: Array, scales: Array) -> Array:
        if not centres.shape == scales.shape == self.values.shape[:-1]:
            return super().distance(centres, scales)
        return self._apply(_Distance, centres, scales)[0]

    def _apply(self, kind: "type[_Sweep]", *args: Array) -> list[Array]:
        arrays = (x.astype(jnp.float32)[None] for x in (self.poses, *args))
        return [y[0] for y in kind(self.library, self.geometry)(self.kernel, *arrays)]
