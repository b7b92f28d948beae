"""Takes a plan from its first weights, or its last checkpoint, to its result."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh

from capsjax import _devices as devices
from capsjax._errors import InputError
from capsjax._outputs import Outputs
from capsjax._runs import Run, RunFolder, RunNetwork, arrays_of, leak_notes, make_run
from capsjax._spec import Code, Request, Resolved, RunSpec
from capsjax._text import warn
from capsjax.training._hardware import describe_hardware
from capsjax.training._loop import Callback, Trainer
from capsjax.training._memory import check_fits
from capsjax.training._monitor import Monitor
from capsjax.training._optimizer import learning_rate, make_optimizer
from capsjax.training._plan import Plan, open_parent
from capsjax.training._start import (
    InitialWeights,
    on_features,
    sees_fixed_features,
    take_weights,
    trained_names,
)
from capsjax.training._step import Learner

_CLASSES_SHOWN = 40


def make_learner(spec: RunSpec, network: RunNetwork, code: Code) -> Learner:
    """A preset takes the same road as a user's own model, optimiser and loss."""
    return Learner(
        network.skeleton,
        trained_names(network.template, spec.settings.freeze),
        code.optimizer
        or make_optimizer(spec.settings, network.template, spec.muon_moves_convolutions),
        spec.task(code.loss),
        spec.settings,
        spec.preprocessing,
    )


@dataclasses.dataclass(frozen=True)
class Job:
    """A request, and the arguments that may change from one start of a run to the next."""

    request: Request
    mesh: Mesh
    callbacks: Sequence[Callback]
    shows: bool
    tensorboard: bool
    memory_limit: float | None

    def examples_at_once(self, settings: Resolved) -> int:
        """The examples that one device holds at once. It refuses a batch that does not divide."""
        parts = self.mesh.size * settings.accumulate
        if settings.batch_size % parts:
            raise InputError(
                f"The batch size, {settings.batch_size}, must be a multiple of {parts}: "
                f"{self.mesh.size} device(s) times accumulate={settings.accumulate}."
            )
        return settings.batch_size // parts

    def _check(self, plan: Plan) -> None:
        if not devices.is_same_on_all_hosts(plan.dataset.metadata.fingerprint):
            raise InputError("The hosts' data differ. Every host needs the same images and labels.")
        windows = max(plan.spec.preprocessing.windows, 1)
        inputs = windows * self.examples_at_once(plan.spec.settings)
        check_fits(plan.network, inputs, self.memory_limit)

    def start(self, plan: Plan, folder: RunFolder, parent: Run | None) -> InitialWeights | None:
        """Make the run's folder, once the weights that it starts from are at hand."""
        self._check(plan)

        def claim() -> InitialWeights:
            taken = take_weights(plan.network, plan.spec, parent)
            with folder.locked():
                if folder.is_run():
                    raise InputError(f"Another process has just started a run in {folder.path}.")
                folder.start(plan.spec, plan.manifest)
            return taken

        return devices.on_first_host(claim)

    def run(self, plan: Plan, folder: RunFolder, taken: InitialWeights | None = None) -> Run:
        """Take the steps that are left, and test the best checkpoint unless that has been done."""
        spec, network = plan.spec, plan.network
        learner = make_learner(spec, network, self.request.code)
        logs_to_board = self.tensorboard and devices.is_first_host()
        board = folder.path / "tensorboard" if logs_to_board else None
        monitor = Monitor(show=self.shows, tensorboard=board, figure=spec.settings.select_by)
        rate_at = None if self.request.code.optimizer else jax.jit(learning_rate(spec.settings))
        outputs = Outputs(folder.path, is_older=spec.data.migrated_from is not None)
        trainer = Trainer(
            folder,
            learner,
            network.shapes,
            self.mesh,
            monitor,
            outputs,
            spec.validates_as_tested,
            self.callbacks,
            rate_at,
        )
        result = devices.share(devices.on_first_host(folder.read_result))
        kept: list[str] = []

        def first_arrays() -> dict[str, Any]:
            monitor.say("Making the first weights.")
            weights = taken or take_weights(network, spec, open_parent(self.request))
            kept.extend(weights.lines)
            return network.first_arrays() | weights.arrays

        with contextlib.ExitStack() as stack:
            is_writable = devices.on_first_host(
                lambda: _lock(stack, folder, is_finished=result is not None)
            )
            state = trainer.resume(first_arrays, read_only=not is_writable)
            examples = plan.dataset
            if not trainer.is_over(int(state.step), state.best):
                self._check(plan)
                hardware = describe_hardware(network, self.mesh)
                monitor.say("\n".join([*hardware, plan.dataset.describe(_CLASSES_SHOWN), *kept]))
                if sees_fixed_features(learner):
                    monitor.say("Computing the backbone's features, once.")
                    trainer.learner, examples = on_features(learner, examples, state.arrays)
                monitor.say("Compiling the training step.")
                trainer.run(state, examples)
            best = trainer.best()
            result = result or trainer.finish(best, examples, _facts(plan))
        for line in result.get("warnings", ()) if devices.is_first_host() else ():
            warn(line)
        step = int(best.step)
        return make_run(folder.path, spec, network, best.arrays, step, result, plan.dataset)


def _lock(stack: contextlib.ExitStack, folder: RunFolder, *, is_finished: bool) -> bool:
    """Hold the folder. A finished run may be in one that cannot be written to."""
    try:
        stack.enter_context(folder.locked())
    except OSError:
        if not is_finished:
            raise
        return False
    return True


def _facts(plan: Plan) -> dict[str, Any]:
    """What `result.json` says beside the figures."""
    spec, dataset, network, manifest = plan
    tested = dataset.test if len(dataset.test) else dataset.validation
    return {
        "baselines": spec.task().baselines(dataset.train, tested, spec.preprocessing),
        "preset": spec.settings.preset,
        "data": spec.data.name or "arrays",
        "parameters": sum(x.size for x in arrays_of(network.template, nnx.Param).values()),
        "leaks": [
            *leak_notes(manifest, dataset.validation, "validation"),
            *leak_notes(manifest, dataset.test, "test"),
        ],
    }
