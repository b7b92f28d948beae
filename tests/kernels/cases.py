"""Seeded random layers, and what the NumPy reference makes of them."""

import dataclasses
import functools
import math

import jax
import numpy as np
from flax import nnx

from capsjax import nn
from tests import reference

RULES = {
    "em": nn.EMRouting(),
    "em-paper": nn.EMRouting(normalize=False, variance_floor=0.01, inverse_temperature=0.05),
    "em-once": nn.EMRouting(iterations=1),
    "em-long": nn.EMRouting(iterations=6),
    "dynamic": nn.DynamicRouting(),
    "leaky": nn.DynamicRouting(iterations=4, leaky=True, use_bias=False),
    "uniform": nn.UniformRouting(),
    "em-default": nn.EMRouting.paper(),
    "bayes": nn.VariationalBayesRouting.paper(),
    "heinsen": nn.HeinsenRouting(normalize=False),
}


@dataclasses.dataclass(frozen=True)
class Case:
    rule: str
    kind: str
    grid: tuple[int, ...] = ()
    window: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    padding: str = "VALID"
    types: int = 2
    parents: int = 3
    pose: tuple[int, int, int] = (4, 4, 4)
    batch: int = 2
    masked: bool = False

    def __str__(self):
        sizes = ("x".join(map(str, x)) for x in (self.grid, (self.types, self.parents), self.pose))
        return "-".join(filter(None, (self.rule, self.kind, *sizes)))

    def layer(self, **options):
        """The layer with random weights, in float32."""
        options = {"routing": RULES[self.rule], "pose_shape": self.pose[:2]} | options
        make = {
            "conv": functools.partial(
                nn.ConvCapsules, kernel_size=self.window, strides=self.strides, padding=self.padding
            ),
            "class": functools.partial(nn.ClassCapsules, grid_rank=len(self.grid)),
            "dense": nn.DenseCapsules,
        }[self.kind]
        layer = nnx.eval_shape(
            lambda: make(
                self.types, self.parents, out_columns=self.pose[2], **options, rngs=nnx.Rngs(0)
            )
        )
        random = np.random.default_rng(0)
        return jax.tree.map(lambda x: 0.4 * random.standard_normal(x.shape, np.float32), layer)

    def inputs(self):
        """The children, with NaN under the mask, and the mask."""
        random, shape = np.random.default_rng(1), (self.batch, *self.grid, self.types)
        poses = random.standard_normal((*shape, *self.pose[:2]), np.float32)
        activations = random.uniform(0.1, 1, shape).astype(np.float32)
        mask = np.ones(shape, bool)
        if self.masked:  # The first type stays, so that every parent has a child.
            mask[..., 1:] = random.random(mask[..., 1:].shape) < 0.6
        poses[~mask], activations[~mask] = np.nan, np.nan
        return nn.Capsules(poses, activations), mask


def random_case(seed, rule, kind, pose=None):
    random = np.random.default_rng(seed)

    def draw(low, high, count):
        return tuple(random.integers(low, high + 1, count).tolist())

    rank = {"conv": 1 + seed % 3, "class": 1 + seed % 2, "dense": 0}[kind]
    grid = draw(2, (0, 9, 4, 3)[rank], rank) if rank else ()
    window = tuple(min(side, size) for side, size in zip(grid, draw(1, 3, rank), strict=True))
    types, parents = draw(2, (40, 7, 5, 3)[rank], 1)[0], draw(2, 4, 1)[0]
    pose = pose or (draw(2, 3, 1)[0], *draw(1, 7, 2))
    padding = ("VALID", "SAME")[seed // 3 % 2]
    strides = draw(1, 2, rank)
    return Case(rule, kind, grid, window, strides, padding, types, parents, pose, 2, seed % 4 < 2)


def _problem(case, kernel, poses):
    if case.kind == "conv":
        return reference.conv_problem(poses, kernel, case.strides, case.padding)
    votes, places = {}, {}
    for *cell, b, c in np.ndindex(*case.grid, case.types, case.parents):
        pair, vote = ((*cell, b), ((), c)), poses[*cell, b] @ kernel[b, c]
        if case.kind == "class":
            vote[: len(cell), -1] += (np.array(cell) + 0.5) / case.grid
        votes[pair], places[pair] = vote.ravel(), (*cell, b, c)
    return votes, (), places


def _heinsen(votes, activations, params, places, own_shape):
    def per_pair(x):
        x = np.moveaxis(x, -1, 0).reshape(*own_shape, *x.shape[:-1])
        return {pair: x[places[pair][-len(own_shape) - 1 :]] for pair in votes}

    bias, use, ignore = (per_pair(params[x]) for x in ("bias", "beta_use", "beta_ignore"))
    votes = {pair: vote + bias[pair] for pair, vote in votes.items()}
    return reference.heinsen(votes, activations, use, ignore, floor=1)


def _route_example(case, kernel, params, poses, activations, mask):
    rule = RULES[case.rule]
    squares = (poses**2).sum((-2, -1), keepdims=True)
    if isinstance(rule, nn.DynamicRouting | nn.UniformRouting):
        poses = poses * activations[..., None, None] / np.sqrt(squares)
    elif rule.normalize:
        poses = poses / np.sqrt(squares / math.prod(case.pose[:2]) + 1e-6)
    votes, out, places = _problem(case, kernel, poses)
    votes = {pair: vote for pair, vote in votes.items() if mask[pair[0]]}
    children = reference.children_by_parent(votes)
    uniform = reference.softmax(dict.fromkeys(votes, 0))
    mass = {j: sum(uniform[i, j] for i in children[j]) for j in children}

    def scale(j):
        count = len(children[j])
        shared = case.types / max(count, case.types)
        return {"dense": 1, "conv": count / case.parents / mass[j], "class": shared}[case.kind]

    if case.rule == "bayes":
        found = reference.variational_bayes(votes, activations, **params)
    elif case.rule == "heinsen":
        found = _heinsen(votes, activations, params, places, kernel.shape[:-3])
    elif not isinstance(rule, nn.EMRouting):
        iterations, leaky = getattr(rule, "iterations", 1), getattr(rule, "leaky", False)
        found = reference.dynamic(votes, iterations, params.get("bias"), leaky, scale)
    elif rule.normalize:
        lambdas, dim = np.linspace(0, 4, rule.iterations + 1)[1:], case.pose[0] * case.pose[2]
        options = {"unit": lambda j: dim * mass[j], "damped": rule.iterations > 1}
        found = reference.em(votes, activations, **params, lambdas=lambdas, floor=1, **options)
    elif rule.inverse_temperature is None:
        found = reference.em(votes, activations, **params)
    else:
        found = reference.em(votes, activations, **params, lambdas=[0.05] * 3, floor=0.01)
    pairs = (*out, *case.window) if case.kind == "conv" else case.grid
    return (
        reference.as_array(found[0], out).reshape(*out, -1, case.pose[0], case.pose[2]),
        reference.as_array(found[1], out),
        reference.couplings_array(found[2], places, (*pairs, case.types, case.parents)),
    )


def by_numpy(case, layer, children, mask):
    """The poses, activations and couplings."""
    kernel = np.float64(layer.kernel.get_value())
    params = {name: np.float64(x.get_value()) for name, x in layer.routing_params.items()}
    examples = zip(*map(np.float64, children), mask, strict=True)
    results = [_route_example(case, kernel, params, *example) for example in examples]
    return [np.stack(x) for x in zip(*results, strict=True)]
