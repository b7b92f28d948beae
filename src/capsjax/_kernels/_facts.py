"""The facts that choose a path: the sizes, the library, and how a rule uses its votes."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._core import HeldVotes, Parents, Problem, reads
from capsjax._kernels._adapters import adapter_for
from capsjax._kernels._choice import EXPORTING, is_demanded, launch_shape, library_of
from capsjax._kernels._operation import Library
from capsjax._kernels._routing import size_obstacle
from capsjax._kernels._verdict import launch_shapes


class Needs(NamedTuple):
    """What a rule's equations do with the votes."""

    values: bool  # They read `Votes.values`.
    squares: bool  # They take moments or distances.


class Facts:
    """Facts about a problem. Given votes count as one row with no columns, and no weights."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.library = library_of(problem)
        self.is_on_cpu = isinstance(self.library, Library) and not self.library.is_cuda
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
        rule = adapter.options.rule
        reason = size_obstacle(self.library, rule, self.pose, problem.children, problem.dim)
        if reason or self.is_on_cpu:
            return reason
        if problem.is_given and batch.votes.shape[-2] != problem.parents:
            return "on a GPU it does not take votes that parents share"
        if not is_demanded() and self.kind not in launch_shapes():
            return f"capsjax check-device has not found it faster on this card for {self.kind}"
        return None

    @property
    def kind(self) -> str:
        """Which of `KINDS` the problem is, if a GPU's kernel takes it."""
        adapter = adapter_for(self.problem)
        layers = "4x4 layers" if self.pose == (4, 4, 4) else "other layers"
        source = "given votes" if self.problem.is_given else layers
        return f"{adapter if isinstance(adapter, str) else adapter.options.rule}, {source}"

    @property
    def launch_shape(self) -> int:
        """The launch shape that is being tried, or else the one that won on this card."""
        return 0 if self.is_on_cpu else launch_shape.value or launch_shapes().get(self.kind, 0)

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
class _Watched(HeldVotes):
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
