"""The commands. Their signatures and docstrings are the flags and the help."""

from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import tyro

import capsjax
from capsjax import training
from capsjax._analysis import each_prediction
from capsjax._checks import InputError, check_count
from capsjax._devices import is_first_host
from capsjax._files import local_path
from capsjax._kernels import Implementation
from capsjax._outputs import Outputs
from capsjax._runs import as_runs, data_of, home_of, spec_of
from capsjax._tasks import TASKS, Objective
from capsjax._text import warn
from capsjax.cli import _report as report
from capsjax.cli._cache import stop_caching
from capsjax.cli._flags import DataFlags, Flags, default, given, read_config_file
from capsjax.data._internal import about, refuse_idle_shares

RunFolder = Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")]
Files = Annotated[list[Path], tyro.conf.Positional, tyro.conf.arg(metavar="FILE...")]
Checkpoint = Literal["best", "latest"]

_NO_FLAGS, _NO_DATA_FLAGS = Flags(), DataFlags()


def train(
    data: Annotated[str | None, default("sample")] = None,
    masks: Annotated[str | None, default("off")] = None,
    data_dir: Annotated[Path | None, default("download")] = None,
    out: Annotated[str | None, default("runs/PRESET")] = None,
    config: Annotated[Path | None, default("off")] = None,
    settings: Flags = _NO_FLAGS,
    memory_budget: Annotated[int | None, default("4 on a CPU, 256 on a GPU, 512 on a TPU")] = None,
    memory_limit: Annotated[float | None, default("what is free")] = None,
    tensorboard: bool = False,
    distributed: bool = False,
    coordinator: Annotated[str | None, default("off")] = None,
    num_processes: Annotated[int | None, default("one process")] = None,
    process_id: Annotated[int | None, default("one process")] = None,
    implementation: Annotated[Implementation | None, default("auto")] = None,
) -> None:
    """Train a network, or resume the run in --out.

    Args:
        data: sample (the bundled digits), mnist, fashion_mnist, multimnist, affine_mnist,
            tfds:NAME, a folder, or a CSV, TSV, .npz or .zip file.
        masks: For segmentation: a folder or quoted pattern of masks, named like the images.
        data_dir: A folder with a named set's files, in place of downloading them.
        out: The run folder.
        config: A TOML or JSON file of settings, data, masks, data_dir and out. Flags override it.
        memory_budget: The MiB of votes that a device holds at once.
        memory_limit: The GB that a device has. A network that would need more is refused.
        tensorboard: Also log for TensorBoard.
        distributed: Train over the hosts of a cluster that JAX detects, such as Slurm's.
        coordinator: HOST:PORT of the first host, to train over several without detection.
        num_processes: With --coordinator, the number of processes.
        process_id: With --coordinator, the number of this one, from 0.
        implementation: auto takes the native kernel where it applies.
    """
    options: dict[str, Any] = {} if config is None else read_config_file(config)
    flags = given(settings) | {
        "data": data,
        "masks": masks,
        "data_dir": data_dir,
        "out": out,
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
    memory_budget = options.pop("memory_budget", None) if memory_budget is None else memory_budget
    options.pop("memory_budget", None)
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
    spec: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="SPEC")],
    masks: str | None = None,
    data_dir: Path | None = None,
    out: str = "examples.png",
    options: DataFlags = _NO_DATA_FLAGS,
) -> None:
    """Say how some data is understood, and draw examples as the network will see them.

    Args:
        spec: Anything that train takes as --data.
        masks: For segmentation: a folder or quoted pattern of masks, named like the images.
        data_dir: A folder with a named set's files, in place of downloading them.
        out: The picture.
    """
    path, outputs, asked = local_path(out), Outputs("data"), given(options)
    outputs.claim(path)
    dataset = capsjax.data.load(spec, masks=masks, data_dir=data_dir, **asked)
    refuse_idle_shares(dataset, asked)
    print(dataset.describe())
    targets = about(dataset).targets
    kind = TASKS[targets.task]
    picture = kind(targets, Objective(kind.losses[0])).examples(dataset.train)
    report.show(f"Wrote {outputs.picture(path, picture)}")


def evaluate(
    run: RunFolder,
    data: str | None = None,
    masks: str | None = None,
    data_dir: Path | None = None,
    split: Literal["train", "validation", "test"] = "test",
    path_column: str | None = None,
    label_column: tuple[str, ...] | None = None,
    split_column: str | None = None,
    checkpoint: Checkpoint = "best",
    multi_crop: bool = False,
    out: Path | None = None,
    format: Literal["table", "json"] = "table",
    implementation: Implementation = "auto",
) -> None:
    """Measure a run, for each class too, and write each example's scores and the pictures.

    Args:
        run: The run folder, a folder of folds, or pretrained:matrix-small or pretrained:efficient.
        data: Other data with the same class names; by default the run's own.
        masks: The masks of that data, or other masks for the run's own.
        data_dir: A folder with a named set's files.
        split: The split to measure on.
        path_column: As in train; by default the run's own.
        label_column: Likewise.
        split_column: Likewise.
        checkpoint: The best by validation, or the latest.
        multi_crop: Average 13 crops, for a run that was trained on crops.
        out: The folder for the files; by default RUN/evaluate/SPLIT, or RUN/evaluate/other.
        format: How to print the results.
        implementation: auto takes the native kernel where it applies; native demands it.
    """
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
            split_column=split_column,
        )  # fmt: skip
    report.evaluation(spec_of(opened[0]).task(), found, format)
    if data_of(opened[0]).is_pretrained and data is None and data_dir is None and format == "table":
        report.show("These are the bundled digits. --data mnist measures on all of MNIST.")


def predict(
    run: RunFolder,
    files: Files,
    checkpoint: Checkpoint = "best",
    format: Literal["table", "json", "csv"] = "table",
    scores: bool = False,
    out: Path | None = None,
    implementation: Implementation = "auto",
) -> None:
    """Give the labels or the numbers of some files, or write their masks.

    Args:
        run: The run folder, a folder of folds, or pretrained:matrix-small or pretrained:efficient.
        files: Files of the run's kind, or folders of them; for arrays, .npy files or tables.
        checkpoint: The best by validation, or the latest.
        format: How to print the results.
        scores: Add a column with each class's activation.
        out: For a segmentation run, the folder for masks and overlays; by default RUN/predict.
        implementation: auto takes the native kernel where it applies; native demands it.
    """
    opened = as_runs(run, checkpoint)
    task = spec_of(opened[0]).task()
    if out is None and task.writes_predictions:
        out = home_of(opened) / "predict"
    with capsjax.implementation(implementation):
        report.predictions(task, each_prediction(opened, files, out), format, scores)


def embed(
    run: RunFolder, files: Files, out: Path | None = None, checkpoint: Checkpoint = "best"
) -> None:
    """Write the class capsules' poses for image files.

    Args:
        run: The run folder, or pretrained:matrix-small or pretrained:efficient.
        files: Files of the run's kind, or folders of them; for arrays, .npy files or tables.
        out: The .npz file; by default RUN/poses.npz.
        checkpoint: The best by validation, or the latest.
    """
    opened = training.load_run(run, checkpoint=checkpoint)
    out = out or home_of([opened]) / "poses.npz"
    poses = training.embed(opened, files, out=out)
    report.show(f"Wrote {out}, with poses of shape {poses.shape}.")


def compare(
    runs: Annotated[list[Path], tyro.conf.Positional, tyro.conf.arg(metavar="RUN...")],
    out: Path = Path("comparison.png"),
) -> None:
    """List the settings in which runs differ and their figures, and overlay their curves.

    Args:
        runs: The run folders.
        out: The picture.
    """
    report.comparison(training.compare(runs, out=out))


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
    """Write a network as ONNX or StableHLO, to run without capsjax.

    Args:
        run: The run folder, or pretrained:matrix-small or pretrained:efficient.
        out: The file, NAME.onnx or NAME.stablehlo; by default RUN/model.stablehlo.
        checkpoint: The best by validation, or the latest.
    """
    report.show(f"Wrote {training.export(training.load_run(run, checkpoint=checkpoint), out)}")


ALL = (data, train, evaluate, predict, embed, inspect, compare, export)
