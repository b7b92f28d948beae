"""The training loop. It knows a model, an optimiser and a task, and none of them by name."""

import collections
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array

from capsjax import _devices as devices
from capsjax import _pictures as pictures
from capsjax._analysis import Forward, Wanted, each_output, map_examples
from capsjax._errors import InputError
from capsjax._outputs import Outputs
from capsjax._runs import Arrays, RunFolder, State
from capsjax._tasks import count_groups
from capsjax._text import warn
from capsjax.data import Dataset, Split
from capsjax.data._dataset import groups_of
from capsjax.training._batches import batches
from capsjax.training._monitor import Monitor
from capsjax.training._signals import Stopped, deferred_signals
from capsjax.training._step import Learner
from capsjax.training._verdict import still_improving
from capsjax.training._writer import Writer

# Steps that may be queued on the devices. The loop waits only for one this far back, which keeps
# them busy and still lets it answer a signal promptly.
_STEPS_IN_FLIGHT = 4
# Drawing holds Python's interpreter, which the loop needs too, so it is done no more often.
_SECONDS_BETWEEN_PLOTS = 30

Callback = Callable[[dict[str, Any]], object]


@dataclasses.dataclass
class Trainer:
    """One process's part in a run. Every host makes the same calls in the same order."""

    folder: RunFolder
    learner: Learner
    shapes: Arrays
    mesh: Mesh
    monitor: Monitor
    outputs: Outputs
    validates_as_tested: bool
    callbacks: Sequence[Callback] = ()
    rate_at: optax.Schedule | None = None  # Only the built-in optimiser's is known.

    def __post_init__(self) -> None:
        self.settings, self.task = self.learner.settings, self.learner.task
        self.part_size = self.settings.batch_size // self.settings.accumulate
        self.like = jax.eval_shape(self.learner.first_state, self.shapes)
        self.writer = Writer()
        self.plotted = time.monotonic()

    def resume(self, first_arrays: Callable[[], Arrays], *, read_only: bool) -> State:
        """The last whole checkpoint, or else the first state, which is then saved."""
        checkpoints = self.folder.checkpoints
        checkpoints.rank = self.task.rank

        def read() -> State:
            if read_only:
                return checkpoints.restore(checkpoints.steps()[-1], self.like)
            checkpoints.set_aside_damaged()
            checkpoints.tidy()
            if checkpoints.steps():
                state = checkpoints.restore(checkpoints.steps()[-1], self.like)
            else:
                state = jax.device_get(jax.jit(self.learner.first_state)(first_arrays()))
                checkpoints.save(state, {})
            self.folder.rewind_metrics(int(state.step))
            return state

        return self._shared(devices.on_first_host(read))

    def is_over(self, step: int, best: Array | np.ndarray) -> bool:
        """Whether the run has reached its length, or has run out of patience."""
        settings = self.settings
        if step == settings.steps or not settings.patience or step % settings.checkpoint_every:
            return step == settings.steps
        return step - float(np.asarray(best)[1]) >= settings.patience * settings.checkpoint_every

    def run(self, state: State, dataset: Dataset) -> None:
        """Take the steps that are left."""
        settings = self.settings
        monitor = self.monitor
        start = int(state.step)
        state, seed = devices.replicate(self.mesh, (state, np.uint32(settings.seed)))
        take_step = self.learner.make_step(self.mesh)
        steps = range(start, settings.steps)
        source = batches(dataset.train, settings.batch_size, settings.seed, steps, self.mesh)
        in_flight: collections.deque[tuple[int, jax.Array]] = collections.deque()

        def wait_for_steps(leaving: int) -> None:
            while len(in_flight) > leaving:
                step, loss = in_flight.popleft()
                loss.block_until_ready()
                monitor.finished(step)

        following = monitor.following(start, settings.steps, settings.batch_size)
        with following, deferred_signals() as signals, contextlib.closing(source), self.writer:
            for step, batch in enumerate(source, start + 1):
                state, loss = take_step(state, batch, seed)
                in_flight.append((step, loss))
                wait_for_steps(0 if step == start + 1 else _STEPS_IN_FLIGHT)
                monitor.advance(step)
                saves = step % settings.checkpoint_every == 0 or step == settings.steps
                logs = saves or step % settings.log_every == 0
                if logs:
                    wait_for_steps(0)
                    state = self._log(state, step, dataset.validation if saves else None)
                # Hosts must stop at the same step, so they ask each other when they log.
                asks = logs or jax.process_count() == 1
                number = devices.on_any_host(max(signals, default=0)) if asks else 0
                if number:
                    if not saves:
                        self._save(state, step, {})
                    devices.on_first_host(self.writer.wait)
                    raise Stopped(number, step)
                if saves and step < settings.steps and self.is_over(step, state.best):
                    monitor.say(f"Stopping early: {settings.patience} validation(s) with no gain.")
                    break
            devices.on_first_host(self.writer.wait)

    def best(self) -> State:
        """The best checkpoint by validation, or the last if there is no validation split."""
        checkpoints = self.folder.checkpoints
        return self._shared(
            devices.on_first_host(lambda: checkpoints.restore(checkpoints.best(), self.like))
        )

    def finish(self, best: State, dataset: Dataset, facts: Mapping[str, Any]) -> dict[str, Any]:
        """Test the best checkpoint, once, and write the result. `facts` has the baselines."""
        folder = self.folder
        step = int(best.step)

        def read() -> tuple[Any, ...]:
            checkpoints = folder.checkpoints
            return checkpoints.figures(step), checkpoints.steps()[-1], folder.read_metrics()

        figures, last, rows = devices.share(devices.on_first_host(read))
        count = len(dataset.test)
        split = dataset.test if count else dataset.validation
        on_devices = devices.replicate(self.mesh, best)
        background = None
        recipe = self.learner.preprocessing
        if len(recipe.size) == recipe.windows == 1:  # With more, the network has learnt to pool.
            background = self.task.background(
                dataset.train, lambda split: self._measure(on_devices, split)[1]
            )
        tested, summaries = self._measure(on_devices, split, background)
        if self.task.assesses_apart:
            summaries = self._assess(best, split)
            tested |= self.task.metrics(summaries, split.labels)
            if len(dataset.validation) and not self.validates_as_tested:
                validated = self._assess(best, dataset.validation) if count else summaries
                figures |= self.task.metrics(validated, dataset.validation.labels)
        warnings = [*facts["leaks"], *self.task.verdict(summaries, split.labels)]
        # The verdict has dealt with the constant.
        fitted = {name: x for name, x in facts["baselines"].items() if name != "constant"}
        warnings += self.task.beaten(tested[self.task.headline_metric], fitted)
        groups = groups_of(split)
        interval = self.task.interval(summaries, split.labels, groups)
        if last == self.settings.steps:
            selected = self.settings.select_by
            warnings += still_improving(rows, self.task.metric if selected == "loss" else selected)
        figures = figures if count else figures or tested
        result = {
            **facts,
            **{f"test_{name}": x if count else None for name, x in tested.items()},
            "test_examples": count,
            "interval": interval and list(interval),
            "groups": count_groups(groups),
            **{f"validation_{name}": x for name, x in ({self.task.metric: None} | figures).items()},
            "best_step": step,
            "steps": last,
            "warnings": warnings,
        }
        if background is not None:
            result["background"] = dataset.class_names[background]
        prefix = "test" if count else "validation"
        if undefined := [f"{prefix}_{name}" for name, x in tested.items() if x is None]:
            result["undefined"] = undefined
        devices.on_first_host(self._plot)
        devices.on_first_host(lambda: folder.write_result(result))
        return result

    def _shared(self, state: State | None) -> State:
        blank = state or jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self.like)
        return devices.from_first_host(blank)

    def _log(self, state: State, step: int, validation: Split | None) -> State:
        """Write a row of metrics. Given the validation split, even if empty, save a checkpoint."""
        loss, score, steps = np.asarray(state.totals).tolist()
        self._check_finite([loss], step)
        row = {"step": step, "loss": loss / steps, self.task.metric: score / steps}
        if self.rate_at is not None:
            row["learning_rate"] = float(self.rate_at(step - 1))
        state = state._replace(totals=devices.replicate(self.mesh, np.zeros(3, np.float32)))
        figures = {}
        if validation is not None and len(validation):
            figures = self._measure(state, validation)[0]
            if self.task.assesses_apart and self.validates_as_tested:
                summaries = self._assess(jax.tree.map(np.array, state), validation)
                figures |= self.task.metrics(summaries, validation.labels)
            figures = {name: x for name, x in figures.items() if x is not None}
            self._check_finite([*figures.values()], step)
            row |= {f"validation_{name}": value for name, value in figures.items()}
            reached = np.array([self.task.rank(figures), step], np.float32)
            if reached[0] > np.asarray(state.best)[0]:
                state = state._replace(best=devices.replicate(self.mesh, reached))
        devices.on_first_host(lambda: self.writer.submit(self.folder.append_metrics, row))
        self.monitor.report(row)
        if validation is not None:
            self._save(state, step, figures)
            devices.on_first_host(self._plot_if_due)
        if self.callbacks:
            devices.on_first_host(lambda: [callback(dict(row)) for callback in self.callbacks])
        return state

    def _save(self, state: State, step: int, figures: Mapping[str, float]) -> None:
        on_host = jax.tree.map(np.array, state)
        self._check_finite([*on_host.trained.values()], step)

        def save() -> None:
            self.writer.wait()  # So that a slow disk cannot fill the memory with states.
            self.writer.submit(self.folder.checkpoints.save, on_host, figures)

        devices.on_first_host(save)

    def _check_finite(self, values: list[Array], step: int) -> None:
        if not all(np.isfinite(x).all() for x in values):
            raise FloatingPointError(
                f"The loss or the weights stopped being finite (NaN or infinity) by step {step}. "
                f"{self.folder.path} keeps the last good checkpoint. Try a lower --learning-rate, "
                "with another --out."
            )

    def _measure(
        self, state: State, split: Split, background: int | None = None
    ) -> tuple[dict[str, Any], np.ndarray]:
        forward = self._forward("summaries and losses", background)
        summaries, losses = map_examples(forward, state.arrays, split, self.part_size, self.mesh)
        figures = self.task.metrics(summaries, split.labels)
        return figures | {"loss": float(losses.mean())}, summaries

    def _assess(self, state: State, split: Split) -> np.ndarray:
        forward = self._forward("activations")
        score = functools.partial(each_output, forward, state.arrays, self.part_size)
        return self.task.assess(score, split)

    def _forward(self, wanted: Wanted, background: int | None = None) -> Forward:
        skeleton, preprocessing = self.learner.skeleton, self.learner.preprocessing
        return Forward(skeleton, preprocessing, self.task, wanted, background=background)

    def _plot_if_due(self) -> None:
        if time.monotonic() > self.plotted + _SECONDS_BETWEEN_PLOTS:
            self.plotted = time.monotonic()
            self.writer.submit(self._plot)

    def _plot(self) -> None:
        curves = pictures.plot_curves({"": self.folder.read_metrics()}, self.task.metric)
        try:
            self.outputs.picture(self.folder.path / "curves.png", curves)
        except InputError:  # That is no reason to end a run.
            warn(f"{self.folder.path / 'curves.png'} has been edited, so it is not redrawn.")
