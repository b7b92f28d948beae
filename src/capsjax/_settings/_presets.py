"""The networks and recipes behind `--preset`."""

import collections
import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Preset:
    """A network by its name in `models`, and the settings that build its optimiser and task."""

    network: str | None
    settings: dict[str, Any]
    muon_moves_convolutions: bool = True
    # For a recipe that was chosen on MNIST: what changes on other data, besides the length.
    off_digits: dict[str, Any] | None = None
    # By a built-in data set's name: the changes that did best on its validation split.
    tuned: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)


COMMON: dict[str, Any] = {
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
_TOYS: dict[str, Any] = {
    "epochs": None,
    "steps": 12_000,
    "muon": True,
    "learning_rate": 1.5e-2,
    "capsule_rate_factor": 0.3,
    "weight_decay": 0.1,
    "loss": "spread",
    "shift": 0,
    "rotate": 15.0,
    "zoom": 0.2,
    "jitter": 0.1,
}

PRESETS = {
    "demo": Preset("MatrixCapsNet", _SMALL | {"epochs": None, "steps": 1500, "shift": 1}),
    "matrix-small": Preset(
        "MatrixCapsNet",
        _SMALL | {"loss": "cross-entropy", "epochs": 4},
        off_digits=_BOLDER,
        tuned={
            "mnist": _LONG
            | {"learning_rate": 8e-3, "batch_size": 64, "epochs": 19, "rotate": 8.0, "zoom": 0.1},
            "affine_mnist": _LONG | {"learning_rate": 1.5e-2, "epochs": 1.1, "shift": 0},
            "fashion_mnist": {"epochs": 6, "shift": 0},
            "smallnorb": _TOYS,
        },
    ),
    "matrix": Preset(
        "MatrixCapsNet", _MATRIX | {"channels": 32, "types": (32, 32, 32)}, off_digits={}
    ),
    "capsnet": Preset(
        "CapsNet",
        _VECTOR
        | {"routing": "dynamic", "channels": 256, "types": (32,), "batch_size": 128, "epochs": 8}
        | {"learning_rate": 1e-3, "capsule_rate_factor": 10.0, "weight_decay": 0.05},
        off_digits={},
    ),
    "capsnet-small": Preset(
        "CapsNet",
        _VECTOR
        | {"routing": "dynamic", "channels": 64, "types": (8,), "batch_size": 128, "epochs": 8}
        | {"muon": True, "learning_rate": 1e-3, "capsule_rate_factor": 15.0, "weight_decay": 0.05},
        off_digits={},
        tuned={"multimnist": {"epochs": 2.5, "shift": 0}},
    ),
    "efficient": Preset(
        "EfficientCapsNet",
        _VECTOR
        | {"routing": "self-attention", "batch_size": 64, "learning_rate": 4e-3}
        | {"weight_decay": 0.02, "epochs": 16, "rotate": 10.0, "zoom": 0.1},
        off_digits={},
        tuned={"fashion_mnist": _UPRIGHT | {"epochs": 8}},
    ),
    "cnn": Preset(
        "CNN",
        {"loss": "cross-entropy", "batch_size": 64, "learning_rate": 2e-3, "epochs": 10},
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
    "oriented": Preset(
        "OrientedCapsNet",
        {
            "routing": "em",
            "head": "shared",
            "capsule_rate_factor": 1.0,
            "channels": 8,
            "types": (8,),
        }
        | {
            "loss": "cross-entropy",
            "batch_size": 32,
            "learning_rate": 1e-2,
            "epochs": 5,
            "muon": True,
        }
        | {"weight_decay": 0.02, "rotate": 22.5, "zoom": 0.1, "shift": 1},
        off_digits={},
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
        muon_moves_convolutions=False,
    ),
    "backbone-masks": Preset(
        "BackboneSegmenter",
        _MASKS
        | {"backbone": "resnet18", "routing": "em", "types": (16,), "head": "shared"}
        | {"channels": 96, "standardize": False, "capsule_rate_factor": 1.0, "learning_rate": 4e-3}
        | {"flip": True},
    ),
    "unet": Preset("UNet", _MASKS | {"channels": 8}),
}
OWN_MODEL = Preset(
    None,
    {
        "batch_size": 32,
        "learning_rate": 1e-3,
        "capsule_rate_factor": 1.0,
        "epochs": 10,
        "standardize": False,
    },
)

_FROM_DATA = {
    "preset": "demo; backbone with --backbone; segcaps or backbone-masks with --masks",
    "ignore_label": "255, if the other values are class ids",
    "background": "the lowest value",
    "unmasked": "refuse it",
    "crop_size": "256, where shrinking the masks would lose detail",
    "iterations": "the rule's own: 3, or 2 for inverted-attention",
    "standardize": "on, except for MNIST and its kin and with a backbone",
    "image_size": (
        "the commonest size, scaled to 48 if above 64; with masks up to 256; 192 with a backbone"
    ),
    "task": "segmentation with --masks, else classification",
    "axes": "those of pictures, if the array plainly holds some",
    "scale_each": "on for signals to classify and for scans, except CT and with a model of your "
    "own",
    "pixel_range": "from the training images",
    **dict.fromkeys(("path_column", "label_column", "split_column"), "found in the table"),
    **dict.fromkeys(("validation_share", "test_share"), "0.1, up to 5,000 images"),
    "select_by": "accuracy; balanced_accuracy with class weights; dice with masks; r2 for "
    "regression",
    "checkpoint_every": "a tenth of the run, from 100 to 2,000",
}


def describe_default(name: str) -> str:
    """A setting's default in words, for the command's help."""
    by_value = collections.defaultdict(list)
    for preset, record in PRESETS.items():
        value = (COMMON | record.settings).get(name)
        if value is not None:
            shown = " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
            by_value[shown].append(preset)
    if name in _FROM_DATA or not by_value:
        return _FROM_DATA.get(name, "off")
    if [*by_value.values()] == [[*PRESETS]]:
        return next(iter(by_value))
    text = "; ".join(f"{value} for {', '.join(presets)}" for value, presets in by_value.items())
    changes = (x for p in PRESETS.values() for x in (p.off_digits or {}, *p.tuned.values()))
    return f"{text}; depends on the data" if any(name in x for x in changes) else text
