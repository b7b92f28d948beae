"""The presets' optimiser."""

import functools
from collections.abc import Callable

import optax
from flax import nnx, traverse_util
from flax.typing import PathParts
from jaxtyping import Array, PyTree

from capsjax import nn
from capsjax._spec import Resolved
from capsjax.nn._points import PointConv
from capsjax.nn._routed import RoutedLayer

_MAX_GRADIENT_NORM = 1.0
_BACKBONE_RATE_FACTOR = 0.1
# The usual size of Adam's step, over its rate. With convolutions, Muon's is scaled to match.
# Without them it is scaled by the root of a kernel's outputs over its inputs, if that is above 1.
_ADAMS_STEP = 0.2
CONVOLUTIONS = (nnx.Conv, nn.OrientedConv, PointConv)


def learning_rate(settings: Resolved) -> optax.Schedule:
    """A linear warm-up over 5% of the run, then a cosine to zero."""
    assert settings.learning_rate is not None
    warmup, peak = settings.steps // 20, settings.learning_rate
    return optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, settings.steps)


def _as_matrix(rank: int, makes_votes: bool) -> optax.contrib.MuonDimensionNumbers:
    """A kernel maps its other axes to `out`; one of `[..., parents, in, out]` to `parents` too."""
    outputs = (rank - 3, rank - 1) if makes_votes else (rank - 1,)
    inputs = tuple(axis for axis in range(rank) if axis not in outputs)
    return optax.contrib.MuonDimensionNumbers(inputs, outputs)


def make_optimizer(
    settings: Resolved, model: nnx.Module, muon_moves_convolutions: bool
) -> optax.GradientTransformation:
    """AdamW or Muon on clipped gradients. Checkpoints name its state by its place in the chain."""
    layers: dict[PathParts, nnx.Module] = {
        tuple(map(str, path)): layer for path, layer in nnx.iter_modules(model)
    }

    def where(applies: Callable[[PathParts], bool]) -> Callable[[PyTree], PyTree]:
        return lambda params: traverse_util.path_aware_map(lambda path, _: applies(path), params)

    def is_kernel_of(kinds: type | tuple[type, ...], path: PathParts) -> bool:
        return isinstance(layers.get(path[:-1]), kinds) and path[-1] == "kernel"

    makes_votes = functools.partial(is_kernel_of, RoutedLayer)
    rate = learning_rate(settings)
    decay = settings.weight_decay or 0.0
    muon = (RoutedLayer, *CONVOLUTIONS) if muon_moves_convolutions else (RoutedLayer,)
    if settings.muon and any(isinstance(layer, muon) for layer in layers.values()):

        def matrix(path: PathParts, x: Array) -> optax.contrib.MuonDimensionNumbers | None:
            return _as_matrix(x.ndim, makes_votes(path)) if is_kernel_of(muon, path) else None

        rule = optax.contrib.muon(
            rate,
            weight_decay=decay,
            muon_weight_dimension_numbers=functools.partial(traverse_util.path_aware_map, matrix),
            consistent_rms=_ADAMS_STEP if muon_moves_convolutions else None,
        )
    else:
        kernels = where(lambda path: str(path[-1]).endswith("kernel"))
        rule = optax.adamw(rate, weight_decay=decay, mask=kernels)
    return optax.chain(
        optax.clip_by_global_norm(_MAX_GRADIENT_NORM),
        rule,
        optax.masked(optax.scale(settings.capsule_rate_factor or 1.0), where(makes_votes)),
        optax.masked(
            optax.scale(_BACKBONE_RATE_FACTOR),
            where(lambda path: settings.backbone is not None and path[0] == "backbone"),
        ),
    )
