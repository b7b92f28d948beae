"""One layer's routing on flat arrays: by the native kernel if it applies, or by the equations.

E examples each have N positions, which route I children to J parents.
"""

import dataclasses
import math
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax import _kernels as kernels
from capsjax._kernels import Chunking, Operands, Options, Parents, contract, fence
from capsjax.routing._votes import Votes
from capsjax.routing._windows import Windows


@runtime_checkable
class Fusable(Protocol):
    """A rule that the native kernel knows. Like any rule, it is hashable."""

    def __call__(self, votes: Votes, params: Any, /) -> Parents: ...
    def activations(self, parents: Parents) -> Array: ...
    @property
    def options(self) -> Options: ...
    def scale(self, votes: Votes) -> Array: ...
    def pack(self, params: Any, parents: int, dim: int, /) -> Array: ...
    def unpack(self, params: Array) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Unfused:
    """A rule that only its equations can run, and why."""

    equations: Any
    reason: str

    def __call__(self, votes: Votes, params: Any) -> Parents:
        return self.equations(votes, params)


Rule = Fusable | Unfused


class Weights(NamedTuple):
    """What all the examples share."""

    kernel: Array  # [own, J, Q, R]; child i has the matrices of i % own.
    params: Any  # The rule's.
    offsets: Array | None = None  # [I, D], added to the votes.


class Children(NamedTuple):
    """A layer's input."""

    poses: Array  # [E, cells, types, P, Q]
    activations: Array  # [E, cells, types]
    mask: Array | None  # Likewise.


class Request(NamedTuple):
    """The votes' precision, and which of the optional results to return."""

    dtype: DTypeLike | None = None
    variances: bool = False
    couplings: bool = False


class Geometry(NamedTuple):
    """Which children a parent sees: a window of cells, or else the only cell there is."""

    windows: Windows | None = None
    shared_types: int | None = None  # Set if that cell is a whole grid with shared weights.

    def sizes(self, types: int) -> tuple[int, int]:
        """N and I."""
        if self.windows is None:
            return 1, types
        return math.prod(self.windows.out), math.prod(self.windows.window) * types

    def patches(self, x: Array) -> Array:
        """Turn `[..., cells, types]` into `[..., N, I]`."""
        return x if self.windows is None else kernels.patches(x, self.windows)


def route(
    rule: Rule, geometry: Geometry, request: Request, weights: Weights, children: Children
) -> Parents:
    """The parents, `[E, N, J, ...]`. Those that were not requested are None."""
    natural = jnp.result_type(children.poses, weights.kernel, float)
    dtype = natural if request.dtype is None else jax.dtypes.canonicalize_dtype(request.dtype)
    request, wide = request._replace(dtype=dtype), jnp.promote_types(dtype, jnp.float32)
    poses, activations, mask = children
    if mask is not None:
        poses = jnp.where(mask[..., None, None], poses, 0)
        activations = jnp.where(mask, activations, 0)
    poses, kernel = (x.astype(dtype).astype(wide) for x in (poses, weights.kernel))
    offsets = None if weights.offsets is None else weights.offsets.astype(wide)
    weights = Weights(kernel, weights.params, offsets)
    children = Children(poses, activations.astype(wide), mask)

    problem = _Problem(rule, geometry, request, Chunking.current())
    pose = (poses.shape[-2], kernel.shape[-2], kernel.shape[-1])
    library = choose_library(rule, dtype, pose, geometry.sizes(poses.shape[2])[1], poses.shape)
    if library is None:
        return problem.by_equations(weights, children)
    assert isinstance(rule, Fusable)
    options = rule.options._replace(bfloat16=dtype == jnp.bfloat16)
    spec = kernels.Spec(library, options, geometry.windows, request.variances, request.couplings)
    parents = kernels.route_fused(spec, problem, _operands(rule, geometry, weights, children))
    return problem.requested(parents._replace(logits=parents.logits if options.is_em else None))


def route_cast(
    rule: Rule, request: Request, params: Any, votes: Array, children: Children
) -> Parents:
    """`route` for votes `[E, I, J, D]` that children `[E, I]` have already cast; N is 1."""

    def by_equations(params: Any, example: tuple[Array, Children]) -> Parents:
        values, (poses, activations, mask) = jax.tree.map(lambda x: x[None], example)
        assert mask is not None
        poses = poses.reshape(*poses.shape[:2], -1).swapaxes(1, 2)
        held = Votes(
            fence(values.transpose(0, 2, 3, 1)), activations[:, None], mask[:, None], poses
        )
        found = rule(held, params)
        return found._replace(couplings=held._per_pair(found.couplings))

    settings, size = Chunking.current(), math.prod(votes.shape[1:]) * votes.dtype.itemsize
    kernels.decline("it does not sum windows before routing")
    if isinstance(rule, Fusable) and not rule.options.is_em and not kernels.is_declined():
        assert children.mask is not None
        bias = rule.pack(params, *votes.shape[2:])
        found = kernels.route_across(rule.options, bias, votes, children.mask, settings)
    else:
        found = kernels.map_in_chunks(by_equations, params, (votes, children), size, settings)
    return found._replace(variances=None, couplings=found.couplings if request.couplings else None)


def choose_library(
    rule: Rule, dtype: DTypeLike, pose: tuple[int, int, int], children: int, sizes: tuple[Any, ...]
) -> kernels.Library | None:
    """The kernel's library for a layer whose input has these `sizes`, if it applies."""
    if any(map(jax.export.is_symbolic_dim, sizes)):
        return None  # This is an export.
    if isinstance(rule, Unfused):
        kernels.decline(rule.reason)
        return None
    return kernels.choose_library(dtype, pose, children)


def _operands(rule: Fusable, geometry: Geometry, weights: Weights, children: Children) -> Operands:
    """Add what follows from the mask alone, which the kernel leaves to the equations."""
    kernel, params, offsets = weights
    poses, activations, mask = children
    parents, dim = kernel.shape[1], poses.shape[-2] * kernel.shape[-1]
    positions, count = geometry.sizes(poses.shape[2])

    def scale(mask: Array) -> Array:
        values = jnp.zeros((positions, parents, dim, count), jnp.float32)
        votes = Votes(values, values[:, :1, 0], geometry.patches(mask)[:, None], None, *geometry)
        return rule.scale(votes).reshape(positions)

    holders = np.ones(1) if geometry.windows is None else geometry.windows.holders()
    rivals = np.maximum(holders, 1) * parents + rule.options.leaky
    log_first = jnp.zeros_like(activations) - np.log(rivals).astype(np.float32)[None, :, None]
    if mask is None:
        scales = scale(jnp.ones(activations.shape[1:], bool))[None]
    else:
        scales, log_first = jax.vmap(scale)(mask), jnp.where(mask, log_first, -jnp.inf)
    return Operands(
        kernel,
        rule.pack(params, parents, dim).astype(jnp.float32),
        jnp.zeros((0, dim), jnp.float32) if offsets is None else offsets,
        poses,
        activations,
        log_first,
        scales + jnp.zeros_like(activations[:, :1, 0]),
    )


@dataclasses.dataclass(frozen=True)
class _Problem:
    rule: Rule
    geometry: Geometry
    request: Request
    chunking: Chunking

    def __call__(self, x: Operands) -> Parents:
        """What the kernel must compute."""
        assert isinstance(self.rule, Fusable)
        offsets = x.offsets if len(x.offsets) else None
        weights = Weights(x.kernel, self.rule.unpack(x.params), offsets)
        return self.by_equations(weights, Children(x.poses, x.activations, x.log_first > -jnp.inf))

    def requested(self, parents: Parents) -> Parents:
        return parents._replace(
            variances=parents.variances if self.request.variances else None,
            couplings=parents.couplings if self.request.couplings else None,
        )

    def by_equations(self, weights: Weights, children: Children) -> Parents:
        """Make the votes and route them, a chunk of examples at a time, with the children last."""
        kernel, params, offsets = weights
        *flat, rows, columns = children.poses.shape
        positions, count = self.geometry.sizes(flat[2])
        kernel = jnp.tile(kernel, (count // kernel.shape[0], 1, 1, 1)).transpose(1, 2, 3, 0)
        weights = Weights(fence(kernel), params, None if offsets is None else offsets.T)
        poses = jnp.moveaxis(children.poses.reshape(*flat, rows * columns), -1, 1)
        size = positions * count * len(kernel) * rows * kernel.shape[2] * kernel.dtype.itemsize
        examples = children._replace(poses=poses)
        return kernels.map_in_chunks(self._route_example, weights, examples, size, self.chunking)

    def _route_example(self, weights: Weights, children: Children) -> Parents:
        kernel, params, offsets = weights  # [J, Q, R, I] and [D, I]
        poses, activations, mask = children  # [P * Q, cells, types]
        parents, columns, _, count = kernel.shape
        patches = self.geometry.patches
        mask = patches(jnp.ones(activations.shape, bool) if mask is None else mask)[:, None]
        poses = fence(patches(poses).swapaxes(0, 1))  # [N, P * Q, I]
        matrices = poses.reshape(len(poses), 1, -1, columns, 1, count)
        values = contract(matrices, kernel[None, :, None], axis=3)  # [N, J, P, R, I]
        values = values.reshape(len(poses), parents, -1, count)
        if offsets is not None:
            values = values + jnp.where(mask, offsets[None], 0)[:, None]
        values = fence(values.astype(self.request.dtype)).astype(kernel.dtype)
        votes = Votes(values, fence(patches(activations)[:, None]), mask, poses, *self.geometry)
        found = self.requested(self.rule(votes, params))
        if found.couplings is None:
            return found
        return found._replace(couplings=votes._per_pair(found.couplings))
