"""What the choice of a path depends on: sizes, the library, and what a rule does with its votes."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._core import Held, Parents, Problem, reads
from capsjax._kernels._adapters import adapter_for
from capsjax._kernels._choice import EXPORTING, library_of
from capsjax._kernels._operation import Library
from capsjax._kernels._routing import size_obstacle


class Needs(NamedTuple):
    """What a rule's equations do with the votes."""

    values: bool  # They read `Votes.values`.
    squares: bool  # They take moments or distances.


class Survey:
    """Facts about a problem. Given votes count as one row with no columns, and no weights."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.library = library_of(problem)
        self.is_on_cpu = isinstance(self.library, Library) and self.library.platform == "cpu"
        if problem.is_given:
            self.own_weights = 0
            self.pose = (1, 0, problem.parents * problem.dim)
        else:
            self.own_weights, _, columns, out_columns = problem.weights.kernel.shape
            if problem.batch.coordinates is not None:
                columns += 1
            self.pose = (problem.batch.poses.shape[-2], columns, out_columns)

    def __str__(self) -> str:
        problem = self.problem
        return (
            f"{type(problem.rule).__name__} on {problem.examples} examples, {problem.positions} "
            f"positions, {problem.children} children and {problem.parents} parents of {problem.dim}"
        )

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why the kernel cannot run the whole rule."""
        problem, batch = self.problem, self.problem.batch
        adapter = adapter_for(problem)
        if self.library == EXPORTING:
            return EXPORTING
        if isinstance(adapter, str):
            return adapter
        if isinstance(self.library, str):
            return self.library
        if batch.start is not None:
            return "it does not take first poses"
        if batch.pair_mask is not None:
            return "it does not take a pair mask"
        if batch.parent_mask is not None and not self.is_on_cpu:
            return "on a GPU it does not take a parent mask"
        return size_obstacle(self.library, adapter.options.rule, self.pose, problem.children)

    @functools.cached_property
    def needs(self) -> Needs:
        """Trace the rule, to see what it does with the votes."""
        problem = self.problem
        squares: list[bool] = []

        def route(values: Array) -> Parents:
            _, example = problem.blank_example()
            return problem.route_example(_Watched(values, squares), problem.weights.params, example)

        reads_values = reads(route, jax.eval_shape(problem.blank_example)[0])
        return Needs(reads_values, any(squares))


@dataclasses.dataclass(frozen=True)
class _Watched(Held):
    """Votes whose operations are only noted."""

    squares: list[bool]

    def weighted_sum(self, weights: Array) -> Array:
        return jnp.zeros(self.values.shape[:-1], self.values.dtype)

    def moments(self, shares: Array) -> tuple[Array, Array]:
        self.squares.append(True)
        return self.weighted_sum(shares), self.weighted_sum(shares)

    def agreement(self, poses: Array) -> Array:
        if poses.shape != self.values.shape[:-1]:
            return super().agreement(poses)
        return jnp.zeros((*poses.shape[:-1], self.values.shape[-1]), self.values.dtype)

    def distance(self, centres: Array, scales: Array) -> Array:
        self.squares.append(True)
        if not centres.shape == scales.shape == self.values.shape[:-1]:
            return super().distance(centres, scales)
        return self.agreement(centres)

    def biased(self, bias: Array, mask: Array) -> Held:
        self.squares.append(True)  # Nor has a bias a factored form.
        return self
