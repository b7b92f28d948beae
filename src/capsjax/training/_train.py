"""`train`: turns a request into a model, an optimiser and a task, and hands them to the loop."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import jax
import optax
from flax import nnx
from jax.sharding import Mesh

from capsjax import _devices as devices
from capsjax._checks import InputError
from capsjax._runs import (
    Code,
    Model,
    Network,
    Run,
    RunFolder,
    arrays_of,
    local_path,
    make_run,
    resolved,
    task_of,
)
from capsjax._text import warn
from capsjax.data import Dataset, Preprocessing
from capsjax.training import _config as configs
from capsjax.training import _folds as folds
from capsjax.training import _start as start
from capsjax.training._hardware import describe_hardware
from capsjax.training._loop import Callback, Trainer
from capsjax.training._memory import check_fits
from capsjax.training._monitor import Monitor, check_tensorboard
from capsjax.training._optimizer import learning_rate, make_optimizer
from capsjax.training._request import Request
from capsjax.training._step import Learner

_CLASSES_SHOWN = 40


def train(
    data: Any = None,
    out: str | os.PathLike[str] | None = None,
    *,
    model: Model | None = None,
    optimizer: optax.GradientTransformation | None = None,
    callbacks: Sequence[Callback] = (),
    masks: Any = None,
    data_dir: str | os.PathLike[str] | None = None,
    progress: bool = True,
    tensorboard: bool = False,
    memory_limit: float | None = None,
    **settings: Any,
) -> Any:
    """Train a network on all devices, or continue the run that `out` holds.

    To train over several hosts, call `jax.distributed.initialize` on each first. The first host
    alone reads and writes `out`.

    Args:
        data: Anything that `capsjax.data.load` takes, or what it returns. By default the bundled
            digits, or with `init_from` that run's data.
        out: The run folder; by default `runs/PRESET`, or `runs/model`.
        model: In place of a preset's network: a function `(input_shape, num_classes, *, rngs)`
            that makes an `nnx.Module`, or a module to copy. Called on a batch of images, the
            module returns `nn.Capsules` or logits.
        optimizer: In place of the preset's own. It sees the parameters as nested dictionaries.
        callbacks: Functions that get each row of metrics as a dictionary, on the first host.
        masks: For segmentation, as in `capsjax.data.load`.
        data_dir: A folder with a named set's files, in place of downloading them.
        progress: Whether to report on standard error.
        tensorboard: Whether to log to `out/tensorboard` as well.
        memory_limit: The GB that a device has, in place of what is detected.
        **settings: Any field of `Settings`. `routing` may also be any `nn.Routing`, and `loss` a
            function `(output, labels)` that returns one loss per example.

    Returns:
        The `Run`, at its best checkpoint by validation; with `folds`, a `CrossValidation`.

    Raises:
        ValueError: The data or settings are unusable, or `out` holds or is busy with another run.
        MemoryError: The network would not fit.
        FloatingPointError: The loss stopped being finite. The last good checkpoint is kept.
        KeyboardInterrupt: After Ctrl-C or SIGTERM, once the run is saved.
    """
    if not isinstance(out, str | os.PathLike | None):
        raise InputError(
            f"The second argument is the run folder, but is a {type(out).__name__}. Give images "
            "and labels as one pair: train((images, labels))."
        )
    if callable(callbacks) or not all(map(callable, callbacks := tuple(callbacks))):
        raise InputError("callbacks must be a list of functions.")
    if memory_limit is not None and not (isinstance(memory_limit, Real) and memory_limit > 0):
        raise InputError(f"memory_limit must be a number of GB above 0, but is {memory_limit!r}.")
    if tensorboard:
        check_tensorboard()
    request = Request.of(data, data_dir, masks, Code(model=model, optimizer=optimizer), settings)
    if out is None:
        out = Path("runs", (request := request.with_parent()).filled.preset or "model")
    path, mesh = local_path(out), devices.make_mesh(jax.devices())
    job = _Job(mesh, callbacks, progress and devices.is_first_host(), tensorboard, memory_limit)
    with devices.same_programs_on_all_hosts():
        if (count := request.given.folds) is None:
            return job.train(request, path)
        devices.on_first_host(lambda: folds.check_usable(path))
        job.check(request := request.with_parent())
        dataset = request.load(None, job.shows)
        return folds.cross_validate(dataset, count, path, functools.partial(job.train, request))


def make_learner(config: Any, network: Network, code: Code) -> Learner:
    """A preset takes the same road as a user's own model, optimiser and loss."""
    settings = resolved(config["settings"])
    return Learner(
        network.skeleton,
        start.trained_names(network.template, settings.freeze),
        code.optimizer or make_optimizer(settings, network.template),
        task_of(config, code.loss),
        settings,
        Preprocessing(**config["preprocessing"]),
    )


@dataclasses.dataclass(frozen=True)
class _Job:
    """The arguments that may change from one start of a run to the next."""

    mesh: Mesh
    callbacks: Sequence[Callback]
    shows: bool
    tensorboard: bool
    memory_limit: float | None

    def check(self, request: Request) -> None:
        """Check what can be checked without the data."""
        configs.choose_rule(request, settings := request.filled)
        self._examples_at_once(settings)

    def _examples_at_once(self, settings: Any) -> int:
        examples, rest = divmod(settings.batch_size, parts := self.mesh.size * settings.accumulate)
        if rest:
            raise InputError(
                f"The batch size, {settings.batch_size}, must be a multiple of {parts}: "
                f"{self.mesh.size} device(s) times accumulate={settings.accumulate}."
            )
        return examples

    def train(self, request: Request, path: Path, dataset: Dataset | None = None) -> Run:
        """Start or continue one run."""
        folder = RunFolder(path)
        devices.on_first_host(folder.check_usable)
        stored = devices.share_json(
            devices.on_first_host(lambda: folder.read_config() if folder.is_run() else None)
        )
        if stored is None:
            self.check(request := request.with_parent())
            dataset = dataset or request.load(None, self.shows)
            config, network = configs.describe_run(request, dataset)
        else:
            request, dataset, network = self._continued(request, stored, path, dataset)
            config = stored
        if not devices.is_same_on_all_hosts(dataset._fingerprint):
            raise InputError("The hosts' data differ. Every host needs the same images and labels.")
        learner = make_learner(config, network, request.code)
        check_fits(network, self._examples_at_once(learner.settings), self.memory_limit)

        board = path / "tensorboard" if self.tensorboard and devices.is_first_host() else None
        monitor, kept = Monitor(show=self.shows, tensorboard=board), list[str]()
        first = functools.cache(
            lambda: start.first_arrays(network, config, request.with_parent().parent, kept.append)
        )
        rate_at = None if request.code.optimizer else jax.jit(learning_rate(learner.settings))
        trainer = Trainer(
            folder, learner, network.shapes, self.mesh, monitor, self.callbacks, rate_at
        )

        def claim() -> None:
            if stored is None:
                first()  # So that weights that cannot be had leave no folder behind.
            stack.enter_context(folder.locked())
            if stored is None and folder.is_run():
                raise InputError(f"Another process has just started a run in {path}.")
            if stored is None:
                folder.write_config(config)

        with contextlib.ExitStack() as stack:
            devices.on_first_host(claim)
            folder.checkpoints.select_by = learner.settings.select_by
            state, examples = trainer.resume(first), dataset
            if not trainer.is_over(int(state.step), state.best):
                about = [
                    *describe_hardware(network, self.mesh),
                    dataset.describe(_CLASSES_SHOWN),
                    *kept,
                ]
                monitor.say("\n".join(about))
                if start.sees_fixed_features(learner, dataset):
                    monitor.say("Computing the backbone's features, once.")
                    trainer.learner, examples = start.on_features(
                        learner, dataset, state.trained | state.others
                    )
                devices.on_first_host(lambda: folder.write_result(None))
                trainer.run(state, examples)
            best, result = (
                trainer.best(),
                devices.share_json(devices.on_first_host(folder.read_result)),
            )
            if result is None:
                params = arrays_of(network.template, nnx.Param).values()
                names = {
                    "preset": learner.settings.preset,
                    "data": config["data"]["name"] or "arrays",
                }
                result = trainer.finish(
                    best, examples, names | {"parameters": sum(x.size for x in params)}
                )
        for line in result.get("warnings", ()) if devices.is_first_host() else ():
            warn(line)
        run = make_run(path, config, network, best.trained | best.others, int(best.step), result)
        return dataclasses.replace(
            run, _dataset=dataset if config["data"]["source"] is None else None
        )

    def _continued(
        self, request: Request, stored: Any, path: Path, dataset: Dataset | None
    ) -> tuple[Request, Dataset, Network]:
        """Refuse to continue a stored run with other settings, code or data."""
        if request.as_stored() != stored["requested"]:
            request = request.with_parent()
        request = request.with_data_of(stored if request.given.init_from else None)
        configs.refuse(
            configs.changed_code(stored, request.code)
            + configs.changed_settings(stored, request, None),
            path,
        )
        dataset = dataset or request.load(stored, self.shows)
        configs.refuse(
            configs.changed_data(stored, dataset)
            + configs.changed_settings(stored, request, dataset),
            path,
        )
        network = Network(stored, request.code, path)
        configs.refuse(
            configs.changed_probes(stored, configs.probe(stored, network, request.code, dataset)),
            path,
        )
        return request, dataset, network
