"""Checks that a routing rule of your own has the properties of the built-in ones."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import chex
import jax
import numpy as np

from capsjax._kernels import chunking
from capsjax.routing import (
    Children,
    Geometry,
    LayerShape,
    Request,
    Routing,
    Weights,
    apply_rule,
    check_rule,
    init_layer,
)

__all__ = ["check_routing"]

_BATCH, _CELLS, _TYPES, _PARENTS, _POSE = 5, 4, 2, 3, (2, 2)
_WINDOW = Geometry.sliding(3, 1, "SAME")
_JIT = "jitted equals eager"
_JIT_CAUSE = "route may not branch on array values, call NumPy on them or draw random numbers"


def check_routing(rule: Routing) -> None:
    """Check a rule in a small convolutional layer and in a class layer, in float64.

    The properties are:

    - A child's couplings sum to 1, in overlapping windows too. They may sum to less if the rule
      has an attribute `leaky` that is true.
    - The order of the children, the batch mates and the chunk size make no difference.
    - Masked equals removed.
    - Values and gradients are finite on zeros and on identical votes.
    - Gradients match finite differences, unless an attribute `stop_gradient` is true.
    - Jitted equals eager, and an equal rule causes no retracing.

    Args:
        rule: An instance of a subclass of `nn.Routing`.

    Raises:
        AssertionError: A property fails. The message names it, and its likely cause.

    Examples:
        >>> from capsjax import nn
        >>> check_routing(nn.UniformRouting())
    """
    check_rule(rule)
    with _holds(rule, "no retracing", "a rule must be a frozen dataclass of hashable fields"):
        _require(hash(rule) == hash(copy.deepcopy(rule)), "a copy of the rule has another hash")
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        whole, windows = _Layer(rule, Geometry(1)), _Layer(rule, _WINDOW)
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


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _assert_close(found: Any, expected: Any, tolerance: float = 1e-6) -> None:
    chex.assert_tree_all_finite(found)
    chex.assert_trees_all_close(found, expected, rtol=tolerance, atol=tolerance)


class _Layer:
    """A layer with no special value among its weights, and a batch of children for it."""

    def __init__(self, rule: Routing, geometry: Geometry) -> None:
        self.rule, self.geometry, random = rule, geometry, np.random.default_rng(0)
        self.sizes = LayerShape(
            own_weights=_TYPES * math.prod(geometry.window),
            parents=_PARENTS,
            rows=_POSE[0],
            in_columns=_POSE[1],
            out_columns=_POSE[1],
            shared=geometry.is_shared,
        )
        each = (_BATCH, _CELLS, _TYPES)
        self.inputs = random.standard_normal((*each, *_POSE)), random.uniform(0.1, 1, each)
        self.mask = np.ones(each, bool)
        self._evaluate = jax.jit(jax.grad(self._score, (0, 1), has_aux=True))

    @functools.cached_property
    def weights(self) -> Weights:
        def first(key: jax.Array) -> Weights:
            kernel = init_layer(self.rule, key, self.sizes, self.geometry)
            return Weights(kernel, self.rule.init(key, self.sizes))

        random = np.random.default_rng(1)
        weights = jax.device_get(jax.jit(first)(jax.random.key(0)))
        return jax.tree.map(lambda x: x + 0.1 * random.standard_normal(x.shape), weights)

    def route(self, weights: Weights, inputs: Any, mask: Any, rule: Routing | None = None) -> Any:
        request = Request(couplings=True)
        return apply_rule(
            rule or self.rule, self.geometry, request, weights, Children(inputs[0], inputs[1], mask)
        )

    def _score(self, weights: Weights, inputs: Any, mask: Any) -> Any:
        results = self.route(weights, inputs, mask)
        score = sum((x * np.cos(np.arange(x.size)).reshape(x.shape)).sum() for x in results[:2])
        return score, (score, results)

    def __call__(self, inputs: Any = None, mask: Any = None, weights: Any = None) -> dict[str, Any]:
        """The results and the gradients, which all come from one compiled program."""
        inputs = self.inputs if inputs is None else tuple(inputs)
        mask = self.mask if mask is None else mask
        found = self._evaluate(weights or self.weights, inputs, mask)
        gradients, (score, (*parents, couplings)) = jax.device_get(found)
        return {"parents": parents, "couplings": couplings, "score": score, "gradients": gradients}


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


def _chunks(whole: _Layer, _: _Layer) -> None:
    expected = whole()
    with chunking(2 * 8 * _CELLS * _TYPES * _PARENTS * math.prod(_POSE)):  # Two examples' votes.
        _assert_close(whole(), expected)


def _masked(whole: _Layer, _: _Layer) -> None:
    mask, inputs = whole.mask.copy(), [x.copy() for x in whole.inputs]
    mask[:, 2:], inputs[0][:, 2:], inputs[1][:, 2:] = False, np.nan, np.nan
    found = whole(inputs, mask)
    removed = whole.route(whole.weights, [x[:, :2] for x in inputs], None)
    _assert_close(found["parents"], list(removed[:2]))
    _require(not found["couplings"][:, 2:].any(), "A masked child has couplings.")
    chex.assert_tree_all_finite(found["gradients"])


def _finite(whole: _Layer, windows: _Layer) -> None:
    for layer in (whole, windows):
        (poses, activations), mask = (x.copy() for x in layer.inputs), layer.mask.copy()
        poses[0], poses[1], activations[1], activations[2], mask[3] = 0, 1, 1, 0, False
        alike = layer.weights._replace(kernel=jax.numpy.ones_like(layer.weights.kernel))
        for weights in (layer.weights, alike):
            chex.assert_tree_all_finite(layer((poses, activations), mask, weights))


def _differences(_: _Layer, windows: _Layer) -> None:
    if getattr(windows.rule, "stop_gradient", False):
        return
    leaves, tree = jax.tree.flatten((windows.weights, windows.inputs))
    random, step = np.random.default_rng(2), 1e-6
    for k, gradient in enumerate(jax.tree.leaves(windows()["gradients"])):
        direction, scores = random.standard_normal(gradient.shape), []
        for moved in (leaves[k] + step * direction, leaves[k] - step * direction):
            weights, inputs = jax.tree.unflatten(tree, [*leaves[:k], moved, *leaves[k + 1 :]])
            scores.append(windows(inputs, weights=weights)["score"])
        _assert_close((gradient * direction).sum(), (scores[0] - scores[1]) / (2 * step), 1e-4)


def _eager(whole: _Layer, _: _Layer) -> None:
    with jax.disable_jit():
        eager = whole.route(whole.weights, whole.inputs, whole.mask)
    _assert_close(list(eager[:2]), whole()["parents"])


def _no_retracing(whole: _Layer, _: _Layer) -> None:
    chex.clear_trace_counter()
    route = jax.jit(chex.assert_max_traces(lambda *args: whole.route(*args), n=1), static_argnums=3)
    for rule in (whole.rule, copy.deepcopy(whole.rule)):
        route.trace(whole.weights, whole.inputs, whole.mask, rule)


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
        "gradients match finite differences",
        "stop_gradient or a wrong custom derivative. A rule that stops gradients on purpose "
        "should have the attribute stop_gradient = True",
        _differences,
    ),
    ("no retracing", "equal rules must compare equal: use a frozen dataclass", _no_retracing),
)
