"""What each command does. `_commands.py` describes its arguments."""

from pathlib import Path
from typing import Any, Literal

import jax

import capsjax
from capsjax import _pictures as pictures
from capsjax import training
from capsjax._analysis import each_prediction
from capsjax._devices import is_first_host
from capsjax._errors import InputError, check_count
from capsjax._files import local_path
from capsjax._kernels import Implementation
from capsjax._outputs import Outputs
from capsjax._runs import as_runs, data_of, home_of, spec_of
from capsjax._settings import DATA_SETTINGS, Settings
from capsjax._tasks import TASKS, Objective
from capsjax._text import warn
from capsjax.cli import _report as report
from capsjax.cli._cache import stop_caching
from capsjax.cli._commands import Checkpoint
from capsjax.cli._flags import config_text, given, read_config_file
from capsjax.data._dataset import with_reader
from capsjax.data._description import as_config
from capsjax.data._load import refuse_idle_shares


def train(
    data: str | None,
    masks: str | None,
    data_dir: Path | None,
    out: str | None,
    config: Path | None,
    settings: Settings,
    memory_budget: int | None,
    memory_limit: float | None,
    tensorboard: bool,
    distributed: bool,
    coordinator: str | None,
    num_processes: int | None,
    process_id: int | None,
    implementation: Implementation | None,
) -> None:
    options: dict[str, Any] = {} if config is None else read_config_file(config)
    flags = given(settings) | {
        "data": data,
        "masks": masks,
        "data_dir": data_dir,
        "out": out,
        "memory_budget": memory_budget,
        "memory_limit": memory_limit,
    }
    flags = {name: value for name, value in flags.items() if value is not None}
    if "steps" in flags or "epochs" in flags:
        options |= {"steps": None, "epochs": None}
    options |= flags
    for name in ("data", "masks", "data_dir", "out"):
        if not isinstance(options.get(name, ""), str | Path):
            raise InputError(f"{config}: {name} must be text, but is {options[name]!r}.")
    if tensorboard:
        options["tensorboard"] = True
    memory_budget = options.pop("memory_budget", None)
    if memory_budget is not None:
        check_count("memory_budget", memory_budget, 1, 2**30)

    cluster = (coordinator, num_processes, process_id)
    if any(value is not None for value in cluster) and None in cluster and not distributed:
        raise InputError("--coordinator, --num-processes and --process-id go together.")
    stored = options.pop("implementation", "auto")
    with capsjax.implementation(implementation or stored):
        if distributed or coordinator is not None:
            jax.distributed.initialize(
                *cluster, cluster_detection_method=None if distributed else "deactivate"
            )
            stop_caching()
        with capsjax.chunking(memory_budget and memory_budget << 20):
            run = training.train(**options)
    if is_first_host():
        report.result(run)


def data(
    spec: str | None,
    masks: str | None,
    data_dir: Path | None,
    out: str,
    config: Path | None,
    save: Path | None,
    options: Settings,
) -> None:
    path = local_path(out)
    outputs = Outputs()
    if save and save.suffix.lower() == ".json":
        raise InputError("--save writes TOML, which has comments. End its name in .toml.")
    outputs.claim(path, *[local_path(save)] if save else [])
    asked = {} if config is None else read_config_file(config)
    asked = {k: x for k, x in asked.items() if k in ("data", "masks", "data_dir", *DATA_SETTINGS)}
    places = {"data": spec, "masks": masks, "data_dir": data_dir}
    asked |= given(options) | {name: x for name, x in places.items() if x is not None}
    if "data" not in asked:
        raise InputError("Name the data, as in: capsjax data photos/")
    dataset = capsjax.data.load(**asked)
    refuse_idle_shares(dataset, asked)
    print(dataset.describe())
    if save:
        text = config_text(as_config(dataset)).encode(errors="replace")
        report.show(f"Wrote {outputs.write(local_path(save), text)}")
    targets = dataset.metadata.targets
    kind = TASKS[targets.task]
    shown = dataset.train
    if dataset.preprocessing.is_cloud:
        shown = with_reader(shown, lambda rows: pictures.cloud_images(dataset.train.images(rows)))
    picture = kind(targets, Objective(kind.losses[0])).examples(shown)
    report.show(f"Wrote {outputs.picture(path, picture)}")


def evaluate(
    run: Path,
    data: str | None,
    masks: str | None,
    data_dir: Path | None,
    split: Literal["train", "validation", "test"],
    path_column: tuple[str, ...] | None,
    label_column: tuple[str, ...] | None,
    split_column: str | None,
    checkpoint: Checkpoint,
    multi_crop: bool,
    pixel_range: tuple[float, float] | None,
    out: Path | None,
    format: Literal["table", "json"],
    implementation: Implementation,
) -> None:
    opened = as_runs(run, checkpoint)
    if out is None:
        is_own = data is masks is path_column is label_column is split_column is None
        out = home_of(opened) / "evaluate" / (split if is_own else "other")
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:  # A run that can only be read must still be measurable.
            out = None
            warn(f"No files are written ({error}). Name a folder with --out.")
    with capsjax.implementation(implementation):
        found = training.evaluate(
            opened, data, split=split, data_dir=data_dir, multi_crop=multi_crop, out=out,
            masks=masks, path_column=path_column, label_column=label_column,
            split_column=split_column, pixel_range=pixel_range,
        )  # fmt: skip
    report.evaluation(spec_of(opened[0]).task(), found, format)
    if data_of(opened[0]).is_pretrained and data is None and data_dir is None and format == "table":
        report.show("These are the bundled digits. --data mnist measures on all of MNIST.")


def predict(
    run: Path,
    files: list[Path],
    checkpoint: Checkpoint,
    format: Literal["table", "json", "csv"],
    scores: bool,
    windows: bool,
    pixel_range: tuple[float, float] | None,
    out: Path | None,
    implementation: Implementation,
) -> None:
    opened = as_runs(run, checkpoint)
    task = spec_of(opened[0]).task()
    if out is None and task.writes_predictions:
        out = home_of(opened) / "predict"
    with capsjax.implementation(implementation):
        found = each_prediction(opened, files, out, pixel_range, scores, windows)
        report.predictions(task, found, format, scores, windows)


def embed(
    run: Path,
    files: list[Path],
    out: Path | None,
    checkpoint: Checkpoint,
    pixel_range: tuple[float, float] | None,
) -> None:
    opened = training.load_run(run, checkpoint=checkpoint)
    out = out or home_of([opened]) / "poses.npz"
    poses = training.embed(opened, files, out=out, pixel_range=pixel_range)
    report.show(f"Wrote {out}, with poses of shape {poses.shape}.")


def compare(runs: list[Path], out: Path) -> None:
    report.comparison(training.compare(runs, out=out))


def inspect(
    run: Path,
    images: tuple[Path, ...],
    out: Path | None,
    data_dir: Path | None,
    checkpoint: Checkpoint,
    implementation: Implementation,
) -> None:
    opened = training.load_run(run, checkpoint=checkpoint)
    with capsjax.implementation(implementation):
        found = training.inspect(opened, images or None, out=out, data_dir=data_dir)
    report.inspection(found)


def export(run: Path, out: Path | None, checkpoint: Checkpoint) -> None:
    report.show(f"Wrote {training.export(training.load_run(run, checkpoint=checkpoint), out)}")
