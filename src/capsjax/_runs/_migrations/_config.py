"""An older `config.json` as today's, with the values that its runs had."""

from typing import Any

from capsjax._runs._migrations._defaults import CHANGED_DEFAULTS, authors_lambdas
from capsjax._spec import RunSpec
from capsjax.data._source import Source


def has_manifest(spec: RunSpec) -> bool:
    """Whether a run lists its examples."""
    return spec.data.migrated_from not in (1, 2, 3)


def migrate_config(config: dict[str, Any], version: int) -> dict[str, Any]:
    """The fields of a `RunSpec`."""
    if version <= 3:
        config = _to_format_4(config, version)
    if version <= 4:
        config = _to_format_5(config)
    return _to_format_6(config, version)


def _to_format_6(config: dict[str, Any], version: int) -> dict[str, Any]:
    """Note how its data was read, in place of the options that said so."""
    data = config["data"]
    data.pop("has_manifest", None)
    config.pop("marks_pictures", None)
    config["targets"].pop("doubt", None)
    config["validates_as_tested"] = False
    _merge_grid_network(config["model"], len(config["preprocessing"]["size"]))
    if config["targets"].get("multi_label"):
        config["targets"]["tells_count"] = True
    data["migrated_from"] = version
    for name in ("links_copies", "stratifies_masks", "known_classes", "like"):
        data["options"].pop(name, None)
    if data["place"][0] is None or not Source(data["place"][0]).is_named:
        data["options"]["holdout"] = "random"
    for values in (config["settings"], config["requested"], data["options"]):
        if values.get("path_column") is not None:
            values["path_column"] = [values["path_column"]]
    return config


def _merge_grid_network(model: dict[str, Any], rank: int) -> None:
    """Arrays had networks of their own, whose parameters today's have under the same names."""
    if not str(model["network"]).startswith("Grid"):
        return
    model["network"] = model["network"].removeprefix("Grid")
    if model["network"] != "SegCaps":
        model["options"] |= {"any_size": True, "hears_loudness": False}
    elif rank == 3:
        model["options"]["window"] = 3


def _to_format_5(config: dict[str, Any]) -> dict[str, Any]:
    """Spell out the options that rules have gained, and the defaults that they have changed."""
    model = config["model"]
    rule = model.get("routing")
    if model["network"] is None or (rule and rule["name"] is None):
        model["advice"] = CHANGED_DEFAULTS
    elif rule and rule["name"] == "em":
        options = rule["options"]
        if not options["normalize"] and options["inverse_temperature"] is None:
            options["inverse_temperature"] = authors_lambdas(options["iterations"])
    elif rule and rule["name"] != "inverted-attention":
        rule["options"]["normalize"] = True
    return config


def _to_format_4(config: dict[str, Any], version: int) -> dict[str, Any]:
    settings, model, data = config["settings"], config["model"], config["data"]
    rule = model.get("routing")
    if version == 1 and rule:
        settings["capsule_rate_factor"] = 1.0
        if rule["name"] == "em":
            rule["options"]["damped"] = False
    if version <= 2:
        settings |= {"select_by": "accuracy", "standardize": False}
        data |= {"options": {}, "masks": None, "mask_values": None}
        config |= {"own": {}, "class_weights": None}
    settings.setdefault("muon", settings["preset"] in ("residual", "segcaps"))

    model["class_name"] = model.pop("class", None)
    if rule and rule["name"] is None:
        model["routing"] = {"name": None, "options": {}, "class_name": rule["class"]}
        model["traits"] = rule["options"]
    if model["network"] == "BackboneCapsNet":
        model["options"]["backbone"] = f"resnet{model['options'].pop('depth')}"
    targets = {
        "task": "classification",
        "multi_label": data["multi_label"],
        "per_image": data["labels_per_image"],
    }
    if data["mask_values"] is not None:
        targets = {"task": "segmentation", "ignores_outside": False, **data["mask_values"]}
        targets["threshold"] = (
            127 if targets["values"] == [0, 255] and not targets["palette"] else None
        )
    config["requested"].pop("routing_options", None)
    # Which values were the preset's own is not known, but it never had one for these.
    required = config["requested"].keys() & {"init_from", "folds", "freeze", "class_weights"}
    class_names = config.pop("class_names")
    return config | {
        "required": sorted(required),
        "targets": targets | {"names": class_names},
        "data": {
            "name": data["name"],
            "place": [data["source"], data["data_dir"], data["masks"]],
            "options": data["options"],
            "fingerprint": data["fingerprint"],
        },
        "muon_moves_convolutions": settings["preset"] != "segcaps",
    }
