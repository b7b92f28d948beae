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
from capsjax.routing._problem import (
    Batch,
    Children,
    Fusable,
    Outset,
    Request,
    Rule,
    Weights,
    zero_unless,
)
from capsjax.routing._votes import Votes

# Without votes to hold, a chunk's budget covers about this many values for each pair.
_VALUES_PER_PAIR = 4


def route(rule: Rule, geometry: Geometry, request: Request, weights: Weights, batch: Batch) -> Any:
    """Route children that vote through a kernel."""
    natural = jnp.result_type(batch.children.poses, weights.kernel, float)
    dtype = natural if request.dtype is None else jax.dtypes.canonicalize_dtype(request.dtype)
    wide = jnp.promote_types(dtype, jnp.float32)
    poses, kernel = (x.astype(dtype).astype(wide) for x in (batch.children.poses, weights.kernel))
    weights = Weights(kernel, weights.params, _floats_as(wide, weights.coordinates))
    batch = _settled(batch._replace(children=batch.children._replace(poses=poses)), wide)

    problem = _Problem(rule, geometry, request._replace(dtype=dtype), Chunking.current())
    sizes = problem.sizes(weights, batch)
    choice = choose(rule, sizes, functools.cache(lambda: problem.needs(weights, batch)))
    if choice.path in (Path.REMADE, Path.STORED):
        found = problem.by_kernel(choice, weights, batch)
    elif choice.path == Path.GIVEN:
        found = problem.by_product(choice, weights, batch)
    else:
        found = problem.by_equations(choice, weights, batch)
    return batch.outset.applied_to(found)


def route_given(
    rule: Rule, request: Request, params: Any, parents: int, votes: Array, batch: Batch
) -> Any:
    """Route votes `[E, I, J or 1, D]` of children `[E, I]`, whose poses may be None.

    The outset has no axis of positions yet.
    """
    examples, count, own_parents, dim = votes.shape
    votes, batch = jax.tree.map(lambda x: x[:, None], (votes, batch))
    batch = _settled(batch, votes.dtype)
    sizes = Sizes(examples, 1, count, parents, 1, 0, dim, 0, votes.dtype)
    sizes = sizes.with_outset(batch.outset)._replace(shares_votes=own_parents < parents)
    choice = choose(rule, sizes, lambda: Needs(values=True, squares=True))
    problem = _Problem(rule, Geometry(), request._replace(dtype=votes.dtype), Chunking.current())
    if choice.path == Path.GIVEN:
        found = problem.given_by_kernel(choice, params, parents, votes, batch)
    else:
        found = problem.given_by_equations(params, parents, votes, batch)
    return batch.outset.applied_to(found)


def _floats_as(dtype: Any, tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(dtype), tree)


def _settled(batch: Batch, dtype: Any) -> Batch:
    """The batch with its numbers in one type, and zeros under the parents' mask."""
    children, outset = batch
    poses, activations, coordinates, start, logits = _floats_as(
        dtype,
        (children.poses, children.activations, children.coordinates, outset.start, outset.logits),
    )
    if logits is not None and children.mask is not None:
        logits = jnp.where(children.mask[:, :, None], logits, 0.0)
    return Batch(
        Children(poses, activations, children.mask, coordinates),
        Outset(outset.mask, *outset.applied_to((start, logits))),
    )


def _with_coordinates(weights: Weights, children: Children) -> tuple[Array, Array]:
    """The kernel and the poses, with one more row and column whose product adds the coordinates."""
    kernel, poses, column = weights.kernel, children.poses, children.coordinates
    if weights.coordinates is not None:
        column = jnp.broadcast_to(weights.coordinates, poses.shape[:-1])
        column = column if children.mask is None else zero_unless(children.mask, column)
    if column is None:
        return kernel, poses
    last_column = jnp.eye(kernel.shape[-1], dtype=kernel.dtype)[-1]
    row = jnp.broadcast_to(last_column, kernel[..., :1, :].shape)
    return jnp.concatenate([kernel, row], -2), jnp.concatenate([poses, column[..., None]], -1)


@dataclasses.dataclass(frozen=True)
class _Problem:
    """All about a layer that is not an array. Under a mask, poses and activations are 0."""

    rule: Rule
    geometry: Geometry
    request: Request
    chunking: Chunking

    def sizes(self, weights: Weights, batch: Batch) -> Sizes:
        children = batch.children
        examples, _, types = children.activations.shape
        rows = children.poses.shape[-2]
        own, parents, columns, out_columns = weights.kernel.shape
        positions = math.prod(self.geometry.out)
        count = math.prod(self.geometry.window) * types
        pose = (rows, columns if children.coordinates is None else columns + 1, out_columns)
        sizes = Sizes(examples, positions, count, parents, *pose, own, self.request.dtype)
        return sizes.with_outset(batch.outset)

    def votes(self, source: Held, example: Batch) -> Votes:
        """One example's votes. Its children are `[cells, types]`."""
        (poses, activations, mask, _), outset = example
        mask = jnp.ones(activations.shape, bool) if mask is None else mask
        votes = Votes(
            source.values,
            fence(kernels.patches(activations, self.geometry)[:, None]),
            kernels.patches(mask, self.geometry)[:, None],
            None if poses is None else kernels.window_poses(poses, self.geometry),
            self.geometry,
        )
        return votes._from(
            source, parent_mask=outset.mask, start=outset.start, _logits=outset.logits
        )

    def _route_example(self, source: Held, params: Any, example: Batch) -> Any:
        votes = self.votes(source, example)
        found = self.request.of(self.rule(votes, params))
        if found.couplings is None:
            return found
        return found._replace(couplings=votes._per_pair(found.couplings))

    def needs(self, weights: Weights, batch: Batch) -> Needs:
        def equations(source: Held) -> Any:
            example = jax.tree.map(lambda x: jnp.zeros(x.shape[1:], x.dtype), batch)
            return self._route_example(source, weights.params, example)

        return survey(equations, self.sizes(weights, batch), weights.kernel.dtype)

    def by_equations(self, choice: Choice, weights: Weights, batch: Batch) -> Any:
        """Run the equations on each example, a chunk at a time."""
        sizes = self.sizes(weights, batch)
        geometry = self.geometry

        def route_example(weights: Weights, example: Batch) -> Any:
            kernel, poses = _with_coordinates(weights, example.children)
            values = kernels.cast_children_last(kernel, poses, geometry)
            source = Held(fence(values.astype(sizes.dtype)).astype(kernel.dtype))
            if choice.path == Path.FACTORED:
                poses = poses.reshape(-1, len(kernel), *poses.shape[2:])
                source = kernels.Factored(source.values, kernel, poses)
            elif choice.path == Path.SWEPT:
                mask = example.children.mask
                mask = jnp.ones(poses.shape[:2], bool) if mask is None else mask
                source = kernels.Swept(source.values, kernel, poses, geometry, choice.library, mask)
            return self._route_example(source, weights.params, example)

        if choice.path == Path.FACTORED:
            return jax.vmap(route_example, (None, 0))(weights, batch)
        per_pair = sizes.dim if choice.path == Path.HELD else _VALUES_PER_PAIR
        size = sizes.pairs * per_pair * weights.kernel.itemsize
        return kernels.map_in_chunks(route_example, weights, batch, size, self.chunking)

    def given_by_equations(self, params: Any, parents: int, votes: Array, batch: Batch) -> Any:
        """Run the equations on votes `[E, N, I, J or 1, D]`."""

        def route_example(params: Any, given: tuple[Array, Batch]) -> Any:
            votes, example = given
            if example.children.mask is not None:
                votes = zero_unless(kernels.patches(example.children.mask, self.geometry), votes)
            values = votes.transpose(0, 2, 3, 1)
            if votes.shape[2] < parents:
                values = jnp.broadcast_to(values, (1, parents, *values.shape[2:]))
                source: Held = kernels.Shared(values, votes[0, :, 0])
            else:
                source = Held(fence(example.outset.applied_to(values)))
            return self._route_example(source, params, example)

        _, positions, children, _, dim = votes.shape
        size = positions * children * parents * dim * votes.dtype.itemsize
        return kernels.map_in_chunks(route_example, params, (votes, batch), size, self.chunking)

    def by_product(self, choice: Choice, weights: Weights, batch: Batch) -> Parents:
        """Have XLA make the votes of a chunk, and the kernel route them."""
        sizes = self.sizes(weights, batch)

        def route_example(weights: Weights, example: Batch) -> Parents:
            kernel, poses = _with_coordinates(weights, example.children)
            votes = kernels.cast(kernel, poses, self.geometry)
            votes = votes.astype(self.request.dtype).astype(kernel.dtype)
            given = jax.tree.map(lambda x: x[None], (votes, example))
            found = self.given_by_kernel(choice, weights.params, sizes.parents, *given)
            return jax.tree.map(lambda x: kernels.keep(x[0]), found)

        size = sizes.pairs * sizes.dim * weights.kernel.itemsize
        return kernels.map_in_chunks(route_example, weights, batch, size, self.chunking)

    def given_by_kernel(
        self, choice: Choice, params: Any, parents: int, votes: Array, batch: Batch
    ) -> Parents:
        *lead, own_parents, dim = votes.shape
        kernel = jnp.zeros((0, parents, own_parents * dim, dim), votes.dtype)
        poses = votes.reshape(*lead, own_parents * dim)[..., None, :]
        children = batch.children._replace(poses=poses, coordinates=None)
        return self.by_kernel(choice, Weights(kernel, params), Batch(children, batch.outset))

    def by_kernel(self, choice: Choice, weights: Weights, batch: Batch) -> Parents:
        assert isinstance(self.rule, Fusable)
        if batch.children.coordinates is not None:
            kernel, poses = _with_coordinates(weights, batch.children)
            weights = weights._replace(kernel=kernel)
            batch = Batch(batch.children._replace(poses=poses, coordinates=None), batch.outset)
        options = self.rule.options._replace(bfloat16=self.request.dtype == jnp.bfloat16)
        wanted = self.request.variances, self.request.couplings
        source = Source[choice.path.name]
        operation = kernels.Route(choice.library, options, self.geometry, source, *wanted, self)
        operands = self._operands(self.rule, weights, batch)
        found = operation(*operands, is_demanded=kernels.is_demanded())
        return Parents(*(x if x.shape[-1] else None for x in found))

    def _operands(self, rule: Fusable, weights: Weights, batch: Batch) -> Operands:
        """Add what follows from the masks alone, which the kernel leaves to the equations."""
        kernel, params, coordinates = weights
        (poses, activations, mask, _), outset = batch
        sizes = self.sizes(weights, batch)
        each = (sizes.positions, sizes.parents)

        def scale(mask: Array, parent_mask: Array | None) -> Array:
            values = jnp.zeros((*each, sizes.dim, sizes.children), jnp.float32)
            example = Batch(Children(None, mask.astype(jnp.float32), mask), Outset(parent_mask))
            return rule.scale(self.votes(Held(values), example)).reshape(sizes.positions)

        parent_mask = jnp.zeros((sizes.examples, sizes.positions, 0), jnp.float32)
        parents: Any = sizes.parents
        if outset.mask is not None:
            parent_mask = outset.mask.astype(jnp.float32)
            parents = jnp.maximum(parent_mask[:, :1].sum(-1, keepdims=True), 1)
        holders = np.maximum(self.geometry.holders(), 1).astype(np.float32)[None, :, None]
        rivals = holders * parents + float(rule.options.leaky)
        log_first = jnp.zeros_like(activations) - jnp.log(rivals)
        if mask is None:
            scales = scale(jnp.ones(activations.shape[1:], bool), None)[None]
        else:
            scales = jax.vmap(scale)(mask, outset.mask)
            log_first = jnp.where(mask, log_first, -jnp.inf)
        offsets = jnp.zeros((0, sizes.dim), jnp.float32)
        if coordinates is not None:
            columns = [(0, 0), (0, 0), (sizes.out_columns - 1, 0)]
            offsets = jnp.pad(coordinates[..., None], columns).reshape(-1, sizes.dim)
        no_logits = jnp.zeros((sizes.examples, *each, 0), jnp.float32)
        return Operands(
            kernel,
            rule.pack(params, sizes.parents, sizes.dim, sizes.children).astype(jnp.float32),
            offsets,
            poses,
            activations if rule.options.uses_activations else jnp.ones_like(activations),
            log_first,
            scales + jnp.zeros_like(activations[:, :1, 0]),
            parent_mask,
            no_logits if outset.logits is None else outset.logits,
        )

    def __call__(self, x: Operands) -> Parents:
        """What the kernel must compute."""
        assert isinstance(self.rule, Fusable)
        params = self.rule.unpack(x.params)
        mask = x.log_first > -jnp.inf
        outset = Outset(
            mask=x.parent_mask > 0 if x.parent_mask.shape[-1] else None,
            logits=x.first_logits if x.first_logits.shape[-1] else None,
        )
        own, parents, entries, columns = x.kernel.shape
        if not own:
            votes = x.poses.reshape(*x.poses.shape[:3], entries // columns, columns)
            batch = Batch(Children(None, x.activations, mask), outset)
            return self.given_by_equations(params, parents, votes, batch)
        coordinates = x.offsets[:, columns - 1 :: columns] if len(x.offsets) else None
        weights = Weights(x.kernel, params, coordinates)
        batch = Batch(Children(x.poses, x.activations, mask), outset)
        with kernels.implementation("jax"):
            needs = functools.partial(self.needs, weights, batch)
            choice = choose(self.rule, self.sizes(weights, batch), needs)
        return self.by_equations(choice, weights, batch)
