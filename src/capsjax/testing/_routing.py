"""Checks that a routing rule of your own has the properties of the built-in ones."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import chex
import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree

from capsjax._core import Geometry, Weights
from capsjax._errors import InputError, per_axis
from capsjax._kernels import chunking, implementation
from capsjax._layers import Capsules, init_layer, layer_shape, route_class, route_conv
from capsjax.routing import LayerShape, Routing, RoutingResult, check_rule

_BATCH, _CELLS, _TYPES, _PARENTS = 5, 4, 2, 3
_WINDOW = Geometry.sliding(3, 1, "SAME")
_JIT = "jitted equals eager"
_JIT_CAUSE = "route may not branch on array values, call NumPy on them or draw random numbers"


def check_routing(rule: Routing, *, pose_shape: tuple[int, int] = (4, 4)) -> None:
    """Check a rule in a small convolutional layer and in a class layer, in float64.

    The properties are:

    - A child's couplings sum to 1, in overlapping windows too. They may sum to less if the rule
      has an attribute `leaky` that is true.
    - The poses depend on the children's. Activations lie between 0 and 1, and are not all 0.
    - The order of the children, the batch mates and the chunk size make no difference.
    - A masked child, and a masked parent, equal a removed one.
    - If the rule reads `votes.start`, that moves its parents, and may be zeros.
    - Values and gradients are finite on zeros and on identical votes.
    - Gradients match finite differences, unless an attribute `stop_gradient` is true.
    - Jitted equals eager: two calls trace the same program. An equal rule causes no retracing.

    It sees only what the rule returns. So it cannot see a wrong softmax in an iteration before the
    last, a wrong constant, or any other equation that differs from your paper's, and it does not
    see float32 overflow. Compare with a plain NumPy version for those.

    Args:
        rule: An instance of a subclass of `nn.Routing`. It gets no random key.
        pose_shape: The rows and columns of the children's and the parents' poses.

    Raises:
        AssertionError: A property fails. The message names it, and its likely cause.

    Examples:
        >>> from capsjax import nn
        >>> check_routing(nn.UniformRouting())
    """
    check_rule(rule)
    pose = per_axis("pose_shape", pose_shape, 2)
    with _holds(rule, "no retracing", "a rule must be a frozen dataclass of hashable fields"):
        _require(hash(rule) == hash(copy.deepcopy(rule)), "a copy of the rule has another hash")
    with (
        jax.enable_x64(True),
        jax.default_device(jax.devices("cpu")[0]),
        implementation("standard"),
    ):
        whole, windows = _Layer(rule, Geometry(1), pose), _Layer(rule, _WINDOW, pose)
        for name, cause, check in _PROPERTIES:
            with _holds(rule, name, cause):
                check(whole, windows)


@contextlib.contextmanager
def _holds(rule: Routing, name: str, cause: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Whatever the rule raises, it has failed this check.
        if isinstance(error, jax.errors.JAXTypeError):
            name, cause = _JIT, _JIT_CAUSE
        elif not isinstance(error, AssertionError) and name != "no retracing":
            cause = f"it raised {type(error).__name__}"
        raise AssertionError(
            f'{type(rule).__name__} fails "{name}". Likely cause: {cause}.\n{error}'
        ) from error


def _quick_jit(function: Callable[..., Any]) -> Any:
    """The programs are tiny, so compiling them is what takes the time."""
    options = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
    if jax.__version_info__ < (0, 11):  # Later versions have only the slower emitters.
        options["xla_cpu_use_fusion_emitters"] = False
    return jax.jit(function, compiler_options=options)


def _require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _assert_close(found: PyTree, expected: PyTree, tolerance: float = 1e-6) -> None:
    chex.assert_tree_all_finite(found)
    chex.assert_trees_all_close(found, expected, rtol=tolerance, atol=tolerance)


class _Layer:
    """A layer with no special value among its weights, and a batch of children for it."""

    def __init__(self, rule: Routing, geometry: Geometry, pose: tuple[int, ...]) -> None:
        self.rule = rule
        self.geometry = geometry
        self.pose = pose
        self.small_budget = 2 * 8 * 2 * _TYPES * 2 * math.prod(pose)  # A few examples' votes.
        random = np.random.default_rng(0)
        self.sizes = layer_shape(geometry, _TYPES, _PARENTS, pose, pose[1])
        each = (_BATCH, _CELLS, _TYPES)
        self.inputs = random.standard_normal((*each, *pose)), random.uniform(0.1, 1, each)
        self.mask = np.ones(each, bool)
        self.parent_mask = np.ones((_BATCH, _PARENTS), bool) if geometry.is_shared else None
        self._evaluate = _quick_jit(jax.grad(self._score, (0, 1), has_aux=True))

    def _first_weights(self, sizes: LayerShape) -> Weights:
        key = jax.random.key(0)
        return Weights(self.rule.init(key, sizes), init_layer(self.rule, key, sizes, self.geometry))

    @functools.cached_property
    def weights(self) -> Weights:
        shapes = jax.eval_shape(lambda: self._first_weights(self.sizes))
        key = jax.random.key(0, impl="unsafe_rbg")
        params = jax.device_get(_quick_jit(lambda: self.rule.init(key, self.sizes))())
        random = np.random.default_rng(1)
        params = jax.tree.map(lambda x: x + 0.1 * random.standard_normal(x.shape), params)
        return Weights(
            params, random.standard_normal(shapes.kernel.shape) / math.sqrt(self.pose[1])
        )

    def weights_of(self, parents: int) -> Weights:
        """The weights of the first few parents."""
        sizes = dataclasses.replace(self.sizes, parents=parents)
        shapes = jax.eval_shape(lambda: self._first_weights(sizes))
        return jax.tree.map(lambda x, like: x[*map(slice, like.shape)], self.weights, shapes)

    def route(
        self,
        weights: Weights,
        inputs: PyTree,
        mask: Any = None,
        parent_mask: Any = None,
        start: Any = None,
        rule: Routing | None = None,
    ) -> RoutingResult:
        layer = functools.partial(route_class, grid_rank=1, coordinate_addition=False)
        if self.geometry.window:
            layer = functools.partial(route_conv, padding=self.geometry.padding)
        parents, couplings = layer(
            rule or self.rule,
            Capsules(inputs[0], inputs[1], mask),
            weights.kernel,
            weights.params,
            parent_mask=parent_mask,
            start=start,
            return_couplings=True,
        )
        return RoutingResult(parents.poses, parents.activations, couplings)

    def _score(
        self,
        weights: Weights,
        inputs: PyTree,
        mask: ArrayLike | None,
        parent_mask: ArrayLike | None,
    ) -> PyTree:
        results = self.route(weights, inputs, mask, parent_mask)
        score = sum((x * np.cos(np.arange(x.size)).reshape(x.shape)).sum() for x in results[:2])
        return score, (score, results)

    def __call__(
        self,
        inputs: PyTree = None,
        mask: ArrayLike | None = None,
        weights: Weights | None = None,
        parent_mask: ArrayLike | None = None,
    ) -> dict[str, Any]:
        """The results and the gradients, which all come from one compiled program."""
        inputs = self.inputs if inputs is None else tuple(inputs)
        mask = self.mask if mask is None else mask
        parent_mask = self.parent_mask if parent_mask is None else parent_mask
        found = self._evaluate(weights or self.weights, inputs, mask, parent_mask)
        gradients, (score, (*parents, couplings)) = jax.device_get(found)
        return {"parents": parents, "couplings": couplings, "score": score, "gradients": gradients}

    def masked(self, cells: int, parents: int) -> dict[str, Any]:
        """The results with all but the first cells and parents masked."""
        mask = self.mask.copy()
        inputs = [x.copy() for x in self.inputs]
        mask[:, cells:], inputs[0][:, cells:], inputs[1][:, cells:] = False, np.nan, np.nan
        return self(inputs, mask, parent_mask=np.tile(np.arange(_PARENTS) < parents, (_BATCH, 1)))

    def compare_with_removed(self, cells: int, parents: int, budget: int | None) -> None:
        """Require that removing them gives the same, in chunks of a budget."""
        inputs = [x[:, :cells] for x in self.inputs]
        with chunking(budget):
            removed = _quick_jit(self.route)(self.weights_of(parents), inputs)
        found = [x[:, :parents] for x in self.masked(cells, parents)["parents"]]
        _assert_close(found, list(removed[:2]))

    @functools.cached_property
    def ignores_all_three(self) -> bool:
        """One program tries chunks and both masks. Only if it fails is each tried alone."""
        try:
            self.compare_with_removed(2, 2, self.small_budget)
        except AssertionError:
            return False
        return True


def _sum_to_one(layer: _Layer, totals: np.ndarray) -> None:
    found = f"The sums run from {totals.min():.4g} to {totals.max():.4g}."
    least = 0 if getattr(layer.rule, "leaky", False) else 1 - 1e-6
    _require(least <= totals.min() and totals.max() <= 1 + 1e-6, found)


def _couplings(whole: _Layer, _: _Layer) -> None:
    couplings = whole()["couplings"]
    _require(not (couplings < 0).any(), "Some couplings are negative.")
    _sum_to_one(whole, couplings.sum(-1))


def _overlapping(_: _Layer, windows: _Layer) -> None:
    totals = np.zeros((_CELLS + 1, _BATCH, _TYPES))
    couplings = np.moveaxis(windows()["couplings"].sum(-1), 0, 2)
    np.add.at(totals, _WINDOW.over([_CELLS]).cells(), couplings)
    _sum_to_one(windows, totals[:-1])


def _order(whole: _Layer, _: _Layer) -> None:
    shuffled = whole(x[:, [2, 0, 3, 1]] for x in whole.inputs)
    _assert_close(shuffled["parents"], whole()["parents"])


def _batch_mates(_: _Layer, windows: _Layer) -> None:
    others = windows(np.concatenate([x[:1], x[:0:-1] / 2]) for x in windows.inputs)
    _assert_close([x[0] for x in others["parents"]], [x[0] for x in windows()["parents"]])


def _activations(whole: _Layer, windows: _Layer) -> None:
    for layer in (whole, windows):
        for size in (1, 30):
            weights = layer.weights._replace(kernel=size * layer.weights.kernel)
            found = layer(weights=weights)["parents"][1]
            is_outside = (found < -1e-6) | (found > 1 + 1e-6)
            _require(not is_outside.any(), f"They run from {found.min():.4g} to {found.max():.4g}.")


def _responds(whole: _Layer, windows: _Layer) -> None:
    for layer in (whole, windows):
        poses, activations = layer()["parents"]
        others = layer([np.roll(layer.inputs[0], 1, 0), layer.inputs[1]])["parents"][0]
        _require(np.abs(poses - others).max() > 1e-9, "Other children give the same poses.")
        _require(activations.any(), "Every activation is 0.")


def _chunks(whole: _Layer, _: _Layer) -> None:
    if not whole.ignores_all_three:
        whole.compare_with_removed(_CELLS, _PARENTS, whole.small_budget)


def _masked(whole: _Layer, _: _Layer) -> None:
    if not whole.ignores_all_three:
        whole.compare_with_removed(2, _PARENTS, None)
    found = whole.masked(2, _PARENTS)
    _require(not found["couplings"][:, 2:].any(), "A masked child has couplings.")
    chex.assert_tree_all_finite(found["gradients"])


def _masked_parents(whole: _Layer, _: _Layer) -> None:
    if not whole.ignores_all_three:
        whole.compare_with_removed(2, 2, None)
    for parents in (2, 0):
        chex.assert_tree_all_finite(whole.masked(_CELLS, parents))


def _start(whole: _Layer, _: _Layer) -> None:
    route = _quick_jit(lambda start: whole.route(whole.weights, whole.inputs, None, None, start))
    start = np.random.default_rng(3).standard_normal((_BATCH, _PARENTS, *whole.pose))
    try:
        found = route(start)
    except InputError:  # The rule does not read it, and its users are told so.
        return
    from_zeros = route(0 * start)
    chex.assert_tree_all_finite((found, from_zeros))
    _require(np.abs(found.poses - from_zeros.poses).max() > 1e-9, "The parents stay the same.")


def _finite(whole: _Layer, windows: _Layer) -> None:
    for layer in (whole, windows):
        poses, activations = (x.copy() for x in layer.inputs)
        mask = layer.mask.copy()
        poses[0], poses[1], activations[1], activations[2], mask[3] = 0, 1, 1, 0, False
        alike = layer.weights._replace(kernel=jax.numpy.ones_like(layer.weights.kernel))
        for weights in (layer.weights, alike):
            chex.assert_tree_all_finite(layer((poses, activations), mask, weights))


def _differences(_: _Layer, windows: _Layer) -> None:
    if getattr(windows.rule, "stop_gradient", False):
        return
    leaves, tree = jax.tree.flatten((windows.weights, windows.inputs))
    random = np.random.default_rng(2)
    step = 1e-6
    for k, gradient in enumerate(jax.tree.leaves(windows()["gradients"])):
        direction = random.standard_normal(gradient.shape)
        scores = []
        for moved in (leaves[k] + step * direction, leaves[k] - step * direction):
            weights, inputs = jax.tree.unflatten(tree, [*leaves[:k], moved, *leaves[k + 1 :]])
            scores.append(windows(inputs, weights=weights)["score"])
        _assert_close((gradient * direction).sum(), (scores[0] - scores[1]) / (2 * step), 1e-4)


def _eager(whole: _Layer, _: _Layer) -> None:
    def trace() -> Any:
        with jax.disable_jit():  # So that nothing is remembered, as in an eager call.
            return jax.make_jaxpr(lambda *args: whole.route(*args))(whole.weights, whole.inputs)

    first, second = trace(), trace()
    _require(str(first) == str(second), "Two calls did different things.")
    chex.assert_trees_all_equal(first.consts, second.consts)


def _no_retracing(whole: _Layer, _: _Layer) -> None:
    def route(rule: Routing) -> RoutingResult:
        return whole.route(whole.weights, whole.inputs, whole.mask, whole.parent_mask, rule=rule)

    chex.clear_trace_counter()
    once = jax.jit(chex.assert_max_traces(route, n=1), static_argnums=0)
    for rule in (whole.rule, copy.deepcopy(whole.rule)):
        once.trace(rule)


_PROPERTIES: tuple[tuple[str, str, Callable[[_Layer, _Layer], None]], ...] = (
    (
        "couplings sum to 1",
        "a softmax over the children and not the parents. Use votes.softmax, or give a rule "
        "that drops a share the attribute leaky = True",
        _couplings,
    ),
    (
        "couplings sum to 1 in overlapping windows",
        "each window is normalised alone, as by jax.nn.softmax. Use votes.softmax, "
        "votes.log_softmax and votes.uniform, which span all the windows that hold a child",
        _overlapping,
    ),
    (_JIT, _JIT_CAUSE, _eager),
    ("the parents depend on the votes", "route returns constants, such as zeros", _responds),
    ("the order of the children makes no difference", "children are picked by index", _order),
    ("batch mates make no difference", "init or prepare mixes examples", _batch_mates),
    ("the chunk size makes no difference", "route keeps state between calls", _chunks),
    (
        "masked equals removed",
        "a mean, maximum or count over children that ignores votes.mask",
        _masked,
    ),
    (
        "values and gradients are finite on zeros and identical votes",
        "a division, root, logarithm or norm of 0. Add a floor, or use capsule_length",
        _finite,
    ),
    (
        "a masked parent equals a removed one",
        "a sum, mean or softmax over the parents that ignores votes.parent_mask",
        _masked_parents,
    ),
    (
        "activations lie between 0 and 1",
        "route returns logits, masses or lengths as the activations. Take their sigmoid, or squash",
        _activations,
    ),
    ("start moves the parents", "votes.start is overwritten, or divided by its length", _start),
    (
        "gradients match finite differences",
        "stop_gradient or a wrong custom derivative. A rule that stops gradients on purpose "
        "should have the attribute stop_gradient = True",
        _differences,
    ),
    ("no retracing", "equal rules must compare equal: use a frozen dataclass", _no_retracing),
)
