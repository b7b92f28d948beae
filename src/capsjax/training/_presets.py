"""The networks and recipes behind `--preset`."""

import dataclasses
import math
from typing import Any

from capsjax.training._settings import Settings

# However small the data set, a preset's epochs come to at least this many steps.
_MIN_STEPS = 300

_COMMON: dict[str, Any] = {
    "accumulate": 1,
    "weight_decay": 0.0,
    "reconstruction_weight": 0.0,
    "shift": 2,
    "rotate": 0.0,
    "zoom": 0.0,
    "flip": False,
    "jitter": 0.0,
    "dtype": "float32",
    "seed": 0,
    "log_every": 20,
}
_MATRIX: dict[str, Any] = {
    "routing": "em",
    "head": "shared",
    "coordinate_addition": True,
    "loss": "spread",
    "batch_size": 32,
    "learning_rate": 1e-2,
    "capsule_rate_factor": 1.0,
    "epochs": 10,
}
_VECTOR: dict[str, Any] = {
    "loss": "margin",
    "reconstruction_weight": 0.0005,
    "capsule_rate_factor": 1.0,
}

# The network of each preset, and its settings.
PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "demo": (
        "MatrixCapsNet",
        _MATRIX | {"channels": 64, "types": (8, 16, 16), "epochs": None, "steps": 1500, "shift": 1},
    ),
    "matrix-small": (
        "MatrixCapsNet",
        _MATRIX | {"channels": 64, "types": (8, 16, 16), "loss": "cross-entropy", "epochs": 4},
    ),
    "matrix": ("MatrixCapsNet", _MATRIX | {"channels": 32, "types": (32, 32, 32)}),
    "capsnet": (
        "CapsNet",
        _VECTOR
        | {"routing": "dynamic", "channels": 256, "types": (32,), "batch_size": 128, "epochs": 8}
        | {"learning_rate": 1e-3, "capsule_rate_factor": 10.0, "weight_decay": 0.05},
    ),
    "efficient": (
        "EfficientCapsNet",
        _VECTOR
        | {"routing": "self-attention", "batch_size": 64, "learning_rate": 4e-3}
        | {"weight_decay": 0.02, "epochs": 16, "rotate": 10.0, "zoom": 0.1},
    ),
    "cnn": (
        "CNN",
        {"loss": "cross-entropy", "batch_size": 64, "learning_rate": 2e-3, "epochs": 10},
    ),
}

# Settings that only some networks have; a preset has those that it gives a value.
_ARCHITECTURE = ("routing", "channels", "types", "head", "coordinate_addition")


def with_preset(requested: Settings) -> Settings:
    """Fill in what the preset decides, and refuse settings that it has no use for."""
    preset = requested.preset or "demo"
    defaults: dict[str, Any] = _COMMON | {"preset": preset} | PRESETS[preset][1]
    given = {k: v for k, v in dataclasses.asdict(requested).items() if v is not None}
    unused = [name for name in _ARCHITECTURE if name in given and name not in defaults]
    if "routing" not in defaults:
        of_capsules = ("iterations", "reconstruction_weight", "capsule_rate_factor")
        unused += [name for name in of_capsules if given.get(name)]
    if unused:
        raise ValueError(f"The preset {preset} has no {unused[0]}. Leave that setting out.")
    if "steps" in given and "epochs" in given:
        raise ValueError("Give the length of the run as steps or as epochs, not both.")
    if "steps" in given or "epochs" in given:
        defaults |= {"steps": None, "epochs": None}
    if "types" in given and len(given["types"]) != len(defaults["types"]):
        raise ValueError(
            f"types must be {len(defaults['types'])} number(s) for the preset {preset}, "
            f"but is {given['types']}."
        )
    return Settings(**defaults | given)


def resolve(requested: Settings, examples: int, is_cropped: bool, is_smallnorb: bool) -> Settings:
    """Fill in everything, including what depends on the data."""
    settings = dataclasses.asdict(with_preset(requested))
    if is_cropped and requested.shift is None:
        settings["shift"] = 0  # The random crop shifts already.
    if is_smallnorb and requested.jitter is None:
        settings["jitter"] = 0.4
    if settings["steps"] is None:
        steps = math.ceil(settings["epochs"] * examples / settings["batch_size"])
        settings["steps"] = max(steps, _MIN_STEPS) if requested.epochs is None else steps
    if settings["checkpoint_every"] is None:
        settings["checkpoint_every"] = min(2000, 100 * math.ceil(settings["steps"] / 1000))
    return Settings(**settings | {"epochs": None})
