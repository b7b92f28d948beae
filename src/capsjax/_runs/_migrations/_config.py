"""An older `config.json` as today's, with the values that its runs had."""

from typing import Any

from capsjax._runs._migrations._defaults import CHANGED_DEFAULTS, authors_lambdas


def migrate_config(config: dict[str, Any], version: int) -> dict[str, Any]:
    """The fields of a `RunSpec`."""
    if version <= 3:
        config = _to_format_4(config, version)
    return _to_format_5(config)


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
        data |= {"options": {"links_copies": False}, "masks": None, "mask_values": None}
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
        data["options"]["stratifies_masks"] = False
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
            "has_manifest": False,
        },
        "muon_moves_convolutions": settings["preset"] != "segcaps",
        "marks_pictures": False,
    }
