"""Checkpoints that are whole or absent wherever the process is killed, and that show damage.

Each is one .npz file, whose format keeps a CRC-32 of every array and checks it on reading. It is
written under a temporary name and then renamed, and older ones are removed only after that.
"""

import contextlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax._errors import InputError
from capsjax._files import synced
from capsjax._runs._arrays import Arrays
from capsjax._runs._migrations import migrated_checkpoint, needs_migration
from capsjax._text import warn

_FILE = "state.npz"


class State(NamedTuple):
    """The training state; a checkpoint stores this and its validation figures."""

    step: Array
    trained: Arrays
    others: Arrays  # The rest of the model: statistics, random keys and frozen weights.
    optimizer: optax.OptState
    totals: Array | np.ndarray  # The loss, the metric and the steps, summed since the last row.
    best: Array | np.ndarray  # The best validation score so far, and the first step that had it.

    @property
    def arrays(self) -> Arrays:
        """All of the model's arrays."""
        return self.trained | self.others


class DamagedError(InputError):
    """A checkpoint cannot be read, or is not what was written."""


def named_arrays(state: State) -> dict[str, Any]:
    """A state's arrays by names such as `trained/primary/conv/kernel`."""
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


class Checkpoints:
    """One folder per saved step. Two are kept: the latest, and the best or else the one before."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        # Higher for better validation figures. The run's task says what that is.
        self.rank: Callable[[Mapping[str, float]], float] = lambda _: 0.0

    def steps(self) -> list[int]:
        """The saved steps, in order. Unfinished saves have other names."""
        entries = self.folder.iterdir() if self.folder.is_dir() else ()
        return sorted(int(entry.name) for entry in entries if entry.name.isdecimal())

    def best(self) -> int:
        """The step with the best score; the latest of equals, or if none has a score."""
        scores, errors = {}, []
        for step in self.steps():
            try:
                scores[step] = self.rank(self.figures(step))
            except DamagedError as error:
                errors.append(error)
        if not scores:
            raise errors[-1]
        for each in errors:
            warn(f"{each} The best of the others is used.")
        return max(scores, key=lambda step: (scores[step], step))

    def figures(self, step: int) -> dict[str, float]:
        """A checkpoint's validation figures; none if it was saved between validations."""
        with self._opened(step, ()) as arrays:
            return json.loads(str(arrays["figures"]))

    def save(self, state: State, figures: Mapping[str, float]) -> None:
        """Save a state that is on the host, then drop the checkpoints that it supersedes."""
        unfinished = self.folder / f"{state.step}.unfinished"
        unfinished.mkdir(parents=True, exist_ok=True)
        try:
            with synced(unfinished / _FILE, "wb") as file:
                np.savez(file, figures=json.dumps(figures), **named_arrays(state))
        except OSError:
            shutil.rmtree(unfinished, ignore_errors=True)
            raise
        unfinished.rename(self.folder / str(state.step))
        self.tidy()

    def read(self, step: int, like: Mapping[str, Any] | None = None) -> Arrays:
        """All of a step's arrays by name, checked. A migration needs the names of `like`."""
        with self._opened(step, like or ()) as arrays:
            return {name: arrays[name] for name in arrays if name != "figures"}

    def restore(self, step: int, like: State) -> State:
        """Load a step into NumPy arrays; `like` gives their names and shapes."""
        wanted = named_arrays(like)
        arrays = self._fitted(step, self.read(step, wanted), wanted)
        return jax.tree.unflatten(jax.tree.structure(like), arrays.values())

    def restore_model(self, step: int, like: Arrays) -> Arrays:
        """Load a step's model alone, whatever its optimiser was."""
        saved = self.read(step, {f"others/{name}": x for name, x in like.items()})
        names = [name for name in saved if name.startswith(("trained/", "others/"))]
        return self._fitted(step, {name.partition("/")[2]: saved[name] for name in names}, like)

    def _fitted(self, step: int, saved: Arrays, like: Arrays) -> Arrays:
        for name in sorted(saved.keys() | like.keys()):
            there, here = (x[name].shape if name in x else "absent" for x in (saved, like))
            if there != here:
                raise InputError(
                    f"The checkpoint {self.folder / str(step)} does not fit this model, optimiser "
                    f"or config.json: {name} is {there} there and {here} here."
                )
        return {name: _as_type(saved[name], x.dtype) for name, x in like.items()}

    def whole_steps(self) -> list[int]:
        """The steps that can be read."""
        steps = []
        for step in self.steps():
            with contextlib.suppress(DamagedError):
                self.read(step)
                steps.append(step)
        return steps

    def set_aside_damaged(self) -> None:
        """Rename the damaged checkpoints, so that the run goes on without them, and say so."""
        for step in sorted(set(self.steps()).difference(self.whole_steps())):
            path = self.folder / str(step)
            count = len(list(self.folder.glob(f"{step}.damaged*")))
            kept = path.rename(self.folder / f"{step}.damaged{count or ''}")
            warn(
                f"The checkpoint {path} is damaged. It is now {kept.name}, and the run goes on "
                "without it."
            )

    def tidy(self) -> None:
        """Remove superseded checkpoints, and what an interrupted save or removal left."""
        steps = self.steps()
        if len(steps) > 2:
            best = self.best()
            for step in set(steps[:-1]) - {steps[-2] if best == steps[-1] else best}:
                (self.folder / str(step)).rename(self.folder / f"{step}.superseded")
        for pattern in ("*.superseded", "*.unfinished", "*.orbax-checkpoint-tmp*"):
            for leftover in self.folder.glob(pattern):
                shutil.rmtree(leftover)

    @contextlib.contextmanager
    def _opened(self, step: int, names: Iterable[str]) -> Iterator[Any]:
        path = self.folder / str(step)
        try:
            if needs_migration(path):
                yield migrated_checkpoint(path, names)
            else:
                with (path / _FILE).open("rb") as file, np.load(file) as arrays:
                    yield arrays
        except (PermissionError, MemoryError, InputError):
            raise
        except Exception as error:  # The readers raise many kinds, even bare ones.
            raise DamagedError(f"The checkpoint {path} is damaged.") from error


def _as_type(x: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """An array in a type. NumPy stores JAX's own types, such as bfloat16, as raw bytes."""
    return x.view(dtype) if x.dtype.kind == "V" else x.astype(dtype, copy=False)
