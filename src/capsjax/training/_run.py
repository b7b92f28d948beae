"""Opening a run folder."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from capsjax.data import Preprocessing
from capsjax.models._classifier import Classifier
from capsjax.training import _pretrained as pretrained
from capsjax.training._folder import RunFolder
from capsjax.training._network import build, with_arrays
from capsjax.training._settings import Settings
from capsjax.training._step import State, initial_state


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Run:
    """A trained network and all that is needed to use it.

    Attributes:
        path: The run folder.
        model: The network, in evaluation mode.
        step: The step of the checkpoint that it comes from.
        class_names: The name of each class id.
        preprocessing: How images become its input.
        settings: The settings, with the preset's filled in.
        result: The content of `result.json`; None until the run has finished.
    """

    path: Path
    model: Classifier
    step: int
    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    settings: Settings
    result: Mapping[str, Any] | None
    _data: Mapping[str, Any]

    def __repr__(self) -> str:
        return f"Run(path={str(self.path)!r}, preset={self.settings.preset!r}, step={self.step})"

    @property
    def _is_pretrained(self) -> bool:
        return pretrained.is_pretrained(self.path)

    @property
    def _outputs(self) -> Path:
        """Where pictures and exports go by default; never into the installed package."""
        return Path("runs", f"pretrained-{self.path.name}") if self._is_pretrained else self.path


RunLike = Run | str | os.PathLike[str]


def build_from(config: Mapping[str, Any]) -> Classifier:
    """The network that a run starts from."""
    shape = Preprocessing(**config["preprocessing"]).input_shape
    return build(config["model"], shape, len(config["class_names"]), config["settings"]["seed"])


def outline(config: Mapping[str, Any]) -> tuple[Classifier, State]:
    """A run's network and state with shapes in place of arrays; nothing is allocated."""
    template = nnx.eval_shape(lambda: build_from(config))
    return template, jax.eval_shape(initial_state, template)


def load_run(
    path: str | os.PathLike[str], *, checkpoint: Literal["best", "latest"] = "best"
) -> Run:
    """Open a run folder, finished or not, on any number of devices.

    Args:
        path: The folder; or `pretrained:matrix-small` or `pretrained:efficient`, for the MNIST
            networks that ship with the package.
        checkpoint: `"best"` by validation accuracy, or `"latest"`.
    """
    if checkpoint not in ("best", "latest"):
        raise ValueError(f'checkpoint must be "best" or "latest", but is {checkpoint!r}.')
    folder = RunFolder(path)
    if (name := os.fspath(path)).startswith(pretrained.PREFIX) and not folder.is_run():
        return _load_pretrained(RunFolder(pretrained.find(name)))
    config = folder.read_config()
    if not (steps := folder.checkpoints.steps()):
        raise ValueError(f"{folder.path} has no checkpoint yet. Repeat its train command first.")
    step = folder.checkpoints.best() if checkpoint == "best" else steps[-1]
    try:
        template, like = outline(config)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{folder.path / 'config.json'} is damaged: {error!r}") from error
    state = folder.checkpoints.restore(step, like)
    return make_run(folder.path, config, template, state, folder.read_result())


def _load_pretrained(folder: RunFolder) -> Run:
    config, result = folder.read_config(), folder.read_result() or {}
    template, like = outline(config)
    weights: dict[str, Any] = pretrained.read_weights(folder.path)
    state = like._replace(step=result["best_step"], params=weights, batch_stats={})
    return make_run(folder.path, config, template, state, result)


def make_run(
    path: Path,
    config: Mapping[str, Any],
    template: Classifier,
    state: State,
    result: Mapping[str, Any] | None,
) -> Run:
    """Put a `Run` together from a state on the host."""
    return Run(
        path=path,
        model=with_arrays(template, jax.tree.map(jnp.asarray, state.params | state.batch_stats)),
        step=int(state.step),
        class_names=tuple(config["class_names"]),
        preprocessing=Preprocessing(**config["preprocessing"]),
        settings=Settings._from_mapping(config["settings"]),
        result=result,
        _data=config["data"],
    )


def as_run(run: RunLike) -> Run:
    """Open a run unless it is open."""
    return run if isinstance(run, Run) else load_run(run)
