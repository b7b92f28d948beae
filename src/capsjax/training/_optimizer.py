"""The presets' optimiser."""

from typing import Any

import optax
from flax import nnx, traverse_util

from capsjax import nn
from capsjax._runs import Resolved

_MAX_GRADIENT_NORM = 1.0
_BACKBONE_RATE_FACTOR = 0.1


def learning_rate(settings: Resolved) -> optax.Schedule:
    """A linear warm-up over 5% of the run, then a cosine to zero."""
    assert settings.learning_rate is not None
    warmup, peak = settings.steps // 20, settings.learning_rate
    return optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, settings.steps)


def make_optimizer(settings: Resolved, model: nnx.Module) -> optax.GradientTransformation:
    """AdamW on clipped gradients. Checkpoints name its state by these places in the chain."""
    layers = nnx.iter_modules(model)
    routed = {tuple(map(str, path)) for path, layer in layers if isinstance(layer, nn._RoutedLayer)}

    def where(applies: Any) -> Any:
        return lambda params: traverse_util.path_aware_map(lambda path, _: applies(path), params)

    return optax.chain(
        optax.clip_by_global_norm(_MAX_GRADIENT_NORM),
        optax.adamw(
            learning_rate(settings),
            weight_decay=settings.weight_decay or 0.0,
            mask=where(lambda path: path[-1].endswith("kernel")),
        ),
        optax.masked(
            optax.scale(settings.capsule_rate_factor or 1.0),
            where(lambda path: path[:-1] in routed and path[-1] == "kernel"),
        ),
        optax.masked(
            optax.scale(_BACKBONE_RATE_FACTOR),
            where(lambda path: settings.backbone is not None and path[0] == "backbone"),
        ),
    )
