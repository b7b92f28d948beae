"""Reads run formats 1 and 2 as the current one. Their files are never rewritten."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Spell out what an older format lacks, with the values that its runs had."""
    if config["format_version"] == 1 and (rule := config["model"].get("routing")):
        config["settings"]["capsule_rate_factor"] = 1.0
        if rule["name"] == "em":
            rule["options"]["damped"] = False
    if config["format_version"] <= 2:
        config["settings"] |= {"select_by": "accuracy", "standardize": False, "freeze": None}
        config["data"] |= {"options": {}, "masks": None, "mask_values": None}
        config |= {"own": {}, "class_weights": None}
    config["settings"].setdefault("muon", config["settings"]["preset"] in ("residual", "segcaps"))
    return config


def read_orbax(path: Path) -> tuple[dict[str, np.ndarray], dict[str, float]]:
    """The arrays of an older format's checkpoint, and its validation figures."""
    import orbax.checkpoint as ocp

    class OneAtATime(ocp.type_handlers.NumpyHandler):
        """Orbax starts every read at once. If one fails, each unfinished one prints a traceback."""

        async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[np.ndarray]:
            arrays = []
            for info, arg in zip(infos, args or [ocp.RestoreArgs()] * len(infos), strict=True):
                arrays += await super().deserialize([info], [arg])
            return arrays

    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, OneAtATime()),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # Unused, but Orbax warns without it.
    )
    me = jax.process_index()  # One host reads, and waits for no other.
    alone = {
        "multiprocessing_options": ocp.options.MultiprocessingOptions(
            primary_host=me, active_processes={me}
        )
    }
    handler = ocp.PyTreeCheckpointHandler(type_handler_registry=registry, **alone)
    reader = ocp.Checkpointer(handler, **alone)
    arrays = {name: np.asarray(x) for name, x in reader.restore(path).items()}
    # These formats have no checksums, but no state was ever saved unless it was finite.
    if not all(np.isfinite(x).all() for x in arrays.values()):
        raise ValueError("a weight is not finite")
    accuracy = reader.metadata(path).custom_metadata["validation_accuracy"]
    return arrays, {} if accuracy is None else {"accuracy": accuracy}


def migrate_arrays(old: Mapping[str, np.ndarray], names: Iterable[str]) -> dict[str, np.ndarray]:
    """Give the older arrays today's names. Their hand-written AdamW had Optax's own moments."""
    sources = {"mu": "first_moments", "nu": "second_moments"}
    found = {"best": np.array([-np.inf, old["step"]], np.float32)}
    for name in names:
        kind, _, rest = name.replace("/", ".").partition(".")
        if kind in ("trained", "others"):
            source = f"params.{rest}" if f"params.{rest}" in old else f"batch_stats.{rest}"
        elif moment := re.fullmatch(r"(?:\d+\.)+(mu|nu)\.(.*)", rest):
            source = f"{sources[moment[1]]}.{moment[2]}"
        else:
            source = "step" if rest.endswith(".count") else name
        if source in old:
            found[name] = old[source]
    return found
