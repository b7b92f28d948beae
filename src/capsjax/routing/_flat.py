"""One layer's routing on flat arrays, along the path that `_paths` chooses.

E examples each have N positions, which route I children to J parents. The results are
`[E, N, J, ...]`, with None for those that were not requested.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from capsjax import _kernels as kernels
from capsjax._kernels import Chunking, Geometry, Held, Operands, Parents, Source, fence
from capsjax.routing._paths import Choice, Needs, Path, Sizes, choose, survey
from capsjax.routing._problem import Children, Fusable, Request, Rule, Weights
from capsjax.routing._votes import Votes

# Without votes to hold, a chunk's budget covers about this many values for each pair.
_VALUES_PER_PAIR = 4


def route(
    rule: Rule, geometry: Geometry, request: Request, weights: Weights, children: Children
) -> Any:
    """Route children that vote through a kernel."""
    natural = jnp.result_type(children.poses, weights.kernel, float)
    dtype = natural if request.dtype is None else jax.dtypes.canonicalize_dtype(request.dtype)
    wide = jnp.promote_types(dtype, jnp.float32)
    poses, kernel = (x.astype(dtype).astype(wide) for x in (children.poses, weights.kernel))
    coordinates = None if weights.coordinates is None else weights.coordinates.astype(wide)
    weights = Weights(kernel, weights.params, coordinates)
    children = Children(poses, children.activations.astype(wide), children.mask)

    problem = _Problem(rule, geometry, request._replace(dtype=dtype), Chunking.current())
    sizes = problem.sizes(weights, children)
    choice = choose(rule, sizes, functools.cache(lambda: problem.needs(weights, children)))
    if choice.path in (Path.REMADE, Path.STORED):
        return problem.by_kernel(choice, weights, children)
    if choice.path == Path.GIVEN:
        return problem.by_product(choice, weights, children)
    return problem.by_equations(choice, weights, children)


def route_given(rule: Rule, request: Request, params: Any, votes: Array, children: Children) -> Any:
    """Route votes `[E, I, J, D]` that children `[E, I]` have cast; their poses may be None."""
    examples, count, parents, dim = votes.shape
    sizes = Sizes(examples, 1, count, parents, 1, 0, dim, 0, votes.dtype)
    choice = choose(rule, sizes, lambda: Needs(values=True, squares=True))
    problem = _Problem(rule, Geometry(), request._replace(dtype=votes.dtype), Chunking.current())
    children = children._replace(activations=children.activations.astype(votes.dtype))
    votes, children = jax.tree.map(lambda x: x[:, None], (votes, children))
    if choice.path == Path.GIVEN:
        return problem.given_by_kernel(choice, params, votes, children)
    return problem.given_by_equations(params, votes, children)


def _with_coordinates(weights: Weights, poses: Array, mask: Array | None) -> tuple[Array, Array]:
    """The kernel and the poses, with one more row and column whose product adds the coordinates."""
    kernel, _, coordinates = weights
    if coordinates is None:
        return kernel, poses
    column = jnp.broadcast_to(coordinates, poses.shape[:-1])
    if mask is not None:
        column = jnp.where(mask[..., None], column, 0)
    row = jnp.broadcast_to(
        jnp.eye(kernel.shape[-1], dtype=kernel.dtype)[-1], kernel[..., :1, :].shape
    )
    return jnp.concatenate([kernel, row], -2), jnp.concatenate([poses, column[..., None]], -1)


@dataclasses.dataclass(frozen=True)
class _Problem:
    """All about a layer that is not an array. Under a mask, poses and activations are 0."""

    rule: Rule
    geometry: Geometry
    request: Request
    chunking: Chunking

    def sizes(self, weights: Weights, children: Children) -> Sizes:
        (examples, _, types), rows = children.activations.shape, children.poses.shape[-2]
        own, parents, columns, out_columns = weights.kernel.shape
        positions, count = math.prod(self.geometry.out), math.prod(self.geometry.window) * types
        pose = (rows, columns, out_columns)
        return Sizes(examples, positions, count, parents, *pose, own, self.request.dtype)

    def votes(self, source: Held, children: Children) -> Votes:
        """One example's votes. Its children are `[cells, types]`."""
        poses, activations, mask = children
        mask = jnp.ones(activations.shape, bool) if mask is None else mask
        return Votes._of(
            source,
            fence(kernels.patches(activations, self.geometry)[:, None]),
            kernels.patches(mask, self.geometry)[:, None],
            None if poses is None else kernels.window_poses(poses, self.geometry),
            self.geometry,
        )

    def _route_example(self, source: Held, params: Any, children: Children) -> Any:
        votes = self.votes(source, children)
        found = self.request.of(self.rule(votes, params))
        if found.couplings is None:
            return found
        return found._replace(couplings=votes._per_pair(found.couplings))

    def needs(self, weights: Weights, children: Children) -> Needs:
        def equations(source: Held) -> Any:
            example = jax.tree.map(lambda x: jnp.zeros(x.shape[1:], x.dtype), children)
            return self._route_example(source, weights.params, example)

        return survey(equations, self.sizes(weights, children), weights.kernel.dtype)

    def by_equations(self, choice: Choice, weights: Weights, children: Children) -> Any:
        """Run the equations on each example, a chunk at a time."""
        sizes, geometry = self.sizes(weights, children), self.geometry

        def route_example(weights: Weights, children: Children) -> Any:
            kernel, poses = _with_coordinates(weights, children.poses, children.mask)
            values = kernels.cast_children_last(kernel, poses, geometry)
            source = Held(fence(values.astype(sizes.dtype)).astype(kernel.dtype))
            if choice.path == Path.FACTORED:
                poses = poses.reshape(-1, len(kernel), *poses.shape[2:])
                source = kernels.Factored(source.values, kernel, poses)
            elif choice.path == Path.SWEPT:
                mask = jnp.ones(poses.shape[:2], bool) if children.mask is None else children.mask
                source = kernels.Swept(source.values, kernel, poses, geometry, choice.library, mask)
            return self._route_example(source, weights.params, children)

        if choice.path == Path.FACTORED:
            return jax.vmap(route_example, (None, 0))(weights, children)
        per_pair = sizes.dim if choice.path == Path.HELD else _VALUES_PER_PAIR
        size = sizes.pairs * per_pair * weights.kernel.itemsize
        return kernels.map_in_chunks(route_example, weights, children, size, self.chunking)

    def given_by_equations(self, params: Any, votes: Array, children: Children) -> Any:
        """Run the equations on votes `[E, N, I, J, D]`."""

        def route_example(params: Any, example: tuple[Array, Children]) -> Any:
            values, children = example
            values = values.transpose(0, 2, 3, 1)
            if children.mask is not None:
                is_real = kernels.patches(children.mask, self.geometry)
                values = jnp.where(is_real[:, None, None], values, 0)
            return self._route_example(Held(fence(values)), params, children)

        size = math.prod(votes.shape[1:]) * votes.dtype.itemsize
        return kernels.map_in_chunks(route_example, params, (votes, children), size, self.chunking)

    def by_product(self, choice: Choice, weights: Weights, children: Children) -> Parents:
        """Have XLA make the votes of a chunk, and the kernel route them."""

        def route_example(weights: Weights, children: Children) -> Parents:
            kernel, poses = _with_coordinates(weights, children.poses, children.mask)
            votes = kernels.cast(kernel, poses, self.geometry)
            votes = votes.astype(self.request.dtype).astype(kernel.dtype)
            batch = jax.tree.map(lambda x: x[None], children)
            found = self.given_by_kernel(choice, weights.params, votes[None], batch)
            return jax.tree.map(lambda x: kernels.keep(x[0]), found)

        sizes = self.sizes(weights, children)
        size = sizes.pairs * sizes.dim * weights.kernel.itemsize
        return kernels.map_in_chunks(route_example, weights, children, size, self.chunking)

    def given_by_kernel(
        self, choice: Choice, params: Any, votes: Array, children: Children
    ) -> Parents:
        *lead, parents, dim = votes.shape
        kernel = jnp.zeros((0, parents, parents * dim, dim), votes.dtype)
        poses = votes.reshape(*lead, 1, parents * dim)
        return self.by_kernel(choice, Weights(kernel, params), children._replace(poses=poses))

    def by_kernel(self, choice: Choice, weights: Weights, children: Children) -> Parents:
        assert isinstance(self.rule, Fusable)
        options = self.rule.options._replace(bfloat16=self.request.dtype == jnp.bfloat16)
        wanted = self.request.variances, self.request.couplings
        source = Source[choice.path.name]
        operation = kernels.Route(choice.library, options, self.geometry, source, *wanted, self)
        operands = self._operands(self.rule, weights, children)
        found = operation(*operands, is_demanded=kernels.is_demanded())
        return Parents(*(x if x.shape[-1] else None for x in found))

    def _operands(self, rule: Fusable, weights: Weights, children: Children) -> Operands:
        """Add what follows from the mask alone, which the kernel leaves to the equations."""
        kernel, params, coordinates = weights
        poses, activations, mask = children
        sizes = self.sizes(weights, children)

        def scale(mask: Array) -> Array:
            values = jnp.zeros(
                (sizes.positions, sizes.parents, sizes.dim, sizes.children), jnp.float32
            )
            votes = self.votes(Held(values), Children(None, mask.astype(jnp.float32), mask))
            return rule.scale(votes).reshape(sizes.positions)

        rivals = np.maximum(self.geometry.holders(), 1) * sizes.parents + rule.options.leaky
        log_first = jnp.zeros_like(activations) - np.log(rivals).astype(np.float32)[None, :, None]
        if mask is None:
            scales = scale(jnp.ones(activations.shape[1:], bool))[None]
        else:
            scales, log_first = jax.vmap(scale)(mask), jnp.where(mask, log_first, -jnp.inf)
        offsets = jnp.zeros((0, sizes.dim), jnp.float32)
        if coordinates is not None:
            columns = [(0, 0), (0, 0), (sizes.out_columns - 1, 0)]
            offsets = jnp.pad(coordinates[..., None], columns).reshape(-1, sizes.dim)
        return Operands(
            kernel,
            rule.pack(params, sizes.parents, sizes.dim, sizes.children).astype(jnp.float32),
            offsets,
            poses,
            activations if rule.options.uses_activations else jnp.ones_like(activations),
            log_first,
            scales + jnp.zeros_like(activations[:, :1, 0]),
        )

    def __call__(self, x: Operands) -> Parents:
        """What the kernel must compute."""
        assert isinstance(self.rule, Fusable)
        params, mask = self.rule.unpack(x.params), x.log_first > -jnp.inf
        own, parents, _, columns = x.kernel.shape
        if not own:
            votes = x.poses.reshape(*x.poses.shape[:3], parents, columns)
            return self.given_by_equations(params, votes, Children(None, x.activations, mask))
        coordinates = x.offsets[:, columns - 1 :: columns] if len(x.offsets) else None
        weights = Weights(x.kernel, params, coordinates)
        children = Children(x.poses, x.activations, mask)
        with kernels.implementation("jax"):
            needs = functools.partial(self.needs, weights, children)
            choice = choose(self.rule, self.sizes(weights, children), needs)
        return self.by_equations(choice, weights, children)
