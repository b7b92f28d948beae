"""Opening a run folder."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

import jax
import jax.numpy as jnp

from capsjax import data, nn
from capsjax._errors import InputError
from capsjax._outputs import Outputs
from capsjax._runs import _pretrained as pretrained
from capsjax._runs._arrays import Arrays
from capsjax._runs._checkpoints import DamagedError
from capsjax._runs._data import StoredData
from capsjax._runs._folder import RunFolder
from capsjax._runs._network import RunNetwork
from capsjax._spec import Code, Model, Resolved, RunSpec
from capsjax._text import warn


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Run:
    """A trained network and all that is needed to use it.

    Attributes:
        path: The run folder.
        model: The network, in evaluation mode.
        step: The step of the checkpoint that it comes from.
        class_names: The name of each class id.
        preprocessing: How images become its input.
        settings: The `Settings`, with the preset's filled in.
        result: The content of `result.json`; None until the run has finished.
    """

    path: Path
    model: Any
    step: int
    class_names: tuple[str, ...]
    preprocessing: data.Preprocessing
    settings: Resolved
    result: Mapping[str, Any] | None
    _spec: RunSpec
    _dataset: data.Dataset | None = None  # Straight after training, the data itself.

    def __repr__(self) -> str:
        preset = self.settings.preset
        network = f"preset={preset!r}" if preset else f"model={type(self.model).__name__}"
        return f"Run(path={str(self.path)!r}, {network}, step={self.step})"


@runtime_checkable
class Folds(Protocol):
    """A cross-validation."""

    @property
    def runs(self) -> Sequence[Run]:
        """The run of each fold."""


RunLike = Run | str | os.PathLike[str]
RunsLike = RunLike | Folds | Sequence[Run]


def spec_of(run: Run) -> RunSpec:
    """A run's spec, with the class names that the run has now."""
    return dataclasses.replace(
        run._spec, targets=dataclasses.replace(run._spec.targets, names=run.class_names)
    )


def data_of(run: Run) -> StoredData:
    """A run's `StoredData`, through which its splits are read again."""
    return StoredData(
        run.path, run._spec, RunFolder(run.path).read_manifest(run._spec), run._dataset
    )


def home_of(runs: Sequence[Run]) -> Path:
    """Where a run's or some folds' outputs go by default; never into the installed package."""
    path = runs[0].path
    if pretrained.is_pretrained(path):
        return Path("runs", f"pretrained-{path.name}")
    return path if len(runs) == 1 else path.parent


def outputs_of(runs: Sequence[Run]) -> Outputs:
    """What writes a command's files."""
    if pretrained.is_pretrained(runs[0].path):
        return Outputs()
    return Outputs(home_of(runs), is_older=runs[0]._spec.data.migrated_from is not None)


def open_folder(path: str | os.PathLike[str]) -> RunFolder:
    """The folder of a run, or of `pretrained:PRESET`."""
    name = os.fspath(path)
    if name.startswith(pretrained.PREFIX) and not RunFolder(path).is_run():
        return RunFolder(pretrained.find(name))
    return RunFolder(path)


def load_run(
    path: str | os.PathLike[str],
    *,
    checkpoint: Literal["best", "latest"] = "best",
    model: Model | None = None,
    routing: nn.Routing | None = None,
) -> Run:
    """Open a run folder, finished or not, on any number of devices.

    Args:
        path: The folder; or `pretrained:` and then `matrix-small`, `efficient` or `oriented`, for
            the MNIST networks that ship with the package.
        checkpoint: `"best"` by validation, or `"latest"`.
        model: What `train` was given as `model`. A run stores no code.
        routing: What `train` was given as `routing`, if that is a rule of your own.
    """
    if checkpoint not in ("best", "latest"):
        raise InputError(f'checkpoint must be "best" or "latest", but is {checkpoint!r}.')
    folder = open_folder(path)
    spec = folder.read_spec()
    result = folder.read_result()
    try:
        network = RunNetwork(spec, Code(model, routing), folder.path)
    except (KeyError, TypeError) as error:
        if model is not None:
            raise
        raise InputError(f"{folder.path / 'config.json'} is damaged: {error!r}") from error
    network.check_code()
    if pretrained.is_pretrained(folder.path) and result:
        arrays = pretrained.read_weights(folder.path)
        return make_run(folder.path, spec, network, arrays, result["best_step"], result)
    steps = folder.checkpoints.steps()
    if not steps:
        raise InputError(f"{folder.path} has no checkpoint yet. Repeat its train command first.")
    try:
        step = folder.checkpoints.best() if checkpoint == "best" else steps[-1]
        arrays = folder.checkpoints.restore_model(step, network.shapes)
    except DamagedError as error:
        offer = "The run has no whole one. Restore it from a copy, or"
        for whole in folder.checkpoints.whole_steps()[-1:]:
            offer = f"That of step {whole} is whole: move the damaged one away to use it, or"
        raise DamagedError(f"{error} {offer} repeat the train command to redo it.") from error
    return make_run(folder.path, spec, network, arrays, step, result, is_best=checkpoint == "best")


def make_run(
    path: Path,
    spec: RunSpec,
    network: RunNetwork,
    arrays: Arrays,
    step: int,
    result: Mapping[str, Any] | None,
    dataset: data.Dataset | None = None,
    *,
    is_best: bool = True,
) -> Run:
    """Put a `Run` together from arrays on the host."""
    if is_best and result and result["best_step"] != step:
        warn(
            f"The weights of step {result['best_step']}, which the result of {path} is of, are "
            f"lost. The result is kept, but the network is that of step {step}."
        )
    return Run(
        path=path,
        model=network.skeleton.fill(jax.tree.map(jnp.asarray, arrays)),
        step=step,
        class_names=spec.targets.names,
        preprocessing=spec.preprocessing,
        settings=spec.settings,
        result=result,
        _spec=spec,
        _dataset=dataset if spec.data.place.data is None else None,
    )


def as_run(run: RunLike) -> Run:
    """Open a run unless it is open."""
    return run if isinstance(run, Run) else load_run(run)


def as_runs(run: RunsLike, checkpoint: Literal["best", "latest"] = "best") -> Sequence[Run]:
    """Open a run, or all the folds of a cross-validation, unless they are open."""
    if isinstance(run, str | os.PathLike):
        paths = RunFolder(run).folds() or [Path(run)]
        return [load_run(path, checkpoint=checkpoint) for path in paths]
    if isinstance(run, Run):
        return [run]
    return run.runs if isinstance(run, Folds) else run
