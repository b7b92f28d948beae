"""The training loop."""

import collections
import contextlib
import dataclasses
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from capsjax.data import Dataset, Split, load
from capsjax.models._classifier import Classifier
from capsjax.training import _devices as devices
from capsjax.training._batches import batches
from capsjax.training._config import check_same_run, describe_run
from capsjax.training._folder import RunFolder
from capsjax.training._forward import class_activations
from capsjax.training._hardware import describe_hardware
from capsjax.training._memory import check_fits
from capsjax.training._monitor import Monitor, check_tensorboard
from capsjax.training._network import describe, with_arrays
from capsjax.training._plots import plot_curves
from capsjax.training._presets import with_preset
from capsjax.training._run import Run, build_from, make_run, outline
from capsjax.training._settings import Settings
from capsjax.training._signals import Stopped, deferred_signals
from capsjax.training._step import State, initial_state, is_correct, learning_rate, make_step
from capsjax.training._writer import Writer

# Steps that may be queued on the devices. The loop waits only for one this far back, which keeps
# them busy and still lets it answer a signal promptly.
_STEPS_IN_FLIGHT = 4
# Drawing holds Python's interpreter, which the loop needs too, so it is done no more often.
_SECONDS_BETWEEN_PLOTS = 30


def train(
    data: Any = "sample",
    out: str | os.PathLike[str] | None = None,
    *,
    data_dir: str | os.PathLike[str] | None = None,
    progress: bool = True,
    tensorboard: bool = False,
    **settings: Any,
) -> Run:
    """Train a network on all devices, or continue the run that `out` holds.

    To train over several hosts, call `jax.distributed.initialize` on each first. The first host
    alone reads and writes `out`.

    Args:
        data: Anything that `capsjax.data.load` takes, or what it returns.
        out: The run folder; by default `runs/PRESET`.
        data_dir: A folder with a named set's files, in place of downloading them.
        progress: Whether to report on standard error.
        tensorboard: Whether to log to `out/tensorboard` as well.
        **settings: Any field of `Settings`.

    Returns:
        The run, at its best checkpoint by validation.

    Raises:
        ValueError: The data or settings are unusable, or `out` holds or is busy with another run.
        MemoryError: The network would not fit.
        FloatingPointError: The loss stopped being finite. The last good checkpoint is kept.
        KeyboardInterrupt: After Ctrl-C or SIGTERM, once the run is saved.
    """
    requested = Settings._from_mapping(settings)
    mesh = devices.make_mesh(jax.devices())
    examples_at_once = _check_request(requested, mesh)
    if tensorboard:
        check_tensorboard()
    folder = RunFolder(Path("runs", str(with_preset(requested).preset)) if out is None else out)

    with devices.same_programs_on_all_hosts(), contextlib.ExitStack() as stack:
        devices.on_first_host(folder.check_usable)
        dataset = _dataset(data, data_dir, requested)
        config = describe_run(requested, dataset, data, data_dir)
        check_fits(outline(config)[0], examples_at_once)

        def claim() -> dict[str, Any]:
            stack.enter_context(folder.locked())
            if not folder.is_run():
                folder.write_config(config)
            check_same_run(stored := folder.read_config(), config, folder.path)
            return stored

        trainer = _Trainer(folder, devices.share_json(devices.on_first_host(claim)), dataset, mesh)
        trainer.run(progress, tensorboard)
        return trainer.finish()


def _check_request(requested: Settings, mesh: Mesh) -> int:
    """Check what can be checked without the data; return the examples per device and part."""
    settings: Any = with_preset(requested)
    describe(settings, multi_label=False)
    examples, rest = divmod(settings.batch_size, parts := mesh.size * settings.accumulate)
    if rest:
        raise ValueError(
            f"The batch size, {settings.batch_size}, must be a multiple of {parts}: "
            f"{mesh.size} device(s) times accumulate={settings.accumulate}."
        )
    return examples


def _dataset(data: Any, data_dir: str | os.PathLike[str] | None, requested: Settings) -> Dataset:
    if not isinstance(data, Dataset):
        seed = requested.seed or 0
        return load(data, data_dir=data_dir, image_size=requested.image_size, seed=seed)
    if data_dir is not None or requested.image_size not in (None, data.preprocessing.size):
        raise ValueError(
            "For a loaded data set, give image_size and data_dir to capsjax.data.load."
        )
    return data


@dataclasses.dataclass
class _Trainer:
    """One process's part in a run. Every host makes the same calls in the same order."""

    folder: RunFolder
    config: Mapping[str, Any]
    dataset: Dataset
    mesh: Mesh

    def __post_init__(self) -> None:
        self.settings: Any = Settings._from_mapping(self.config["settings"])
        self.template: Classifier
        self.template, self.like = outline(self.config)
        self.rate_at = jax.jit(learning_rate(self.settings))
        self.writer, self.plotted = Writer(), time.monotonic()

    def run(self, progress: bool, tensorboard: bool) -> None:
        """Take the steps that are left."""
        settings, first = self.settings, devices.is_first_host()
        state = self._shared(devices.on_first_host(self._resume))
        if (start := int(state.step)) == settings.steps:
            return
        state, seed = devices.replicate(self.mesh, (state, np.uint32(settings.seed)))
        take_step = make_step(self.template, settings, self.dataset.preprocessing, self.mesh)
        steps = range(start, settings.steps)
        source = batches(self.dataset.train, settings.batch_size, settings.seed, steps, self.mesh)
        board = self.folder.path / "tensorboard" if tensorboard and first else None
        monitor = Monitor(
            start, settings.steps, settings.batch_size, show=progress and first, tensorboard=board
        )
        in_flight: collections.deque[tuple[int, jax.Array]] = collections.deque()
        for line in describe_hardware(self.template, self.mesh):
            monitor.say(line)

        def wait_for_steps(leaving: int) -> None:
            while len(in_flight) > leaving:
                step, loss = in_flight.popleft()
                loss.block_until_ready()
                monitor.finished(step)

        with monitor, deferred_signals() as signals, contextlib.closing(source), self.writer:
            for step, batch in enumerate(source, start + 1):
                state, loss = take_step(state, batch, seed)
                in_flight.append((step, loss))
                wait_for_steps(0 if step == start + 1 else _STEPS_IN_FLIGHT)
                monitor.advance(step)
                validates = step % settings.checkpoint_every == 0 or step == settings.steps
                if logs := validates or step % settings.log_every == 0:
                    wait_for_steps(0)
                    state = self._log(state, step, validates, monitor)
                # Hosts must stop at the same step, so they ask each other when they log.
                asks = logs or jax.process_count() == 1
                if asks and (number := devices.on_any_host(max(signals, default=0))):
                    if not validates:
                        self._save(state, step, None)
                    devices.on_first_host(self.writer.wait)
                    raise Stopped(number, step)
            devices.on_first_host(self.writer.wait)

    def finish(self) -> Run:
        """Test the best checkpoint, once, and return it."""
        checkpoints = self.folder.checkpoints
        best = self._shared(
            devices.on_first_host(lambda: checkpoints.restore(checkpoints.best(), self.like))
        )
        result = devices.share_json(devices.on_first_host(self.folder.read_result))
        if result is None:
            on_devices = devices.replicate(self.mesh, best)
            result = {
                "preset": self.settings.preset,
                "data": self.config["data"]["name"] or "arrays",
                "test_accuracy": self._accuracy(on_devices, self.dataset.test),
                "test_examples": len(self.dataset.test),
                "validation_accuracy": devices.share_json(
                    devices.on_first_host(lambda: checkpoints.accuracy(int(best.step)))
                ),
                "best_step": int(best.step),
                "steps": self.settings.steps,
                "parameters": sum(x.size for x in best.params.values()),
            }
            devices.on_first_host(self._plot)
            devices.on_first_host(lambda: self.folder.write_result(result))
        return make_run(self.folder.path, self.config, self.template, best, result)

    def _resume(self) -> State:
        checkpoints = self.folder.checkpoints
        checkpoints.tidy()
        if steps := checkpoints.steps():
            state = checkpoints.restore(steps[-1], self.like)
        else:
            state = jax.device_get(jax.jit(lambda: initial_state(build_from(self.config)))())
            checkpoints.save(state, None)
        self.folder.rewind_metrics(int(state.step))
        return state

    def _shared(self, state: State | None) -> State:
        blank = state or jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self.like)
        return devices.from_first_host(blank)

    def _log(self, state: State, step: int, validates: bool, monitor: Monitor) -> State:
        """Write a row of metrics, and the checkpoint that goes with a validation."""
        loss, accuracy, steps = np.asarray(state.totals).tolist()
        self._check_finite([loss], step)
        row = {
            "step": step,
            "loss": loss / steps,
            "accuracy": accuracy / steps,
            "learning_rate": float(self.rate_at(step - 1)),
        }
        state = state._replace(totals=devices.replicate(self.mesh, np.zeros(3, np.float32)))
        if validates:
            row["validation_accuracy"] = self._accuracy(state, self.dataset.validation)
        devices.on_first_host(lambda: self.writer.submit(self.folder.append_metrics, row))
        monitor.report(row)
        if validates:
            self._save(state, step, row["validation_accuracy"])
            devices.on_first_host(self._plot_if_due)
        return state

    def _save(self, state: State, step: int, validation_accuracy: float | None) -> None:
        on_host = jax.tree.map(np.array, state)
        self._check_finite(jax.tree.leaves(on_host), step)

        def save() -> None:
            self.writer.wait()  # So that a slow disk cannot fill the memory with states.
            self.writer.submit(self.folder.checkpoints.save, on_host, validation_accuracy)

        devices.on_first_host(save)

    def _check_finite(self, values: list[Any], step: int) -> None:
        if not all(np.isfinite(x).all() for x in values):
            raise FloatingPointError(
                f"The loss or the weights stopped being finite (NaN or infinity) by step {step}. "
                f"{self.folder.path} keeps the last good checkpoint. Try a lower --learning-rate, "
                "with another --out."
            )

    def _accuracy(self, state: State, split: Split) -> float:
        activations = class_activations(
            with_arrays(self.template, state.params | state.batch_stats),
            split.images,
            len(split),
            self.dataset.preprocessing,
            self.settings.batch_size // self.settings.accumulate,
            mesh=self.mesh,
        )
        return float(is_correct(activations, split.labels).mean())

    def _plot_if_due(self) -> None:
        if time.monotonic() > self.plotted + _SECONDS_BETWEEN_PLOTS:
            self.plotted = time.monotonic()
            self.writer.submit(self._plot)

    def _plot(self) -> None:
        plot_curves(self.folder.read_metrics(), self.folder.path / "curves.png")
