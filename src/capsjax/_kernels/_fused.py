"""Has the native kernel run a whole rule: turns a problem into its operands, and back."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from capsjax._core import HeldVotes, Parents, Problem, RoutingInputs, Weights, keep, zero_unless
from capsjax._kernels._adapters import Adapter, adapter_for
from capsjax._kernels._casting import cast, with_coordinates
from capsjax._kernels._choice import is_demanded, library_of
from capsjax._kernels._chunks import Chunking, map_in_chunks
from capsjax._kernels._facts import Facts
from capsjax._kernels._operation import Library
from capsjax._kernels._routing import Operands, Results, Route, VoteSource
from capsjax._kernels._rows import declines_votes

Solver = Callable[[Problem], Parents]


def route(
    by_equations: Solver, source: VoteSource, problem: Problem, *, lanes_are_rows: bool = False
) -> Parents:
    """One call of the kernel. `by_equations` serves what it cannot, such as forward mode."""
    return _call(by_equations, source, problem, Facts(problem).launch_shape, lanes_are_rows)


def route_factored(by_equations: Solver, problem: Problem) -> Parents:
    """Have the kernel route with no votes, to which it could add coordinates."""
    kernel, poses = with_coordinates(problem.weights, problem.batch)
    weights = Weights(problem.weights.params, kernel)
    batch = problem.batch._replace(poses=poses, coordinates=None)
    problem = dataclasses.replace(problem, weights=weights, batch=batch)
    return route(by_equations, VoteSource.STORED, problem, lanes_are_rows=True)


def _call(
    by_equations: Solver,
    source: VoteSource,
    problem: Problem,
    launch_shape: int,
    lanes_are_rows: bool,
) -> Parents:
    adapter, library = adapter_for(problem), library_of(problem)
    assert isinstance(adapter, Adapter) and isinstance(library, Library)
    problem = adapter.kernel_part(problem)
    without_arrays = dataclasses.replace(problem, weights=Weights(None), batch=RoutingInputs())
    operation = Route(
        library,
        adapter.options._replace(bfloat16=problem.dtype == jnp.bfloat16),
        problem.geometry,
        source,
        variances=problem.wants_extras,
        couplings=problem.wants_couplings,
        equations=_Equations(by_equations, without_arrays, adapter, Chunking.current()),
        launch_shape=launch_shape,
        lanes_are_rows=lanes_are_rows,
    )
    found = operation(*_operands(problem, adapter), is_demanded=is_demanded())
    poses, *others = found
    results = Results(keep(poses), *(keep(x) if x.shape[-1] else None for x in others))
    parents = adapter.parents(zero_unless(problem.batch.parent_mask, results), problem)
    return parents if problem.wants_extras else dataclasses.replace(parents, extras={})


def route_products(by_equations: Solver, problem: Problem) -> Parents:
    """Have XLA make the votes of a chunk, and the kernel route them."""
    facts = Facts(problem)
    lanes_are_rows = declines_votes(facts) is None

    def route_example(weights: Weights, example: RoutingInputs) -> Parents:
        votes = cast(*with_coordinates(weights, example), problem.geometry)
        votes = votes.astype(problem.dtype).astype(problem.wide_dtype)
        example = example._replace(votes=votes, poses=None, coordinates=None)
        batch = jax.tree.map(lambda x: x[None], example)
        given = dataclasses.replace(problem, weights=Weights(weights.params), batch=batch)
        parents = _call(by_equations, VoteSource.GIVEN, given, facts.launch_shape, lanes_are_rows)
        return jax.tree.map(lambda x: x[0], parents)

    votes = problem.positions * problem.children * problem.parents * problem.dim
    size = votes * problem.wide_dtype.itemsize
    return map_in_chunks(route_example, problem.weights, problem.batch, size)


def _operands(problem: Problem, adapter: Adapter) -> Operands:
    """The problem's arrays, and what follows from which children and parents there are."""
    batch = problem.batch
    examples, positions, parents = problem.examples, problem.positions, problem.parents
    kernel, poses, offsets = _sources_of_votes(problem)

    def scale(example: RoutingInputs) -> Array:
        values = jnp.zeros((positions, parents, problem.dim, problem.children), jnp.float32)
        return adapter.scale(problem.votes(HeldVotes(values), example)).reshape(positions)

    parent_mask = jnp.zeros((examples, positions, 0), jnp.float32)
    real_parents: Array | int = parents
    if batch.parent_mask is not None:
        parent_mask = batch.parent_mask.astype(jnp.float32)
        real_parents = jnp.maximum(parent_mask[:, :1].sum(-1, keepdims=True), 1)
    holders = np.maximum(problem.geometry.holders(), 1).astype(np.float32)[None, :, None]
    rivals = holders * real_parents + float(adapter.options.leaky)
    log_first = jnp.zeros_like(batch.activations) - jnp.log(rivals)
    if batch.mask is None and not adapter.options.relative_beta:  # All examples are alike.
        scales = scale(
            RoutingInputs(activations=jnp.ones(batch.activations.shape[1:], jnp.float32))
        )[None]
    else:
        activations = jax.lax.stop_gradient(batch.activations)
        scales = jax.vmap(scale)(
            RoutingInputs(activations=activations, mask=batch.mask, parent_mask=batch.parent_mask)
        )
    if batch.mask is not None:
        log_first = jnp.where(batch.mask, log_first, -jnp.inf)
    no_logits = jnp.zeros((examples, positions, parents, 0), jnp.float32)
    return Operands(
        kernel,
        adapter.pack(problem).astype(jnp.float32),
        offsets,
        poses,
        batch.activations if adapter.options.uses_activations else jnp.ones_like(batch.activations),
        log_first,
        scales + jnp.zeros_like(batch.activations[:, :1, 0]),
        parent_mask,
        no_logits if batch.logits is None else batch.logits,
    )


def _sources_of_votes(problem: Problem) -> tuple[Array, Array, Array]:
    """The kernel, the poses and the offsets. Given votes take the poses' place."""
    weights, batch, dim = problem.weights, problem.batch, problem.dim
    no_offsets = jnp.zeros((0, dim), jnp.float32)
    if problem.is_given:
        *lead, parents, _ = batch.votes.shape
        kernel = jnp.zeros((0, problem.parents, parents * dim, dim), jnp.float32)
        return kernel, batch.votes.reshape(*lead, parents * dim)[..., None, :], no_offsets
    if weights.coordinates is None:
        return *with_coordinates(weights, batch), no_offsets
    columns = [(0, 0), (0, 0), (weights.kernel.shape[-1] - 1, 0)]
    offsets = jnp.pad(weights.coordinates[..., None], columns).reshape(-1, dim)
    return weights.kernel, batch.poses, offsets


@dataclasses.dataclass(frozen=True)
class _Equations:
    """What the kernel must compute, as a hashable function of its operands."""

    solve: Solver
    problem: Problem
    adapter: Adapter
    chunking: Chunking

    def __call__(self, x: Operands) -> Results:
        batch = RoutingInputs(
            activations=x.activations,
            mask=x.log_first > -jnp.inf,
            parent_mask=x.parent_mask > 0 if x.parent_mask.shape[-1] else None,
            logits=x.first_logits if x.first_logits.shape[-1] else None,
        )
        weights = Weights(self.adapter.unpack(x.params))
        own, _, entries, columns = x.kernel.shape
        if own:
            coordinates = x.offsets[:, columns - 1 :: columns] if len(x.offsets) else None
            weights = weights._replace(kernel=x.kernel, coordinates=coordinates)
            batch = batch._replace(poses=x.poses)
        else:
            votes = x.poses.reshape(*x.poses.shape[:3], entries // columns, columns)
            batch = batch._replace(votes=votes)
        with self.chunking.restored():
            parents = self.solve(dataclasses.replace(self.problem, weights=weights, batch=batch))
        return self.adapter.results(parents)
