"""Fills in the settings that were not given, and refuses those that would have no effect.

From the weakest up, the layers are: what all presets share, the preset, its recipe for the data,
what the run of `init_from` passes on, and what was given.
"""

import math
from collections.abc import Mapping
from typing import Any

from capsjax._errors import InputError
from capsjax._settings import (
    COMMON,
    DATA_SETTINGS,
    NAMED_SETS,
    OWN_MODEL,
    PRESETS,
    Resolved,
    given_in,
)
from capsjax._spec._code import Code
from capsjax._spec._spec import RunSpec
from capsjax._tasks import TASKS
from capsjax.data import Dataset, Preprocessing
from capsjax.models._table import BLUEPRINTS, Blueprint

SettingValues = Mapping[str, Any]

# However small the data set, a preset's epochs come to at least this many steps.
_MIN_STEPS = 300
# The presets' epochs suit 55,000 digits. Other data is passed through this many times, unless
# that is more than this many images.
_OWN_EPOCHS, _OWN_IMAGES = 50, 128_000

_OF_NETWORKS = {name for x in BLUEPRINTS.values() for name in x.settings(None)}
_OF_OWN_MODELS = {"capsule_rate_factor", "reconstruction_weight"}
_OF_OPTIMIZER = ("learning_rate", "muon", "weight_decay", "capsule_rate_factor")
_OF_ONE_RUN = (
    "steps",
    "epochs",
    "checkpoint_every",
    "folds",
    "freeze",
    "init_from",
    "class_weights",
    "seed",
)
# These values ask for nothing, so anything can grant them.
_NEUTRAL = {"standardize": False, "reconstruction_weight": 0, "dtype": "float32"}


def inherited_from(parent: RunSpec, given: SettingValues, code: Code) -> dict[str, Any]:
    """The network and the recipe that a run passes on, unless another network is named."""
    if code.model or given.get("preset") not in (None, parent.settings.preset):
        return {}
    names = (_OF_NETWORKS - {"capsule_rate_factor"}) | {"preset", *parent.requested}
    names -= {*_OF_ONE_RUN, *DATA_SETTINGS}
    if "routing" in given or code.routing:
        names.discard("iterations")
    return {name: x for name, x in given_in(parent.settings).items() if name in names}


def fill(
    given: SettingValues,
    inherited: SettingValues,
    code: Code,
    task: str,
    recipe: SettingValues | None = None,
) -> Resolved:
    """The settings, as far as they are known without the data."""
    asked = {**inherited, **given}
    name = asked.get("preset")
    if name is None and code.model is None:
        name = TASKS[task].backbone_preset if "backbone" in asked else TASKS[task].preset
    if name is not None and name not in PRESETS:
        raise InputError(f"preset must be one of {', '.join(PRESETS)}, but is {name!r}.")
    preset = PRESETS[name] if name else OWN_MODEL
    defaults: dict[str, Any] = {**COMMON, **preset.settings, **(recipe or {})}
    if code.model:
        holder, usable = "A model of your own", _OF_OWN_MODELS
        defaults = {k: x for k, x in defaults.items() if k not in _OF_NETWORKS - usable}
        defaults |= _NEUTRAL
    else:
        holder, usable = _usable(str(name), asked.get("head", defaults.get("head")))
    _refuse_unused(given, code, holder, usable)

    if "types" in given and len(given["types"]) != len(defaults["types"]):
        count = len(defaults["types"])
        raise InputError(
            f"types must be {count} number(s) for the preset {name}, but is {given['types']}."
        )
    if given.get("freeze") and not (code.model or "init_from" in given or "backbone" in defaults):
        raise InputError("freeze needs trained weights: add --backbone or --init-from.")
    if "steps" in given and "epochs" in given:
        raise InputError("Give the length of the run as steps or as epochs, not both.")
    if "steps" in given or "epochs" in given:
        defaults |= {"steps": None, "epochs": None}
    values = defaults | asked | {"preset": name}
    if code.optimizer:
        values |= dict.fromkeys(_OF_OPTIMIZER)
    if code.loss:
        values["loss"] = None
    return Resolved(**values)


def _usable(preset: str, head: str | None) -> tuple[str, set[str]]:
    """A preset's network in words, and the settings that it takes."""
    blueprint = blueprint_of(preset)
    if not blueprint.heads or head == "shared":
        return f"The preset {preset}", blueprint.settings(None)
    if head not in blueprint.heads:
        raise InputError(f"head must be {' or '.join(blueprint.heads)} for the preset {preset}.")
    return f"The preset {preset} with the head {head}", blueprint.settings(head)


def _refuse_unused(given: SettingValues, code: Code, holder: str, usable: set[str]) -> None:
    names = [name for name, x in given.items() if name not in _NEUTRAL or x != _NEUTRAL[name]]
    if code.routing:
        names.append("routing")
    for name in names:
        if name in _OF_NETWORKS - usable:
            raise InputError(f"{holder} has no {name}. Leave that setting out.")
        if code.optimizer and name in _OF_OPTIMIZER:
            raise InputError(f"{name} is for the built-in optimiser. Set it in your own.")


def resolve_settings(
    given: SettingValues, inherited: SettingValues, code: Code, dataset: Dataset
) -> Resolved:
    """Fill in everything, including what depends on the data."""
    source = dataset.metadata.source
    task_name = dataset.metadata.targets.task
    task, asked = TASKS[task_name], {**inherited, **given}
    preprocessing = dataset.preprocessing
    if preprocessing.is_cloud and not code.model:
        inherited = {"preset": "points", **inherited}
    preset_name = fill(given, inherited, code, task_name).preset
    preset = PRESETS[preset_name] if preset_name else OWN_MODEL
    unusable = {*task.unusable}
    if not code.model:
        blueprint = blueprint_of(preset_name)
        _check_takes(str(preset_name), preprocessing)
        if blueprint.task != task.networks:
            raise InputError(f"The preset {preset_name} {TASKS[blueprint.task].advice}")
        if preprocessing.is_array or "reconstruction_weight" not in blueprint.settings(None):
            unusable.add("reconstruction_weight")
    if preprocessing.is_cloud:
        unusable |= {"shift", "jitter"}
    elif len(preprocessing.size) == 1:
        unusable.add("rotate")
    if preprocessing.windows > 1:
        unusable.add("reconstruction_weight")
    for setting in sorted(name for name in unusable if given.get(name)):
        raise InputError(f"{setting} has no meaning for this data and task. Leave it out.")
    for setting in ("select_by", "patience"):
        if setting in given and not len(dataset.validation):
            raise InputError(f"{setting} needs a validation split, but validation_share is 0.")

    named_set = NAMED_SETS.get(source.set_name)
    is_own = named_set is None
    changes = named_set.recipe_for(str(preset_name)) if named_set else preset.on_own_data
    recipe: dict[str, Any] = dict(changes or {})
    recipe |= dict.fromkeys(task.unusable)
    if preset.settings.get("loss") not in task.losses:
        recipe["loss"] = None
    if preprocessing.is_array:
        recipe |= _for_arrays(preprocessing, code)
    if preprocessing.crop is not None or preprocessing.tiles:
        recipe["shift"] = 0  # The random crop shifts already.
    recipe |= task.defaults
    values = {
        "standardize": is_own,
        "select_by": task.weighted_metric if "class_weights" in asked else task.metric,
        "loss": None if code.loss else task.losses[0],
    }
    values |= given_in(fill(given, inherited, code, task_name, recipe))
    if not len(dataset.validation):
        values["patience"] = None  # The run of `init_from` may have passed one on.
    for setting, known in (("loss", task.losses), ("select_by", task.selectable)):
        if values[setting] not in (None, *known):
            raise InputError(
                f"For this data, {setting} must be one of {', '.join(known)}, but is "
                f"{values[setting]}."
            )
    is_lengthened = is_own and preset.on_own_data is not None
    return Resolved(**_with_length(values, "epochs" in given, is_lengthened, dataset))


def blueprint_of(preset: str | None) -> Blueprint:
    """A preset's row in the table of networks. Only a user's own model has no preset."""
    return BLUEPRINTS[str(PRESETS[str(preset)].network)]


def _check_takes(preset: str, preprocessing: Preprocessing) -> None:
    blueprint = blueprint_of(preset)
    if blueprint.takes_points != preprocessing.is_cloud:
        raise InputError(
            "Point clouds take the preset points, and it takes nothing else: meshes, or arrays "
            "with --axes npc."
        )
    if preprocessing.is_array and not preprocessing.is_cloud and not blueprint.takes_arrays:
        raise InputError(
            f"The preset {preset} takes only pictures. Use matrix-small, residual or cnn; with "
            "masks, segcaps or unet."
        )


def _for_arrays(preprocessing: Preprocessing, code: Code) -> dict[str, Any]:
    """A user's own model gets its values untouched. Nothing is mirrored, turned or stretched."""
    recipe = {"shift": 0, "zoom": 0.0, "rotate": 0.0, "flip": False}
    if preprocessing.windows > 1:
        recipe["batch_size"] = 8
    if code.model or preprocessing.is_cloud:
        return recipe
    recipe |= {"standardize": not preprocessing.scale_each}
    # Only sound is shifted. In other signals, such as spectra, a place may tell the target.
    if preprocessing.sample_rate and preprocessing.windows == 1:
        recipe["shift"] = min(preprocessing.size[0] // 48, 256)
    if len(preprocessing.size) == 3:
        recipe |= {"shift": 2, "batch_size": 2 if preprocessing.tiles else 8}
    return recipe


def _with_length(
    values: SettingValues, is_given: bool, is_lengthened: bool, dataset: Dataset
) -> dict[str, Any]:
    steps = values.get("steps")
    if steps is None:
        images = values["epochs"] * len(dataset.train)
        if is_lengthened and not is_given:
            images = max(images, min(_OWN_EPOCHS * len(dataset.train), _OWN_IMAGES))
        steps = max(math.ceil(images / values["batch_size"]), 1 if is_given else _MIN_STEPS)
    every = min(2000, 100 * math.ceil(steps / 1000))
    return {"checkpoint_every": every, **values, "steps": steps, "epochs": None}
