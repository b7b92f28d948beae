"""The built-in rules: their settings, parameters and first values."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax._checks import check_count
from capsjax.nn._routing import Fused, LayerShape, Routing
from capsjax.routing._dynamic import Dynamic
from capsjax.routing._em import EM, lambda_schedule
from capsjax.routing._inverted_attention import route_inverted_attention
from capsjax.routing._self_attention import route_self_attention
from capsjax.routing._self_routing import route_self
from capsjax.routing._variational import route_variational
from capsjax.routing._vectors import standardize, unit_rms, with_length
from capsjax.routing._votes import Votes

Params = Mapping[str, Array]
Parents = tuple[Array, Array, Array]
_description = dataclasses.dataclass(frozen=True, kw_only=True)


@_description
class _Iterative:
    iterations: int = 3
    stop_gradient: bool = False

    def __post_init__(self) -> None:
        check_count("iterations", self.iterations)


class _Summing(Routing):
    """A rule whose activation is the length of a sum of votes."""

    # The first length of that sum, in children's lengths. Below 2, `squash` makes lengths shrink
    # from layer to layer until they vanish.
    _gain: ClassVar[float] = 2.5
    # The limit on the first length of a single vote. Long votes make the couplings hard at once,
    # which saturates the parents; a whole grid of like votes in a class layer does so sooner.
    _longest_vote: ClassVar[float] = 3.0
    _longest_shared_vote: ClassVar[float] = 2.0

    def init_kernel(self, key: Array, shape: LayerShape) -> Array:
        vote = shape.parents / math.sqrt(shape.own_weights)
        limit = self._longest_shared_vote if shape.shared else self._longest_vote
        return min(self._gain, limit / vote) * super().init_kernel(key, shape)

    def prepare(self, poses: Array, activations: Array) -> Array:
        # Nothing changes for squashed children; any others become vector capsules.
        return with_length(poses, activations)


class _Averaging(Routing):
    """A rule whose pose is a mean of the votes, and so independent of the layer's sizes."""

    def init_kernel(self, key: Array, shape: LayerShape) -> Array:
        noise = jax.random.normal(key, shape.kernel) * (0.6 / math.sqrt(shape.in_columns))
        return jnp.eye(shape.in_columns, shape.out_columns)[None, None] + noise

    def prepare(self, poses: Array, activations: Array) -> Array:
        return unit_rms(poses)


def _betas(shape: LayerShape, beta_u: float = 0.0, beta_a: float = 0.0) -> dict[str, Array]:
    return {"beta_u": jnp.full(shape.parents, beta_u), "beta_a": jnp.full(shape.parents, beta_a)}


@_description
class UniformRouting(Fused, _Summing):
    """No routing: `capsjax.uniform_routing`, the control in any comparison."""

    _longest_vote = _longest_shared_vote = math.inf  # Nothing here responds to a vote's length.

    def _fusable(self, params: Params) -> tuple[Dynamic, Any]:
        return Dynamic(iterations=1), None


@_description
class DynamicRouting(_Iterative, Fused, _Summing):
    """`capsjax.dynamic_routing`. A child votes with its pose scaled to its activation.

    Attributes:
        iterations: How often the parents are computed.
        stop_gradient: Treat the couplings as constants when differentiating.
        use_bias: Learn a bias per parent type, as the authors' code does.
        leaky: Let a child choose no parent.
    """

    use_bias: bool = True
    leaky: bool = False

    def init(self, key: Array, shape: LayerShape) -> dict[str, Array]:
        # Squash is flat at zero. A bias of length 0.5 starts every parent where it has a slope.
        bias = jnp.full((shape.parents, shape.dim), 0.5 / math.sqrt(shape.dim))
        return {"bias": bias} if self.use_bias else {}

    def _fusable(self, params: Params) -> tuple[Dynamic, Any]:
        return Dynamic(self.iterations, self.leaky, self.stop_gradient), params.get("bias")


@_description
class EMRouting(_Iterative, Fused, _Averaging):
    """`capsjax.em_routing`, with the scaling that lets it train untuned.

    `EMRouting(normalize=False, variance_floor=1e-4)` is the pure function with its defaults.

    Attributes:
        iterations: The number of M-steps.
        stop_gradient: Treat the couplings as constants when differentiating.
        inverse_temperature: Lambda: one number, or one per iteration. By default it rises
            linearly to 4, or without `normalize` follows the authors' schedule.
        variance_floor: Added to every variance. A floor as large as the poses keeps the
            couplings soft enough to learn through.
        normalize: Two departures from the paper. Children's poses are scaled to a root mean
            square of 1 before they vote. The cost is divided by D and by the mass that uniform
            couplings would give the parent, so that one lambda suits layers of every size.
        damped: A third departure, on by default if `normalize` is. The last couplings follow the
            geometric mean of `a_j N(V_ij)` over all E-steps, where the paper's follow the last
            alone and harden with each one. It changes nothing below three iterations.
    """

    inverse_temperature: float | tuple[float, ...] | None = None
    variance_floor: float = 1.0
    normalize: bool = True
    damped: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.inverse_temperature, list):
            object.__setattr__(self, "inverse_temperature", tuple(self.inverse_temperature))
        lambdas = self.inverse_temperature
        if isinstance(lambdas, tuple) and len(lambdas) != self.iterations:
            raise ValueError(
                f"inverse_temperature must be one number or {self.iterations}, one per "
                f"iteration, but is {lambdas}."
            )
        if not self.variance_floor > 0:
            raise ValueError(f"variance_floor must be above 0, but is {self.variance_floor}.")

    def init(self, key: Array, shape: LayerShape) -> dict[str, Array]:
        # A tight cluster starts with a negative cost, so that winning children activates a parent.
        # From zero, networks learn the reverse: to mark a class by routing away from it.
        return _betas(shape, -0.6, -0.2) if self.normalize else _betas(shape)

    def prepare(self, poses: Array, activations: Array) -> Array:
        return super().prepare(poses, activations) if self.normalize else poses

    def _fusable(self, params: Params) -> tuple[EM, Any]:
        lambdas = self.inverse_temperature
        if lambdas is None and self.normalize:
            lambdas = tuple(4 * (t + 1) / self.iterations for t in range(self.iterations))
        damped = self.normalize if self.damped is None else self.damped
        schedule = lambda_schedule(lambdas, self.iterations)
        arrays = (params["beta_u"], params["beta_a"], schedule, self.variance_floor)
        return EM(self.stop_gradient, self.normalize, damped), arrays


@_description
class VariationalBayesRouting(_Iterative, _Averaging):
    """`capsjax.variational_bayes_routing`.

    Departure: two normalisations within the example replace the paper's across the batch.
    Children's poses are scaled to a root mean square of 0.1, so that the prior keeps the
    couplings soft, and the logits are standardised over the parent types at each position.

    Attributes:
        iterations: How often the parents are computed.
        stop_gradient: Treat the couplings as constants when differentiating.
    """

    def init(self, key: Array, shape: LayerShape) -> dict[str, Array]:
        return _betas(shape)

    def prepare(self, poses: Array, activations: Array) -> Array:
        return 0.1 * super().prepare(poses, activations)

    def route(self, votes: Votes, params: Params) -> Parents:
        parents = route_variational(
            votes, **params, iterations=self.iterations, stop_gradient=self.stop_gradient
        )
        # A large epsilon keeps a gradient when there are only two parents.
        logits = standardize(parents.logits, epsilon=0.01)
        return parents.poses, jax.nn.sigmoid(logits), parents.couplings


@_description
class SelfAttentionRouting(_Summing):
    """`capsjax.self_attention_routing`. A child votes with its pose scaled to its activation."""

    _gain = 1.3  # Its squash is the identity near zero, so anything above 1 sustains a stack.
    _longest_vote = 4.0

    def init(self, key: Array, shape: LayerShape) -> dict[str, Array]:
        return {"prior": jnp.zeros((shape.parents, shape.own_weights))}

    def route(self, votes: Votes, params: Params) -> Parents:
        return route_self_attention(votes, votes.per_child(params["prior"]))


@_description
class InvertedAttentionRouting(_Iterative, Routing):
    """`capsjax.inverted_attention_routing`. It ignores the children's activations.

    Attributes:
        iterations: How often the parents are computed.
        stop_gradient: Treat the couplings as constants when differentiating.
    """

    iterations: int = 2

    def init(self, key: Array, shape: LayerShape) -> dict[str, Array]:
        readout = jax.random.normal(key, (shape.dim,)) / math.sqrt(shape.dim)
        return {"scale": jnp.ones(shape.dim), "offset": jnp.zeros(shape.dim), "readout": readout}

    def init_kernel(self, key: Array, shape: LayerShape) -> Array:
        # The layer normalisation sets the output's size; this keeps the attention logits near 1.
        return jax.random.normal(key, shape.kernel) / math.sqrt(shape.in_columns)

    def route(self, votes: Votes, params: Params) -> Parents:
        return route_inverted_attention(
            votes, **params, iterations=self.iterations, stop_gradient=self.stop_gradient
        )


@_description
class SelfRouting(_Averaging):
    """`capsjax.self_routing`.

    Departure: children's poses are scaled to a root mean square of 1 before they vote.
    """

    def init(self, key: Array, shape: LayerShape) -> dict[str, Array]:
        entries = shape.rows * shape.in_columns
        return {
            "kernel": jnp.zeros((shape.parents, entries, shape.own_weights)),
            "bias": jnp.zeros((shape.parents, shape.own_weights)),
        }

    def route(self, votes: Votes, params: Params) -> Parents:
        return route_self(votes, votes.per_child(params["kernel"]), votes.per_child(params["bias"]))
