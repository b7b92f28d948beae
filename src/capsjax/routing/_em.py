"""EM routing (Hinton, Sabour and Frosst 2018)."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from capsjax._checks import check_shape
from capsjax._errors import InputError
from capsjax._kernels import Geometry, Options, Padding, Parents, total
from capsjax.routing._functions import Given, route_arrays
from capsjax.routing._iterate import check_iterations, iterate
from capsjax.routing._layer import (
    check_children,
    check_kernel,
    expand_mask,
    layer_inputs,
    route_layer,
)
from capsjax.routing._problem import Children, Fusable, Outset, Request, Rule, Unfused, Weights
from capsjax.routing._rule import Averaging, Fused, Iterative, LayerShape, Params
from capsjax.routing._votes import Votes


class EMResult(NamedTuple):
    """The parents that EM routing made. `conv_em_routing` states its own shapes.

    Attributes:
        poses: `[..., J, D]`, the means.
        activations: `[..., J]`.
        logits: `[..., J]`, the activations before the sigmoid.
        variances: `[..., J, D]`, floor included.
        couplings: `[..., I, J]`, the ones that made the parents, before the children's
            activations multiply them.
    """

    poses: Array
    activations: Array
    logits: Array
    variances: Array
    couplings: Array


jax.export.register_namedtuple_serialization(EMResult, serialized_name="capsjax.EMResult")


class _Gaussians(NamedTuple):
    means: Array
    variances: Array
    log_width: Array  # sum_h ln sqrt(var_jh)
    logits: Array


def _m_step(
    votes: Votes, log_couplings: Array, beta_u: Array, beta_a: Array, lam: Array, floor: ArrayLike
) -> _Gaussians:
    shares, mass = votes.shares(log_couplings)  # r_ij = R_ij a_i,  m_j = sum_i r_ij
    means, variances = votes.moments(shares)
    variances += floor
    log_width = total(jnp.log(variances)) / 2
    cost = (means.shape[-1] * beta_u + log_width) * mass  # summed over the pose's entries
    return _Gaussians(means, variances, log_width, logits=lam * (beta_a - cost))


def _log_densities(votes: Votes, parents: _Gaussians) -> Array:
    # ln a_j + ln N(V_ij; mu_j, var_j), less a constant that the normalisation removes.
    peak = jax.nn.log_sigmoid(parents.logits) - parents.log_width
    distance = votes.distance(parents.means, 0.5 / parents.variances)
    return votes._per_pair(peak[..., None]) - distance


def _cost_unit(votes: Votes) -> Array:
    expected_mass = votes._equal_share().sum(-1)
    return votes.values.shape[-2] * jnp.where(expected_mass > 0, expected_mass, 1.0)


def route_em(
    votes: Votes,
    beta_u: Array,
    beta_a: Array,
    inverse_temperatures: Array,
    variance_floor: ArrayLike,
    *,
    stop_gradient: bool,
    relative_cost: bool = False,
    damped: bool = False,
) -> EMResult:
    """The equations of `em_routing`, with one iteration for each inverse temperature.

    `relative_cost` divides the cost by D and by the parent's mass under uniform couplings, which
    only changes the units of lambda and beta_a. With `damped`, each of n E-steps multiplies the
    couplings by the n-th root of `a_j N(V_ij)`, where the paper replaces them by it.
    """
    dtype, shape = votes.values.dtype, votes.values.shape[:-2]
    beta_u, beta_a = (jnp.broadcast_to(beta, shape).astype(dtype) for beta in (beta_u, beta_a))
    lambdas = inverse_temperatures.astype(dtype)
    floor = jnp.asarray(variance_floor, dtype)
    unit = _cost_unit(votes) if relative_cost else jnp.ones((), dtype)

    e_steps = len(lambdas) - 1 if votes.start is None else len(lambdas)

    def e_step(log_couplings: Array, parents: _Gaussians) -> Array:
        scores = _log_densities(votes, parents)
        if damped and e_steps > 1:  # A single E-step is the paper's.
            scores = log_couplings + scores / e_steps
        return votes.log_softmax(scores)

    (means, variances, _, logits), log_couplings = iterate(
        votes,
        votes.log_uniform(),
        lambda t, log_r: _m_step(votes, log_r, beta_u, beta_a * unit, lambdas[t] / unit, floor),
        e_step,
        with_poses=lambda parents, poses: parents._replace(means=poses),
        iterations=len(lambdas),
        stop_gradient=stop_gradient,
    )
    return EMResult(means, jax.nn.sigmoid(logits), logits, variances, jnp.exp(log_couplings))


@dataclasses.dataclass(frozen=True)
class EM(Fusable):
    """EM routing as a rule that the native kernel knows.

    Its parameters are beta_u, beta_a, the inverse temperatures and the variance floor.
    """

    stop_gradient: bool
    relative_cost: bool = False
    damped: bool = False

    def __call__(self, votes: Votes, params: Sequence[Array]) -> Parents:
        found = route_em(votes, *params, **dataclasses.asdict(self))
        return Parents(found.poses, found.logits, found.variances, found.couplings)

    def finish(self, parents: Parents) -> tuple[Array, Array]:
        return parents.poses, jax.nn.sigmoid(parents.logits)

    @property
    def options(self) -> Options:
        return Options("em", self.damped, False, self.relative_cost, self.stop_gradient)

    def scale(self, votes: Votes) -> Array:
        return _cost_unit(votes)

    def pack(self, params: Sequence[Array], parents: int, dim: int, children: int) -> Array:
        beta_u, beta_a, lambdas, floor = (jnp.asarray(x, jnp.float32) for x in params)
        each = (beta_u, beta_a, lambdas[:, None], floor)
        return jnp.stack([jnp.broadcast_to(x, (len(lambdas), parents)) for x in each], -1)

    def unpack(self, params: Array) -> Sequence[Array]:
        return params[0, :, 0], params[0, :, 1], params[:, 0, 2], params[0, 0, 3]


def _rule(stop_gradient: bool, floor: ArrayLike) -> Rule:
    rule = EM(stop_gradient)
    return Unfused(rule, "variance_floor is not one number") if jnp.ndim(floor) else rule


def _result(parents: Parents, parent_mask: Array | None) -> EMResult:
    activations = Outset(parent_mask).applied_to(jax.nn.sigmoid(parents.logits))
    return EMResult(parents.poses, activations, *parents[1:])


def lambda_schedule(value: ArrayLike | Sequence[float] | None, iterations: int) -> Array:
    """One inverse temperature per iteration; the authors' schedule for `None`."""
    check_iterations(iterations)
    if value is None:
        value = [0.01 * (1 - 0.95 ** (t + 1)) for t in range(iterations)]
    lambdas = jnp.asarray(value)
    if lambdas.shape not in ((), (iterations,)):
        raise InputError(
            f"Expected inverse_temperature to be one number or one per iteration, of shape "
            f"({iterations},), but received {lambdas.shape}."
        )
    return jnp.broadcast_to(lambdas, (iterations,))


def check_betas(beta_u: Array, beta_a: Array, parents: int) -> None:
    """Require one of each beta per parent type."""
    check_shape("beta_u", beta_u, (parents,), "parents")
    check_shape("beta_a", beta_a, (parents,), "parents")


@functools.partial(jax.jit, static_argnames=("iterations", "stop_gradient"))
def em_routing(
    votes: Array,
    activations: Array,
    beta_u: Array,
    beta_a: Array,
    *,
    iterations: int = 3,
    inverse_temperature: ArrayLike | Sequence[float] | None = None,
    variance_floor: ArrayLike = 1e-4,
    mask: Array | None = None,
    parent_mask: Array | None = None,
    start: Array | None = None,
    stop_gradient: bool = False,
) -> EMResult:
    """Fit one Gaussian per parent to the votes, and activate the parents that fit tightly.

    The couplings `R` start uniform. The first and the last step are M-steps.

        M-step  r_ij = R_ij a_i                     m_j = sum_i r_ij
                mu_j = sum_i r_ij V_ij / m_j
                var_j = sum_i r_ij (V_ij - mu_j)^2 / m_j + floor
                a_j = sigmoid(lambda (beta_a - m_j sum_h (beta_u + ln sqrt(var_jh))))
        E-step  R_ij = a_j N(V_ij; mu_j, var_j), normalised over the parents

    A parent with no active child has pose 0 and the floor as its variance. In float32, keep the
    votes below 1e10: the gradient holds their third powers, which overflow soon after.

    Args:
        votes: `[..., I, J, D]`: the vote of each of I children for each of J parents.
        activations: `[..., I]`, the children's, none negative.
        beta_u: `[J]`, the cost per unit of mass and pose entry.
        beta_a: `[J]`, what that cost is compared with.
        iterations: The number of M-steps.
        inverse_temperature: Lambda: one number, or one per iteration; it may be traced.
            `None` is the authors' `0.01 (1 - 0.95^(t + 1))`.
        variance_floor: Added to every variance; keep it above 0.
        mask: `[..., I]`, True for a real child. Other children have no effect.
        parent_mask: `[..., J]`, True for a real parent. The others take no share, and are zeros.
        start: `[..., J, D]`, the means for a first E-step. Its variances and activations are
            those that uniform couplings give.
        stop_gradient: Treat the couplings as constants when differentiating.

    Returns:
        The poses, activations, logits, variances and couplings.

    Examples:
        >>> votes = jnp.array([[[1.0]], [[3.0]]])  # two children, one parent
        >>> parents = em_routing(votes, jnp.ones(2), jnp.zeros(1), jnp.zeros(1))
        >>> parents.poses.tolist()
        [[2.0]]

    References:
        Hinton, Sabour and Frosst 2018, Matrix Capsules with EM Routing.
    """
    given = Given(votes, activations, mask, parent_mask, start)
    check_betas(beta_u, beta_a, given.sizes[1])
    params = (beta_u, beta_a, lambda_schedule(inverse_temperature, iterations), variance_floor)
    return _result(
        route_arrays(_rule(stop_gradient, variance_floor), params, given), given.outset().mask
    )


@functools.partial(
    jax.jit,
    static_argnames=("strides", "padding", "kernel_dilation", "iterations", "stop_gradient"),
)
def conv_em_routing(
    poses: Array,
    activations: Array,
    kernel: Array,
    beta_u: Array,
    beta_a: Array,
    *,
    strides: int | tuple[int, ...] = 1,
    padding: Padding = "VALID",
    kernel_dilation: int | tuple[int, ...] = 1,
    iterations: int = 3,
    inverse_temperature: ArrayLike | Sequence[float] | None = None,
    variance_floor: ArrayLike = 1e-4,
    mask: Array | None = None,
    parent_mask: Array | None = None,
    start: Array | None = None,
    stop_gradient: bool = False,
) -> EMResult:
    """A convolutional capsule layer with EM routing, on a grid of 1 to 3 axes.

    A vote is `pose @ kernel`. A child's couplings sum to 1 over every parent whose window holds
    it, at all positions. Padding is not a child. The batch is routed in chunks (see
    `chunking`), so its votes never exist all at once.

    Args:
        poses: `[..., *grid, B, P, Q]`, for B child types.
        activations: `[..., *grid, B]`.
        kernel: `[*window, B, C, Q, R]`, for C parent types.
        beta_u: `[C]`.
        beta_a: `[C]`.
        strides: One integer, or a tuple with one per grid axis.
        padding: As in `nn.ConvCapsules`, with tuples and not lists.
        kernel_dilation: The step between the cells of a window.
        iterations: As in `em_routing`.
        inverse_temperature: As in `em_routing`.
        variance_floor: As in `em_routing`.
        mask: `[..., *grid, B]` or `[..., *grid]`, True for a real child.
        parent_mask: `[..., C]`, True for a real parent type.
        start: `[..., *out, C, P, R]`, as in `em_routing`.
        stop_gradient: As in `em_routing`.

    Returns:
        Poses and variances `[..., *out, C, P, R]`, activations and logits `[..., *out, C]`, and
        couplings `[..., *out, *window, B, C]`.

    Examples:
        >>> poses, activations = jnp.ones((7, 7, 2, 4, 4)), jnp.ones((7, 7, 2))
        >>> kernel, beta = jnp.ones((3, 3, 2, 5, 4, 4)), jnp.zeros(5)
        >>> conv_em_routing(poses, activations, kernel, beta, beta, strides=2).poses.shape
        (3, 3, 5, 4, 4)

    References:
        Hinton, Sabour and Frosst 2018, Matrix Capsules with EM Routing.
    """
    check_betas(beta_u, beta_a, check_kernel(kernel)[-3])
    params = (beta_u, beta_a, lambda_schedule(inverse_temperature, iterations), variance_floor)
    geometry = Geometry.sliding(kernel.shape[:-4], strides, padding, kernel_dilation)
    check_children(poses, activations, geometry.rank, (kernel.shape[-4], None, kernel.shape[-2]))
    children = Children(poses, activations, expand_mask(mask, activations))
    weights, batch = layer_inputs(geometry, Weights(kernel, params), children, parent_mask, start)
    rule = _rule(stop_gradient, variance_floor)
    request = Request(variances=True, couplings=True)
    parents = _result(route_layer(rule, geometry, request, weights, batch), batch.outset.mask)
    shape = (*parents.logits.shape, poses.shape[-2], kernel.shape[-1])
    return parents._replace(
        poses=parents.poses.reshape(shape), variances=parents.variances.reshape(shape)
    )


def betas(shape: LayerShape, beta_u: float = 0.0, beta_a: float = 0.0) -> dict[str, Array]:
    """A layer's first betas."""
    return {"beta_u": jnp.full(shape.parents, beta_u), "beta_a": jnp.full(shape.parents, beta_a)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EMRouting(Iterative, Fused, Averaging):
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
            raise InputError(
                f"inverse_temperature must be one number or {self.iterations}, one per "
                f"iteration, but is {lambdas}."
            )
        if not self.variance_floor > 0:
            raise InputError(f"variance_floor must be above 0, but is {self.variance_floor}.")

    def init(self, key: Array, shape: LayerShape) -> dict[str, Array]:
        # A tight cluster starts with a negative cost, so that winning children activates a parent.
        # From zero, networks learn the reverse: to mark a class by routing away from it.
        return betas(shape, -0.6, -0.2) if self.normalize else betas(shape)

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
