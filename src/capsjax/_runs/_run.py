"""Opening a run folder."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp

from capsjax import data, nn
from capsjax._checks import InputError
from capsjax._runs import _pretrained as pretrained
from capsjax._runs._arrays import Arrays
from capsjax._runs._checkpoints import DamagedError
from capsjax._runs._folder import RunFolder
from capsjax._runs._network import Code, Model, Network
from capsjax._runs._settings import Resolved, resolved
from capsjax._tasks import Classification, Loss, Objective, Segmentation, Task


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
    _config: Mapping[str, Any]
    _dataset: data.Dataset | None = None  # Straight after training, the data itself.

    def __repr__(self) -> str:
        preset = self.settings.preset
        network = f"preset={preset!r}" if preset else f"model={type(self.model).__name__}"
        return f"Run(path={str(self.path)!r}, {network}, step={self.step})"

    @property
    def _data(self) -> Mapping[str, Any]:
        return self._config["data"]

    @property
    def _task(self) -> Task:
        return task_of(self._config)

    @property
    def _is_pretrained(self) -> bool:
        return pretrained.is_pretrained(self.path)

    @property
    def _outputs(self) -> Path:
        """Where pictures and exports go by default; never into the installed package."""
        return Path("runs", f"pretrained-{self.path.name}") if self._is_pretrained else self.path


RunLike = Run | str | os.PathLike[str]


def task_of(config: Mapping[str, Any], loss: Loss | None = None) -> Task:
    """A run's task. Only training needs its loss, if that is a user's own."""
    settings, weights = config["settings"], config["class_weights"]
    objective = Objective(
        loss or settings["loss"] or "cross-entropy",
        weights and tuple(weights),
        settings["reconstruction_weight"] or 0.0,
    )
    kind = Classification if config["data"]["mask_values"] is None else Segmentation
    return kind(len(config["class_names"]), objective, config["data"]["multi_label"])


def data_options(config: Mapping[str, Any]) -> data._Options:
    """The options that read and split a run's data as it was in training."""
    stored: dict[str, Any] = {
        k: tuple(x) if isinstance(x, list) else x for k, x in config["data"]["options"].items()
    }
    return data._Options(**stored, like=data.Preprocessing(**config["preprocessing"]))


def open_folder(path: str | os.PathLike[str]) -> RunFolder:
    """The folder of a run, or of `pretrained:PRESET`."""
    if (name := os.fspath(path)).startswith(pretrained.PREFIX) and not RunFolder(path).is_run():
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
        path: The folder; or `pretrained:matrix-small` or `pretrained:efficient`, for the MNIST
            networks that ship with the package.
        checkpoint: `"best"` by validation, or `"latest"`.
        model: What `train` was given as `model`. A run stores no code.
        routing: What `train` was given as `routing`, if that is a rule of your own.
    """
    if checkpoint not in ("best", "latest"):
        raise InputError(f'checkpoint must be "best" or "latest", but is {checkpoint!r}.')
    folder = open_folder(path)
    config, result = folder.read_config(), folder.read_result()
    try:
        network = Network(config, Code(model, routing), folder.path)
    except (KeyError, TypeError, AttributeError) as error:
        if model is not None:
            raise
        raise InputError(f"{folder.path / 'config.json'} is damaged: {error!r}") from error
    if pretrained.is_pretrained(folder.path) and result:
        arrays = pretrained.read_weights(folder.path)
        return make_run(folder.path, config, network, arrays, result["best_step"], result)
    if not (steps := folder.checkpoints.steps()):
        raise InputError(f"{folder.path} has no checkpoint yet. Repeat its train command first.")
    try:
        step = folder.checkpoints.best() if checkpoint == "best" else steps[-1]
        arrays = folder.checkpoints.restore_model(step, network.shapes)
    except DamagedError as error:
        offer = "The run has no whole one. Restore it from a copy, or"
        if (whole := folder.checkpoints.last_whole()) is not None:
            offer = f"That of step {whole} is whole: move the damaged one away to use it, or"
        raise DamagedError(f"{error} {offer} repeat the train command to redo it.") from error
    return make_run(folder.path, config, network, arrays, step, result)


def make_run(
    path: Path,
    config: Mapping[str, Any],
    network: Network,
    arrays: Arrays,
    step: int,
    result: Mapping[str, Any] | None,
) -> Run:
    """Put a `Run` together from arrays on the host."""
    return Run(
        path=path,
        model=network.skeleton.fill(jax.tree.map(jnp.asarray, arrays)),
        step=step,
        class_names=tuple(config["class_names"]),
        preprocessing=data.Preprocessing(**config["preprocessing"]),
        settings=resolved(config["settings"]),
        result=result,
        _config=config,
    )


def as_run(run: RunLike) -> Run:
    """Open a run unless it is open."""
    return run if isinstance(run, Run) else load_run(run)
