"""The presets' optimiser."""

import functools
from typing import Any

import optax
from flax import nnx, traverse_util

from capsjax import nn
from capsjax._runs import Resolved
from capsjax.training._presets import preset_of

_MAX_GRADIENT_NORM = 1.0
_BACKBONE_RATE_FACTOR = 0.1


def learning_rate(settings: Resolved) -> optax.Schedule:
    """A linear warm-up over 5% of the run, then a cosine to zero."""
    assert settings.learning_rate is not None
    warmup, peak = settings.steps // 20, settings.learning_rate
    return optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, settings.steps)


def _as_matrix(rank: int) -> optax.contrib.MuonDimensionNumbers:
    """A routed layer's kernel `[..., parents, in, out]` maps the other axes to parents and out."""
    return optax.contrib.MuonDimensionNumbers((*range(rank - 3), rank - 2), (rank - 3, rank - 1))


def make_optimizer(settings: Resolved, model: nnx.Module) -> optax.GradientTransformation:
    """AdamW or Muon on clipped gradients. Checkpoints name its state by its place in the chain."""
    layers = nnx.iter_modules(model)
    routed = {tuple(map(str, path)) for path, layer in layers if isinstance(layer, nn._RoutedLayer)}

    def where(applies: Any) -> Any:
        return lambda params: traverse_util.path_aware_map(lambda path, _: applies(path), params)

    def makes_votes(path: tuple[Any, ...]) -> bool:
        return path[:-1] in routed and path[-1] == "kernel"

    rate, decay = learning_rate(settings), settings.weight_decay or 0.0
    if preset_of(settings).muon and routed:
        matrices = functools.partial(
            traverse_util.path_aware_map,
            lambda path, x: _as_matrix(x.ndim) if makes_votes(path) else None,
        )
        rule = optax.contrib.muon(rate, weight_decay=decay, muon_weight_dimension_numbers=matrices)
    else:
        kernels = where(lambda path: path[-1].endswith("kernel"))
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
