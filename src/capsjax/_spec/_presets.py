"""The networks and recipes behind `--preset`, and the settings that follow from the data."""

import collections
import dataclasses
import math
from typing import Any

from flax import nnx

from capsjax import nn
from capsjax._checks import InputError
from capsjax._runs import Code, Resolved, Settings
from capsjax.data import Dataset

# However small the data set, a preset's epochs come to at least this many steps.
_MIN_STEPS = 300
# The presets' epochs suit 55,000 digits. Other data is passed through this many times, unless
# that is more than this many images.
_OWN_EPOCHS, _OWN_IMAGES = 50, 128_000


@dataclasses.dataclass(frozen=True)
class Preset:
    """A network by its name in `models`, and the settings that build its optimiser and task."""

    network: str | None
    settings: dict[str, Any]
    least_side: int = 1
    segments: bool = False
    muon_layers: tuple[type, ...] = (nn._RoutedLayer, nnx.Conv)  # Whose kernels `muon` moves.
    # For a recipe that was chosen on MNIST: what changes on other data, besides the length.
    off_digits: dict[str, Any] | None = None
    # By a built-in data set's name: the changes that did best on its validation split.
    tuned: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)


_COMMON: dict[str, Any] = {
    "accumulate": 1,
    "muon": False,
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
_ROUTED: dict[str, Any] = {
    "routing": "em",
    "head": "shared",
    "coordinate_addition": True,
    "capsule_rate_factor": 1.0,
}
_MATRIX = _ROUTED | {"loss": "spread", "batch_size": 32, "learning_rate": 1e-2, "epochs": 10}
_SMALL = _MATRIX | {"channels": 64, "types": (8, 16, 16)}
_VECTOR: dict[str, Any] = {
    "loss": "margin",
    "reconstruction_weight": 0.0005,
    "capsule_rate_factor": 1.0,
}
_MASKS: dict[str, Any] = {"loss": "dice", "batch_size": 4, "learning_rate": 1e-2, "steps": 2400}
_BOLDER = {"learning_rate": 2e-2, "weight_decay": 0.05}
_LONG: dict[str, Any] = {"muon": True, "weight_decay": 0.01, "loss": "margin"}
# Fashion-MNIST's clothes are centred and upright, and fill the image.
_UPRIGHT: dict[str, Any] = {"shift": 1, "rotate": 0.0, "zoom": 0.0}

PRESETS = {
    "demo": Preset("MatrixCapsNet", _SMALL | {"epochs": None, "steps": 1500, "shift": 1}, 17),
    "matrix-small": Preset(
        "MatrixCapsNet",
        _SMALL | {"loss": "cross-entropy", "epochs": 4},
        17,
        off_digits=_BOLDER,
        tuned={
            "mnist": _LONG
            | {"learning_rate": 8e-3, "batch_size": 64, "epochs": 19, "rotate": 8.0, "zoom": 0.1},
            "affine_mnist": _LONG | {"learning_rate": 1.5e-2, "epochs": 1.1, "shift": 0},
            "fashion_mnist": {"epochs": 6, "shift": 0},
        },
    ),
    "matrix": Preset(
        "MatrixCapsNet", _MATRIX | {"channels": 32, "types": (32, 32, 32)}, 17, off_digits={}
    ),
    "capsnet": Preset(
        "CapsNet",
        _VECTOR
        | {"routing": "dynamic", "channels": 256, "types": (32,), "batch_size": 128, "epochs": 8}
        | {"learning_rate": 1e-3, "capsule_rate_factor": 10.0, "weight_decay": 0.05},
        17,
        off_digits={},
    ),
    "capsnet-small": Preset(
        "CapsNet",
        _VECTOR
        | {"routing": "dynamic", "channels": 64, "types": (8,), "batch_size": 128, "epochs": 8}
        | {"muon": True, "learning_rate": 1e-3, "capsule_rate_factor": 15.0, "weight_decay": 0.05},
        17,
        off_digits={},
        tuned={"multimnist": {"epochs": 2.5, "shift": 0}},
    ),
    "efficient": Preset(
        "EfficientCapsNet",
        _VECTOR
        | {"routing": "self-attention", "batch_size": 64, "learning_rate": 4e-3}
        | {"weight_decay": 0.02, "epochs": 16, "rotate": 10.0, "zoom": 0.1},
        11,
        off_digits={},
        tuned={"fashion_mnist": _UPRIGHT | {"epochs": 8}},
    ),
    "cnn": Preset(
        "CNN",
        {"loss": "cross-entropy", "batch_size": 64, "learning_rate": 2e-3, "epochs": 10},
        16,
        off_digits={},
        tuned={"fashion_mnist": _UPRIGHT},
    ),
    "residual": Preset(
        "ResidualCapsNet",
        _ROUTED
        | {"channels": 32, "types": (8, 8), "depth": 1, "loss": "cross-entropy", "batch_size": 64}
        | {"learning_rate": 1e-2, "weight_decay": 0.05, "epochs": 20, "shift": 3, "flip": True}
        | {"muon": True},
        off_digits={},
        tuned={"fashion_mnist": {"epochs": 17, "learning_rate": 5e-3, "shift": 1}},
    ),
    "backbone": Preset(
        "BackboneCapsNet",
        _ROUTED
        | {"backbone": "resnet18", "types": (32,), "image_size": (192, 192), "standardize": False}
        | {
            "loss": "cross-entropy",
            "batch_size": 32,
            "learning_rate": 3e-3,
            "epochs": 15,
            "shift": 0,
        },
    ),
    "segcaps": Preset(
        "SegCaps",
        # Under Adam, SegCaps learns little beyond colours.
        _MASKS | {"routing": "dynamic", "width": 0.5, "muon": True, "capsule_rate_factor": 5.0},
        segments=True,
        muon_layers=(nn._RoutedLayer,),
    ),
    "unet": Preset("UNet", _MASKS | {"channels": 8}, segments=True),
}
_OWN_MODEL = Preset(
    None,
    {
        "batch_size": 32,
        "learning_rate": 1e-3,
        "capsule_rate_factor": 1.0,
        "epochs": 10,
        "standardize": False,
    },
)

# Settings that only some networks have; a preset has those that it gives a value.
ARCHITECTURE = (
    "routing",
    "backbone",
    "channels",
    "types",
    "depth",
    "width",
    "head",
    "coordinate_addition",
)
OF_OPTIMIZER = ("learning_rate", "muon", "weight_decay", "capsule_rate_factor")
_FROM_DATA = {
    "preset": "demo; backbone with --backbone; segcaps with --masks",
    "iterations": "the rule's own: 3, or 2 for inverted-attention",
    "standardize": "on, except for MNIST and its kin and with a backbone",
    "image_size": (
        "the commonest size, scaled to 48 if above 64; with masks up to 256; 192 with a backbone"
    ),
    "pixel_range": "from the training images",
    **dict.fromkeys(("path_column", "label_column", "split_column"), "found in the table"),
    **dict.fromkeys(("validation_share", "test_share"), "0.1, up to 5,000 images"),
    "select_by": "accuracy; dice with masks",
    "checkpoint_every": "a tenth of the run, from 100 to 2,000",
}


def describe_default(name: str) -> str:
    """A setting's default in words, for the command's help."""
    by_value = collections.defaultdict(list)
    for preset, record in PRESETS.items():
        if (value := (_COMMON | record.settings).get(name)) is not None:
            by_value[" ".join(map(str, value)) if isinstance(value, tuple) else str(value)].append(
                preset
            )
    if name in _FROM_DATA or not by_value:
        return _FROM_DATA.get(name, "off")
    if [*by_value.values()] == [[*PRESETS]]:
        return next(iter(by_value))
    text = "; ".join(f"{value} for {', '.join(presets)}" for value, presets in by_value.items())
    changes = (x for p in PRESETS.values() for x in (p.off_digits or {}, *p.tuned.values()))
    return text + "; depends on the data" * any(name in x for x in changes)


def preset_of(settings: Settings | Resolved) -> Preset:
    """The record behind settings that `with_preset` has filled in."""
    return PRESETS[settings.preset] if settings.preset else _OWN_MODEL


def with_preset(
    requested: Settings, code: Code, has_masks: bool = False, **changes: Any
) -> Settings:
    """Fill in the preset, with `changes` to it, and refuse settings that would have no effect."""
    given = requested._given()
    if (name := requested.preset) is None and code.model is None:
        name = "backbone" if requested.backbone else "segcaps" if has_masks else "demo"
    if name is not None and name not in PRESETS:
        raise InputError(f"preset must be one of {', '.join(PRESETS)}, but is {name!r}.")
    defaults: dict[str, Any] = (
        _COMMON | {"preset": name} | (PRESETS[name] if name else _OWN_MODEL).settings | changes
    )
    holder = f"The preset {name}"
    if code.model:
        holder = "A model of your own"
        defaults = {k: x for k, x in defaults.items() if k not in ARCHITECTURE}
        defaults |= {"standardize": False, "reconstruction_weight": 0.0}
    asked = given | ({"routing": True} if code.routing else {})
    unused = [key for key in ARCHITECTURE if key in asked and key not in defaults]
    if code.model:
        unused += [key for key in ("iterations", "standardize") if given.get(key)]
        unused += ["dtype"] * (requested.dtype == "bfloat16")
    elif "routing" not in defaults:
        unused += [
            key
            for key in ("iterations", "reconstruction_weight", "capsule_rate_factor")
            if given.get(key)
        ]
    elif requested.reconstruction_weight and (
        PRESETS[str(name)].segments or requested.head == "average_pool"
    ):
        unused.append("reconstruction_weight")
    if name == "backbone" and requested.standardize:
        unused.append("standardize")
    if unused:
        raise InputError(f"{holder} has no {unused[0]}. Leave that setting out.")
    heads = (
        "shared",
        "max_pool" if name and PRESETS[name].network == "MatrixCapsNet" else "average_pool",
    )
    if requested.head not in (None, *heads):
        raise InputError(f"head must be {' or '.join(heads)} for the preset {name}.")
    if code.optimizer:
        if clashes := [key for key in OF_OPTIMIZER if key in given]:
            raise InputError(f"{clashes[0]} is for the built-in optimiser. Set it in your own.")
        defaults |= dict.fromkeys(OF_OPTIMIZER)
    if requested.freeze and not (code.model or requested.init_from or name == "backbone"):
        raise InputError("freeze needs trained weights: add --backbone or --init-from.")
    if "steps" in given and "epochs" in given:
        raise InputError("Give the length of the run as steps or as epochs, not both.")
    if "steps" in given or "epochs" in given:
        defaults |= {"steps": None, "epochs": None}
    if "types" in given and len(given["types"]) != len(defaults["types"]):
        raise InputError(
            f"types must be {len(defaults['types'])} number(s) for the preset {name}, "
            f"but is {given['types']}."
        )
    return Settings(**defaults | given | ({"loss": None} if code.loss else {}))


def resolve(requested: Settings, code: Code, dataset: Dataset) -> Settings:
    """Fill in everything, including what depends on the data."""
    has_masks, name = dataset._masks is not None, dataset._name or ""
    filled = with_preset(requested, code, has_masks)
    preset = preset_of(filled)
    if not code.model and preset.segments != has_masks:
        raise InputError(
            f"The preset {filled.preset} "
            + (
                "segments images. Name their --masks."
                if preset.segments
                else "classifies images. With masks, use segcaps or unet."
            )
        )
    is_digits = bool(name) and (not name.startswith("tfds:") or "mnist" in name)
    is_own = not is_digits and not dataset.preprocessing.standardize
    changes = (preset.off_digits if is_own else preset.tuned.get(name)) or {}
    settings = dataclasses.asdict(with_preset(requested, code, has_masks, **changes))
    defaults = {
        "standardize": is_own,
        "select_by": "dice" if has_masks else "accuracy",
        "loss": None if code.loss else "dice" if has_masks else "cross-entropy",
    }
    settings |= {key: x for key, x in defaults.items() if settings[key] is None}
    if dataset.preprocessing.crop is not None and requested.shift is None:
        settings["shift"] = 0  # The random crop shifts already.
    if name.startswith("tfds:smallnorb") and requested.jitter is None:
        settings["jitter"] = 0.4
    if settings["steps"] is None:
        images = settings["epochs"] * len(dataset.train)
        if is_own and preset.off_digits is not None and requested.epochs is None:
            images = max(images, min(_OWN_EPOCHS * len(dataset.train), _OWN_IMAGES))
        steps = math.ceil(images / settings["batch_size"])
        settings["steps"] = max(steps, _MIN_STEPS) if requested.epochs is None else steps
    if settings["checkpoint_every"] is None:
        settings["checkpoint_every"] = min(2000, 100 * math.ceil(settings["steps"] / 1000))
    return Settings(**settings | {"epochs": None})
