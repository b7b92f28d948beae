"""`train`: checks its arguments, plans a new run or a stored one, and has a `Job` run it."""

import os
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import jax
import optax

from capsjax import _devices as devices
from capsjax._errors import InputError
from capsjax._files import local_path
from capsjax._runs import Run, RunFolder
from capsjax._spec import Model, Request
from capsjax.data._source import Source
from capsjax.training._folds import cross_validate
from capsjax.training._hardware import common_implementation
from capsjax.training._job import Job
from capsjax.training._loop import Callback
from capsjax.training._monitor import check_tensorboard
from capsjax.training._plan import early_settings, load_data, new_plan, open_parent
from capsjax.training._resume import read_stored, stored_plan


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
    if not callable(callbacks):
        callbacks = tuple(callbacks)
    if callable(callbacks) or not all(map(callable, callbacks)):
        raise InputError("callbacks must be a list of functions.")
    if memory_limit is not None and not (isinstance(memory_limit, Real) and memory_limit > 0):
        raise InputError(f"memory_limit must be a number of GB above 0, but is {memory_limit!r}.")
    if tensorboard:
        check_tensorboard()
    if isinstance(settings.get("init_from"), Run):
        settings["init_from"] = settings["init_from"].path
    request = Request.of(Source(data, data_dir, masks), settings, model=model, optimizer=optimizer)
    if out is None:
        out = Path("runs", early_settings(request, open_parent(request)).preset or "model")
    mesh = devices.make_mesh(jax.devices())
    shows = progress and devices.is_first_host()
    job = Job(request, mesh, callbacks, shows, tensorboard, memory_limit)

    with devices.same_programs_on_all_hosts(), common_implementation():
        if "folds" in request.given:
            return cross_validate(job, local_path(out))
        folder = RunFolder(out)
        stored = read_stored(folder)
        if stored is not None:
            return job.run(stored_plan(request, stored), folder)
        parent = open_parent(request)
        job.examples_at_once(early_settings(request, parent))
        plan = new_plan(request, parent, *load_data(request, parent, shows))
        return job.run(plan, folder, job.start(plan, folder, parent))
