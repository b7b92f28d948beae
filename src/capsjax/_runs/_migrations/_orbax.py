"""The checkpoints of formats 1 and 2, which are Orbax's."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from capsjax._errors import InputError


def needs_migration(checkpoint: Path) -> bool:
    """Whether a checkpoint's folder is Orbax's."""
    return not (checkpoint / "state.npz").exists() and any(checkpoint.iterdir())


def _reader() -> Any:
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
    return ocp.Checkpointer(handler, **alone)


def migrated_checkpoint(path: Path, names: Iterable[str]) -> dict[str, Any]:
    """An Orbax checkpoint's validation figures, and the named arrays under today's names."""
    reader = None
    try:
        reader = _reader()
        old = {name: np.asarray(x) for name, x in reader.restore(path).items()}
        accuracy = reader.metadata(path).custom_metadata["validation_accuracy"]
    except (ImportError, AttributeError, TypeError) as error:
        if reader is not None and isinstance(error, TypeError):
            raise
        raise InputError(
            f"The installed Orbax cannot read {path} ({error}). The checkpoint is left as it is; "
            "install orbax-checkpoint 0.12."
        ) from error
    # These formats have no checksums, but no state was ever saved unless it was finite.
    if not all(np.isfinite(x).all() for x in old.values()):
        raise ValueError("a weight is not finite")
    found: dict[str, Any] = {
        "figures": json.dumps({} if accuracy is None else {"accuracy": accuracy}),
        "best": np.array([-np.inf, old["step"]], np.float32),
    }
    # Their hand-written AdamW had Optax's own moments.
    sources = {"mu": "first_moments", "nu": "second_moments"}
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
