"""The commands' flags and help, as dataclasses. `_actions.py` has what they do.

Nothing here loads JAX, so that the help and a mistyped flag are answered at once.
"""

import dataclasses
from pathlib import Path
from typing import Annotated, Literal

import tyro

from capsjax.cli._flags import DataFlags, Flags, default

Implementation = Literal["auto", "native", "jax"]
RunArgument = Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")]
FileArguments = Annotated[list[Path], tyro.conf.Positional, tyro.conf.arg(metavar="FILE...")]
Checkpoint = Literal["best", "latest"]

_NO_FLAGS = Flags()
_NO_DATA_FLAGS = DataFlags()


@dataclasses.dataclass
class Train:
    """Train a network, or resume the run in --out.

    Attributes:
        data: sample (the bundled digits), mnist, fashion_mnist, smallnorb, multimnist,
            affine_mnist, tfds:NAME, a folder, a table, or a .ts, .arff, .npz, .mat or .zip file.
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

    data: Annotated[str | None, default("sample")] = None
    masks: Annotated[str | None, default("off")] = None
    data_dir: Annotated[Path | None, default("download")] = None
    out: Annotated[str | None, default("runs/PRESET")] = None
    config: Annotated[Path | None, default("off")] = None
    settings: Flags = _NO_FLAGS
    memory_budget: Annotated[int | None, default("4 on a CPU, 256 on a GPU, 512 on a TPU")] = None
    memory_limit: Annotated[float | None, default("what is free")] = None
    tensorboard: bool = False
    distributed: bool = False
    coordinator: Annotated[str | None, default("off")] = None
    num_processes: Annotated[int | None, default("one process")] = None
    process_id: Annotated[int | None, default("one process")] = None
    implementation: Annotated[Implementation | None, default("auto")] = None


@dataclasses.dataclass
class Data:
    """Say how some data is understood, and draw examples as the network will see them.

    Attributes:
        data: Anything that train takes as --data.
        masks: For segmentation: a folder or quoted pattern of masks, named like the images.
        data_dir: A folder with a named set's files, in place of downloading them.
        out: The picture.
        config: A file as for train, whose data and options for data are read. Flags override it.
        save: Write what was understood to this TOML file, for --config.
    """

    data: Annotated[str | None, tyro.conf.Positional, tyro.conf.arg(metavar="SPEC")] = None
    masks: str | None = None
    data_dir: Path | None = None
    out: str = "examples.png"
    config: Path | None = None
    save: Path | None = None
    options: DataFlags = _NO_DATA_FLAGS


@dataclasses.dataclass
class Evaluate:
    """Measure a run, for each class too, and write each example's scores and the pictures.

    Attributes:
        run: The run folder, a folder of folds, or pretrained:NAME.
        data: Other data with the same class names; by default the run's own.
        masks: The masks of that data, or other masks for the run's own.
        data_dir: A folder with a named set's files.
        split: The split to measure on.
        path_column: As in train; by default the run's own.
        label_column: Likewise.
        split_column: Likewise.
        checkpoint: The best by validation, or the latest.
        multi_crop: Average 13 crops, for a run that was trained on crops.
        pixel_range: The files' black and white, or their range, if it is not the training data's.
        out: The folder for the files; by default RUN/evaluate/SPLIT, or RUN/evaluate/other.
        format: How to print the results.
        implementation: auto takes the native kernel where it applies; native demands it.
    """

    run: RunArgument
    data: str | None = None
    masks: str | None = None
    data_dir: Path | None = None
    split: Literal["train", "validation", "test"] = "test"
    path_column: tuple[str, ...] | None = None
    label_column: tuple[str, ...] | None = None
    split_column: str | None = None
    checkpoint: Checkpoint = "best"
    multi_crop: bool = False
    pixel_range: tuple[float, float] | None = None
    out: Path | None = None
    format: Literal["table", "json"] = "table"
    implementation: Implementation = "auto"


@dataclasses.dataclass
class Predict:
    """Give the labels or the numbers of some files, or write their masks.

    Attributes:
        run: The run folder, a folder of folds, or pretrained:NAME.
        files: Files of the run's kind, or folders of them; for arrays, .npy files or tables.
        checkpoint: The best by validation, or the latest.
        format: How to print the results.
        scores: Add a column with each class's activation; with masks, write their probabilities.
        windows: Give a row for each window of a long signal, with the step at which it starts.
        pixel_range: The files' black and white, or their range, if it is not the training data's.
        out: For a segmentation run, the folder for masks and overlays; by default RUN/predict.
        implementation: auto takes the native kernel where it applies; native demands it.
    """

    run: RunArgument
    files: FileArguments
    checkpoint: Checkpoint = "best"
    format: Literal["table", "json", "csv"] = "table"
    scores: bool = False
    windows: bool = False
    pixel_range: tuple[float, float] | None = None
    out: Path | None = None
    implementation: Implementation = "auto"


@dataclasses.dataclass
class Embed:
    """Write the class capsules' poses for some files.

    Attributes:
        run: The run folder, or pretrained:NAME.
        files: Files of the run's kind, or folders of them; for arrays, .npy files or tables.
        out: The .npz file; by default RUN/poses.npz.
        pixel_range: The files' black and white, or their range, if it is not the training data's.
        checkpoint: The best by validation, or the latest.
    """

    run: RunArgument
    files: FileArguments
    out: Path | None = None
    checkpoint: Checkpoint = "best"
    pixel_range: tuple[float, float] | None = None


@dataclasses.dataclass
class Compare:
    """List the settings in which runs differ and their figures, and overlay their curves.

    Attributes:
        runs: The run folders.
        out: The picture.
    """

    runs: Annotated[list[Path], tyro.conf.Positional, tyro.conf.arg(metavar="RUN...")]
    out: Path = Path("comparison.png")


@dataclasses.dataclass
class Inspect:
    """List a network's layers, and draw its reconstructions and routing.

    Attributes:
        run: The run folder, or pretrained:NAME.
        images: Image files or folders to draw; by default test images of the run's data.
        out: The folder for the pictures; by default RUN/inspect.
        data_dir: A folder with a named set's files.
        checkpoint: The best by validation, or the latest.
        implementation: auto takes the native kernel where it applies; native demands it.
    """

    run: RunArgument
    images: tuple[Path, ...] = ()
    out: Path | None = None
    data_dir: Path | None = None
    checkpoint: Checkpoint = "best"
    implementation: Implementation = "auto"


@dataclasses.dataclass
class Export:
    """Write a network as ONNX or StableHLO, to run without capsjax.

    Attributes:
        run: The run folder, or pretrained:NAME.
        out: The file, NAME.onnx or NAME.stablehlo; by default RUN/model.stablehlo.
        checkpoint: The best by validation, or the latest.
    """

    run: RunArgument
    out: Path | None = None
    checkpoint: Checkpoint = "best"


@dataclasses.dataclass
class CheckDevice:
    """Check and time this machine's device, and find out whether the GPU kernel serves it."""


COMMANDS: dict[str, type] = {
    "data": Data,
    "train": Train,
    "evaluate": Evaluate,
    "predict": Predict,
    "embed": Embed,
    "inspect": Inspect,
    "compare": Compare,
    "export": Export,
}
