"""The commands. Their signatures and docstrings are the flags and the help."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import tyro

import capsjax
from capsjax import training
from capsjax._checks import check_count
from capsjax._kernels import Implementation
from capsjax.cli import _report as report
from capsjax.cli._cache import stop_caching
from capsjax.training._devices import is_first_host
from capsjax.training._settings import read_config_file

RunFolder = Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")]
Checkpoint = Literal["best", "latest"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Flags(training.Settings):
    """The settings of a run. Those left out come from the config file or the preset."""

    def __post_init__(self) -> None:
        """`training.train` checks them, so that flags and files give the same messages."""


_UNSET = _Flags()


def train(
    data: str | None = None,
    data_dir: Path | None = None,
    out: Path | None = None,
    config: Path | None = None,
    settings: _Flags = _UNSET,
    memory_budget: int | None = None,
    tensorboard: bool = False,
    distributed: bool = False,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    implementation: Implementation | None = None,
) -> None:
    """Train a network, or resume the run in --out.

    Args:
        data: sample (the bundled digits, by default), mnist, fashion_mnist, multimnist,
            affine_mnist, tfds:NAME, a folder, a CSV or TSV file, or an .npz file.
        data_dir: A folder with a named set's files, in place of downloading them.
        out: The run folder; by default runs/PRESET.
        config: A TOML or JSON file of settings, data, data_dir and out. Flags override it.
        memory_budget: The MiB of votes that a device holds at once.
        tensorboard: Also log for TensorBoard.
        distributed: Train over the hosts of a cluster that JAX detects, such as Slurm's.
        coordinator: HOST:PORT of the first host, to train over several without detection.
        num_processes: With --coordinator, the number of processes.
        process_id: With --coordinator, the number of this one, from 0.
        implementation: auto, the default, takes the native kernel where it applies.
    """
    options: dict[str, Any] = {} if config is None else read_config_file(config)
    flags = dataclasses.asdict(settings) | {"data": data, "data_dir": data_dir, "out": out}
    flags = {name: value for name, value in flags.items() if value is not None}
    if "steps" in flags or "epochs" in flags:
        options |= {"steps": None, "epochs": None}
    options |= flags
    for name in ("data", "data_dir", "out"):
        if not isinstance(options.get(name, ""), str | Path):
            raise ValueError(f"{config}: {name} must be text, but is {options[name]!r}.")
    if tensorboard:
        options["tensorboard"] = True
    memory_budget = options.pop("memory_budget", None) if memory_budget is None else memory_budget
    options.pop("memory_budget", None)
    if memory_budget is not None:
        check_count("memory_budget", memory_budget)

    cluster = (coordinator, num_processes, process_id)
    if any(value is not None for value in cluster) and None in cluster and not distributed:
        raise ValueError("--coordinator, --num-processes and --process-id go together.")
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


def evaluate(
    run: RunFolder,
    data: str | None = None,
    data_dir: Path | None = None,
    split: Literal["train", "validation", "test"] = "test",
    checkpoint: Checkpoint = "best",
    multi_crop: bool = False,
    format: Literal["table", "json"] = "table",
    implementation: Implementation = "auto",
) -> None:
    """Measure a run's accuracy, per class and as a confusion matrix.

    Args:
        run: The run folder, or pretrained:matrix-small or pretrained:efficient.
        data: Other data with the same class names; by default the run's own.
        data_dir: A folder with a named set's files.
        split: The split to measure on.
        checkpoint: The best by validation, or the latest.
        multi_crop: Average 13 crops, for a run that was trained on crops.
        format: How to print the results.
        implementation: auto takes the native kernel where it applies; native demands it.
    """
    opened = training.load_run(run, checkpoint=checkpoint)
    with capsjax.implementation(implementation):
        found = training.evaluate(
            opened, data, split=split, data_dir=data_dir, multi_crop=multi_crop
        )
    report.evaluation(found, format)
    if opened._is_pretrained and data is None and data_dir is None and format == "table":
        report.line("These are the bundled digits. --data mnist measures on all of MNIST.")


def predict(
    run: RunFolder,
    files: Annotated[list[Path], tyro.conf.Positional, tyro.conf.arg(metavar="FILE...")],
    checkpoint: Checkpoint = "best",
    format: Literal["table", "json", "csv"] = "table",
    implementation: Implementation = "auto",
) -> None:
    """Classify image files.

    Args:
        run: The run folder, or pretrained:matrix-small or pretrained:efficient.
        files: Image files, or folders to search for them.
        checkpoint: The best by validation, or the latest.
        format: How to print the results.
        implementation: auto takes the native kernel where it applies; native demands it.
    """
    with capsjax.implementation(implementation):
        found = training.predict(training.load_run(run, checkpoint=checkpoint), files)
    report.predictions(found, format)


def inspect(
    run: RunFolder,
    images: tuple[Path, ...] = (),
    out: Path | None = None,
    data_dir: Path | None = None,
    checkpoint: Checkpoint = "best",
    implementation: Implementation = "auto",
) -> None:
    """List a network's layers, and draw its reconstructions and routing.

    Args:
        run: The run folder, or pretrained:matrix-small or pretrained:efficient.
        images: Image files or folders to draw; by default test images of the run's data.
        out: The folder for the pictures; by default RUN/inspect.
        data_dir: A folder with a named set's files.
        checkpoint: The best by validation, or the latest.
        implementation: auto takes the native kernel where it applies; native demands it.
    """
    opened = training.load_run(run, checkpoint=checkpoint)
    with capsjax.implementation(implementation):
        found = training.inspect(opened, images or None, out=out, data_dir=data_dir)
    report.inspection(found)


def export(run: RunFolder, out: Path | None = None, checkpoint: Checkpoint = "best") -> None:
    """Write a network as StableHLO for CPU, CUDA and TPU, to run without capsjax.

    Args:
        run: The run folder, or pretrained:matrix-small or pretrained:efficient.
        out: The file; by default RUN/model.stablehlo.
        checkpoint: The best by validation, or the latest.
    """
    report.line(f"Wrote {training.export(training.load_run(run, checkpoint=checkpoint), out)}")


ALL = (train, evaluate, predict, inspect, export)
