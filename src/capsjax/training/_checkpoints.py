"""Orbax checkpoints that are either whole or absent, wherever the process is killed."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from capsjax.training._step import State


class _OneArrayAtATime(ocp.type_handlers.NumpyHandler):
    """Orbax starts every read at once. If one fails, each unfinished one prints a traceback."""

    async def deserialize(self, infos: Sequence[Any], args: Sequence[Any]) -> list[np.ndarray]:
        arrays = []
        for info, arg in zip(infos, args, strict=True):
            arrays += await super().deserialize([info], [arg])
        return arrays


def _checkpointer(handler: Any = ocp.StandardCheckpointHandler, **options: Any) -> Any:
    # The state is replicated, so one host writes it and waits for no other.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    return ocp.Checkpointer(
        handler(multiprocessing_options=alone, **options), multiprocessing_options=alone
    )


def _read(path: Path, like: dict[str, Any]) -> dict[str, np.ndarray]:
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _OneArrayAtATime()),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # Unused, but Orbax warns without it.
    )
    how = {name: ocp.RestoreArgs(np.ndarray, x.dtype) for name, x in like.items()}
    reader = _checkpointer(ocp.PyTreeCheckpointHandler, type_handler_registry=registry)
    return reader.restore(path, args=ocp.args.PyTreeRestore(like, how))


def _flatten(state: State) -> dict[str, Any]:
    """The arrays by names such as `params.primary.conv.kernel`."""
    leaves = jax.tree.leaves_with_path(state._asdict())
    return {".".join(key.key for key in path).replace("/", "."): x for path, x in leaves}


class Checkpoints:
    """One folder per saved step. Only the latest and the best by validation are kept."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    def steps(self) -> list[int]:
        """The saved steps, in order. Unfinished saves have other names."""
        entries = self.folder.iterdir() if self.folder.is_dir() else ()
        return sorted(int(entry.name) for entry in entries if entry.name.isdecimal())

    def best(self) -> int:
        """The step with the best validation accuracy; the latest of equals, or if none has one."""
        return max(self.steps(), key=lambda step: (self.accuracy(step) or 0, step))

    def accuracy(self, step: int) -> float | None:
        """A checkpoint's validation accuracy; None if it was saved between validations."""
        # Orbax's own reader also opens every array, and is noisy if one of them is damaged.
        record = self.folder / str(step) / "_CHECKPOINT_METADATA"
        try:
            return json.loads(record.read_bytes())["custom_metadata"]["validation_accuracy"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self._damaged(step) from error

    def save(self, state: State, validation_accuracy: float | None) -> None:
        """Save a state that is on the host, then drop the checkpoints that it supersedes."""
        self.folder.mkdir(exist_ok=True)
        _checkpointer().save(
            self.folder / str(state.step),
            args=ocp.args.StandardSave(_flatten(state)),
            custom_metadata={"validation_accuracy": validation_accuracy},
        )
        self.tidy()

    def restore(self, step: int, like: State) -> State:
        """Load a step into NumPy arrays; `like` gives their names and shapes."""
        target = {name: np.empty(x.shape, x.dtype) for name, x in _flatten(like).items()}
        try:
            saved = _read(self.folder / str(step), target)
        except Exception as error:  # Orbax and TensorStore raise many kinds, even bare ones.
            raise self._damaged(step) from error
        arrays = [np.asarray(saved[name]) for name in target]
        if any(x.shape != y.shape for x, y in zip(arrays, target.values(), strict=True)):
            raise self._damaged(step)
        return State(**jax.tree.unflatten(jax.tree.structure(like._asdict()), arrays))

    def tidy(self) -> None:
        """Remove superseded checkpoints, and what an interrupted save or removal left."""
        if not self.folder.is_dir():
            return
        if steps := self.steps():
            for step in set(steps) - {self.best(), steps[-1]}:
                (self.folder / str(step)).rename(self.folder / f"{step}.superseded")
        for pattern in ("*.superseded", "*.orbax-checkpoint-tmp*"):
            for leftover in self.folder.glob(pattern):
                shutil.rmtree(leftover)

    def _damaged(self, step: int) -> ValueError:
        return ValueError(
            f"The checkpoint {self.folder / str(step)} is damaged or does not fit config.json. "
            "Restore it from a copy, or move it away to use the run's other checkpoint."
        )
