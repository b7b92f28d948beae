"""EM routing (Hinton, Sabour and Frosst 2018)."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from capsjax._checks import check_shape
from capsjax._core import Parents, RoutingInputs, Votes, total
from capsjax._errors import InputError, check_positive
from capsjax.routing._given import EMResult, gaussians_of, route_given, sizes_of
from capsjax.routing._iterate import iterate
from capsjax.routing._rule import Averaging, Iterative, LayerShape, Params

# The default lambda rises in equal steps to this, for a cost per entry and per child.
_LAST_LAMBDA, _LAST_NORMALIZED_LAMBDA = 2, 4
# Where nothing scales the poses, it takes this much to keep the couplings soft.
PAPER_FLOOR = 2.0


@functools.partial(jax.jit, static_argnames=("iterations", "normalize", "damped", "stop_gradient"))
def em_routing(
    votes: Array,
    activations: Array,
    beta_u: Array,
    beta_a: Array,
    *,
    iterations: int = 3,
    inverse_temperature: ArrayLike | Sequence[float] | None = None,
    variance_floor: ArrayLike = PAPER_FLOOR,
    normalize: bool = False,
    damped: bool | None = None,
    mask: Array | None = None,
    parent_mask: Array | None = None,
    pair_mask: Array | None = None,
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

    The paper leaves lambda and the floor open. Their defaults suit votes whose entries are of
    about size 1. A parent with no active child has pose 0 and the floor as its variance. In
    float32, keep the votes below 1e10: the gradient holds their third powers.

    Args:
        votes: `[..., I, J, D]`: the vote of each of I children for each of J parents.
        activations: `[..., I]`, the children's, none negative.
        beta_u: `[J]`, the cost per unit of mass and pose entry.
        beta_a: `[J]`, what that cost is compared with.
        iterations: The number of M-steps.
        inverse_temperature: Lambda: one number, or one per iteration; it may be traced. By
            default it rises in equal steps to `2 / (D I / J)`, where masked parents and masked or
            inactive children do not count.
        variance_floor: Added to every variance; keep it above 0.
        normalize: As in `EMRouting`. With it and `variance_floor=1.0`, this is `EMRouting()`.
        damped: As in `EMRouting`.
        mask: `[..., I]`, True for a real child. Other children have no effect.
        parent_mask: `[..., J]`, True for a real parent. The others take no share, and are zeros.
        pair_mask: `[..., I, J]`, True where a child may vote for a parent.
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
    rule = EMRouting(
        iterations=iterations, normalize=normalize, damped=damped, stop_gradient=stop_gradient
    )
    given = RoutingInputs(
        votes=votes,
        activations=activations,
        mask=mask,
        parent_mask=parent_mask,
        pair_mask=pair_mask,
        start=start,
    )
    params = em_params(sizes_of(given)[1], beta_u, beta_a, inverse_temperature, variance_floor)
    return gaussians_of(route_given(rule, params, given))


class _Gaussians(NamedTuple):
    means: Array
    variances: Array
    log_width: Array  # sum_h ln sqrt(var_jh)
    logits: Array


def _m_step(
    votes: Votes, log_couplings: Array, beta_u: Array, beta_a: Array, lam: Array, floor: Array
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class EMRouting(Iterative, Averaging):
    """`capsjax.em_routing`, with scaling and damping that help it in deep stacks.

    Its parameters are `beta_u` and `beta_a`, each `[J]`. It also finds `logits` and `variances`.

    Attributes:
        iterations: The number of M-steps.
        stop_gradient: Treat the couplings as constants when differentiating.
        inverse_temperature: Lambda: one number, or one per iteration. By default it rises in
            equal steps to 4, or without `normalize` as in the function.
        variance_floor: Added to every variance. A floor as large as the poses keeps the
            couplings soft enough to learn through.
        normalize: Two departures from the paper. Children's poses are scaled to a root mean
            square of 1 before they vote. The cost is divided by D and by the mass that uniform
            couplings would give the parent, so that lambda and `beta_a` suit layers of every size.
        damped: A third departure, on by default if `normalize` is. The last couplings follow the
            geometric mean of `a_j N(V_ij)` over all E-steps, where the paper's follow the last
            alone and harden with each one. It changes nothing below three iterations.
    """

    inverse_temperature: float | tuple[float, ...] | None = None
    variance_floor: float = 1.0
    damped: bool | None = None

    keeps_rotations = True
    _paper: ClassVar[Mapping[str, Any]] = {"normalize": False, "variance_floor": PAPER_FLOOR}

    def route(self, votes: Votes, params: Params) -> Parents:
        dtype, shape = votes.values.dtype, votes.values.shape[:-2]
        beta_u = jnp.broadcast_to(params["beta_u"], shape).astype(dtype)
        beta_a = jnp.broadcast_to(params["beta_a"], shape).astype(dtype)
        lambdas, floor = (x.astype(dtype) for x in self._constants(params))
        is_relative = self.normalize or self._lambda_follows_sizes(params)
        unit = self._cost_unit(votes) if is_relative else jnp.ones((), dtype)
        if self.normalize:  # lambda (beta_a - cost / unit) = lambda / unit (beta_a unit - cost)
            beta_a *= unit
        e_steps = self.iterations - 1 if votes.start is None else self.iterations

        def m_step(iteration: Array, log_couplings: Array) -> _Gaussians:
            return _m_step(votes, log_couplings, beta_u, beta_a, lambdas[iteration] / unit, floor)

        def e_step(log_couplings: Array, parents: _Gaussians) -> Array:
            scores = _log_densities(votes, parents)
            if self._is_damped and e_steps > 1:  # A single E-step is the paper's.
                scores = log_couplings + scores / e_steps
            return votes.log_softmax(scores)

        (means, variances, _, logits), log_couplings = iterate(
            votes,
            votes.log_uniform(),
            m_step,
            e_step,
            with_poses=lambda parents, poses: parents._replace(means=poses),
            iterations=self.iterations,
            stop_gradient=self.stop_gradient,
        )
        extras = {"logits": logits, "variances": variances}
        return Parents(means, jax.nn.sigmoid(logits), jnp.exp(log_couplings), extras)

    def init(self, key: Array, shape: LayerShape) -> dict[str, Array]:
        # A tight cluster starts with a negative cost, so that winning children activates a parent.
        # From zero, networks learn the reverse: to mark a class by routing away from it.
        return betas(shape, -0.6, -0.2) if self.normalize else betas(shape)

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
        check_positive("variance_floor", self.variance_floor)

    @property
    def _is_damped(self) -> bool:
        return self.normalize if self.damped is None else self.damped

    def _cost_unit(self, votes: Votes) -> Array:
        """D, times the mass that uniform couplings would give a parent."""
        shares = votes._equal_share()
        if not self.normalize:  # As in the paper, an inactive child is the same as none.
            shares = jnp.where(votes.activations > 0, shares, 0.0)
        expected_mass = shares.sum(-1)
        return votes.values.shape[-2] * jnp.where(expected_mass > 0, expected_mass, 1.0)

    def _lambda_follows_sizes(self, params: Params) -> bool:
        is_given = params.get("inverse_temperature", self.inverse_temperature) is not None
        return not is_given and not self.normalize

    def _constants(self, params: Params) -> tuple[Array, Array]:
        """Each iteration's lambda, and the floor. A function passes its own as parameters."""
        count = self.iterations
        given = params.get("inverse_temperature", self.inverse_temperature)
        last = _LAST_NORMALIZED_LAMBDA if self.normalize else _LAST_LAMBDA
        rising = [last * (t + 1) / count for t in range(count)]
        lambdas = jnp.asarray(rising if given is None else given)
        if lambdas.shape not in ((), (count,)):
            raise InputError(
                f"Expected inverse_temperature to be one number or one per iteration, of shape "
                f"({count},), but received {lambdas.shape}."
            )
        floor = params.get("variance_floor", self.variance_floor)
        return jnp.broadcast_to(lambdas, (count,)), jnp.asarray(floor)


def em_params(
    parents: int,
    beta_u: Array,
    beta_a: Array,
    inverse_temperature: ArrayLike | Sequence[float] | None,
    variance_floor: ArrayLike,
) -> dict[str, Any]:
    """A function's arguments as the rule's parameters. The constants among them may be traced."""
    check_betas(beta_u, beta_a, parents)
    params = {"beta_u": beta_u, "beta_a": beta_a, "variance_floor": jnp.asarray(variance_floor)}
    if inverse_temperature is not None:
        params["inverse_temperature"] = jnp.asarray(inverse_temperature)
    return params


def betas(shape: LayerShape, beta_u: float = 0.0, beta_a: float = 0.0) -> dict[str, Array]:
    """A layer's first betas."""
    return {"beta_u": jnp.full(shape.parents, beta_u), "beta_a": jnp.full(shape.parents, beta_a)}


def check_betas(beta_u: Array, beta_a: Array, parents: int) -> None:
    """Require one of each beta per parent type."""
    check_shape("beta_u", beta_u, (parents,), "parents")
    check_shape("beta_a", beta_a, (parents,), "parents")
