"""The networks and recipes behind `--preset`."""

import collections
import dataclasses

from capsjax._settings._named_sets import NAMED_SETS
from capsjax._settings._recipe import Recipe


@dataclasses.dataclass(frozen=True)
class Preset:
    """A network and how to train it.

    Attributes:
        network: Its name in `models`.
        settings: Those of the network, the optimiser and the task.
        muon_moves_convolutions: Whether `muon` moves them as well as the routed layers.
        on_own_data: For a recipe that was chosen on MNIST: what changes on a user's own data,
            beside the run's length.
    """

    network: str | None
    settings: Recipe
    muon_moves_convolutions: bool = True
    on_own_data: Recipe | None = None


COMMON = Recipe(
    accumulate=1,
    muon=False,
    weight_decay=0.0,
    reconstruction_weight=0.0,
    shift=2,
    rotate=0.0,
    zoom=0.0,
    flip=False,
    jitter=0.0,
    dtype="float32",
    seed=0,
    log_every=20,
)
_ROUTED = Recipe(routing="em", head="shared", capsule_rate_factor=1.0, loss="cross-entropy")
_ON_A_GRID = _ROUTED | Recipe(coordinate_addition=True)
_MATRIX = _ON_A_GRID | Recipe(loss="spread", batch_size=32, learning_rate=1e-2, epochs=10)
_SMALL = _MATRIX | Recipe(channels=64, types=(8, 16, 16))
_VECTOR = Recipe(loss="margin", reconstruction_weight=0.0005, capsule_rate_factor=1.0)
# CapsNet's vote matrices have far larger entries than its primary convolution, and Adam takes steps
# of one size. A rate that suits the convolution hardly moves them, and one that suits them silences
# the features below. Hence the presets' `capsule_rate_factor`.
_CAPSNET = _VECTOR | Recipe(
    routing="dynamic", batch_size=128, epochs=8, learning_rate=1e-3, weight_decay=0.05
)
_MASKS = Recipe(loss="dice", batch_size=4, learning_rate=1e-2, steps=2400)

PRESETS = {
    "demo": Preset("MatrixCapsNet", _SMALL | Recipe(epochs=None, steps=1500, shift=1)),
    "matrix-small": Preset(
        "MatrixCapsNet",
        _SMALL | Recipe(loss="cross-entropy", epochs=4),
        on_own_data=Recipe(learning_rate=2e-2, weight_decay=0.05),
    ),
    "matrix": Preset(
        "MatrixCapsNet", _MATRIX | Recipe(channels=32, types=(32, 32, 32)), on_own_data={}
    ),
    "capsnet": Preset(
        "CapsNet",
        _CAPSNET | Recipe(channels=256, types=(32,), capsule_rate_factor=10.0),
        on_own_data={},
    ),
    "capsnet-small": Preset(  # Measured on multimnist and affine_mnist only.
        "CapsNet",
        _CAPSNET | Recipe(channels=64, types=(8,), muon=True, capsule_rate_factor=15.0),
        on_own_data={},
    ),
    "efficient": Preset(
        "EfficientCapsNet",
        _VECTOR
        | Recipe(routing="self-attention", batch_size=64, epochs=16, rotate=10.0, zoom=0.1)
        | Recipe(learning_rate=4e-3, weight_decay=0.02),
        on_own_data=Recipe(rotate=0.0, zoom=0.0),
    ),
    "cnn": Preset(
        "CNN",
        Recipe(loss="cross-entropy", batch_size=64, learning_rate=2e-3, epochs=10),
        on_own_data={},
    ),
    "residual": Preset(
        "ResidualCapsNet",
        _ON_A_GRID
        | Recipe(channels=32, types=(8, 8), depth=1, batch_size=64, epochs=20, shift=3)
        | Recipe(muon=True, learning_rate=1e-2, weight_decay=0.05),
        on_own_data={},
    ),
    "oriented": Preset(
        "OrientedCapsNet",
        _ROUTED
        | Recipe(channels=8, types=(8,), batch_size=32, epochs=5, rotate=22.5, zoom=0.1, shift=1)
        | Recipe(muon=True, learning_rate=1e-2, weight_decay=0.02),
        on_own_data=Recipe(zoom=0.0),
    ),
    "points": Preset(
        "PointCapsNet",
        _ROUTED
        | Recipe(routing="dynamic", channels=64, types=(4,), depth=2, standardize=False, shift=0)
        | Recipe(batch_size=16, epochs=30, learning_rate=6e-3, weight_decay=0.05, muon=True)
        | Recipe(pose_weight=0.15),
    ),
    "backbone": Preset(
        "BackboneCapsNet",
        _ON_A_GRID
        | Recipe(backbone="resnet18", types=(32,), image_size=(192, 192), standardize=False)
        | Recipe(batch_size=32, epochs=15, learning_rate=3e-3, shift=0),
    ),
    "segcaps": Preset(
        "SegCaps",
        # Under Adam, SegCaps learns little beyond colours.
        _MASKS | Recipe(routing="dynamic", width=0.5, muon=True, capsule_rate_factor=5.0),
        muon_moves_convolutions=False,
    ),
    "backbone-masks": Preset(
        "BackboneSegmenter",
        _ROUTED
        | _MASKS
        | Recipe(backbone="resnet18", channels=96, types=(16,), standardize=False)
        | Recipe(learning_rate=4e-3),
    ),
    "unet": Preset("UNet", _MASKS | Recipe(channels=8)),
}
OWN_MODEL = Preset(
    None,
    Recipe(
        batch_size=32, learning_rate=1e-3, capsule_rate_factor=1.0, epochs=10, standardize=False
    ),
)

_FROM_DATA = {
    "preset": (
        "demo; points for meshes; backbone with --backbone; segcaps or backbone-masks with --masks"
    ),
    "ignore_label": "255, if the other values are class ids",
    "background": "the lowest value, if it has most of the pixels",
    "unmasked": "refuse it",
    "crop_size": "256, where shrinking the masks would lose detail; an eighth of a long signal",
    "iterations": "the rule's own: 3, or 2 for inverted-attention",
    "standardize": "on, except for MNIST and its kin and with a backbone",
    "image_size": (
        "the commonest size, scaled to 48 if above 64; with masks up to 256; 192 with a backbone"
    ),
    "task": "segmentation with --masks, else classification",
    "axes": "from the file, or for arrays nhw if square and nhwc with 1 or 3 channels",
    "scale_each": "on for MRI slices, and for volumes to segment whose peaks differ fourfold",
    "holdout": "runs; random for the named sets",
    "group_column": "one that is named like an id, or has many values that repeat",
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
    changes = [x.on_own_data or {} for x in PRESETS.values()]
    changes += [recipe for x in NAMED_SETS.values() for recipe in (x.common, *x.recipes.values())]
    return f"{text}; depends on the data" if any(name in x for x in changes) else text
