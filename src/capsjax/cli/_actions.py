"""What each command does. `_commands.py` describes its arguments."""

from pathlib import Path
from typing import Any

import jax

import capsjax
from capsjax import _pictures as pictures
from capsjax import training
from capsjax._analysis import each_prediction
from capsjax._devices import is_first_host
from capsjax._errors import InputError, check_count
from capsjax._files import local_path
from capsjax._outputs import Outputs
from capsjax._runs import as_runs, home_of, is_pretrained, spec_of
from capsjax._settings import DATA_SETTINGS
from capsjax._tasks import TASKS, Objective
from capsjax._text import warn
from capsjax.cli import _commands as commands
from capsjax.cli import _report as report
from capsjax.cli._cache import stop_caching
from capsjax.cli._flags import config_text, given, read_config_file
from capsjax.data._dataset import with_reader
from capsjax.data._description import as_config
from capsjax.data._load import refuse_idle_shares

_PLACES = ("data", "masks", "data_dir")


def train(args: commands.Train) -> None:
    options = {} if args.config is None else read_config_file(args.config)
    flags = given(args.settings) | _given(args, *_PLACES, "out", "memory_budget", "memory_limit")
    if "steps" in flags or "epochs" in flags:
        options |= {"steps": None, "epochs": None}
    options |= flags
    for name in (*_PLACES, "out"):
        if not isinstance(options.get(name, ""), str | Path):
            raise InputError(f"{args.config}: {name} must be text, but is {options[name]!r}.")
    if args.tensorboard:
        options["tensorboard"] = True
    memory_budget = options.pop("memory_budget", None)
    if memory_budget is not None:
        check_count("memory_budget", memory_budget, 1, 2**30)

    cluster = (args.coordinator, args.num_processes, args.process_id)
    if any(value is not None for value in cluster) and None in cluster and not args.distributed:
        raise InputError("--coordinator, --num-processes and --process-id go together.")
    stored = options.pop("implementation", "auto")
    with capsjax.implementation(args.implementation or stored):
        if args.distributed or args.coordinator is not None:
            detection = None if args.distributed else "deactivate"
            jax.distributed.initialize(*cluster, cluster_detection_method=detection)
            stop_caching()
        with capsjax.chunking(memory_budget and memory_budget << 20):
            run = training.train(**options)
    if is_first_host():
        report.result(run)


def data(args: commands.Data) -> None:
    path = local_path(args.out)
    outputs = Outputs()
    if args.save and args.save.suffix.lower() == ".json":
        raise InputError("--save writes TOML, which has comments. End its name in .toml.")
    outputs.claim(path, *[local_path(args.save)] if args.save else [])
    asked = {} if args.config is None else read_config_file(args.config)
    asked = {name: x for name, x in asked.items() if name in (*_PLACES, *DATA_SETTINGS)}
    asked |= given(args.options) | _given(args, *_PLACES)
    if "data" not in asked:
        raise InputError("Name the data, as in: capsjax data photos/")
    dataset = capsjax.data.load(**asked)
    refuse_idle_shares(dataset, asked)
    print(dataset.describe())
    if args.save:
        text = config_text(as_config(dataset)).encode(errors="replace")
        report.show(f"Wrote {outputs.write(local_path(args.save), text)}")
    targets = dataset.metadata.targets
    kind = TASKS[targets.task]
    shown = dataset.train
    if dataset.preprocessing.is_cloud:
        shown = with_reader(shown, lambda rows: pictures.cloud_images(dataset.train.images(rows)))
    picture = kind(targets, Objective(kind.losses[0])).examples(shown)
    report.show(f"Wrote {outputs.picture(path, picture)}")


def evaluate(args: commands.Evaluate) -> None:
    runs = as_runs(args.run, args.checkpoint)
    other_data = _given(args, "data", "masks", "path_column", "label_column", "split_column")
    out = args.out
    if out is None:
        out = home_of(runs) / "evaluate" / ("other" if other_data else args.split)
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:  # A run that can only be read must still be measurable.
            out = None
            warn(f"No files are written ({error}). Name a folder with --out.")
    options = _given(args, "split", "data_dir", "multi_crop", "pixel_range")
    with capsjax.implementation(args.implementation):
        found = training.evaluate(runs, out=out, **other_data, **options)
    report.evaluation(spec_of(runs[0]).task(), found, args.format)
    is_bundled = is_pretrained(runs[0].path) and args.data is None and args.data_dir is None
    if is_bundled and args.format == "table":
        report.show("These are the bundled digits. --data mnist measures on all of MNIST.")


def predict(args: commands.Predict) -> None:
    runs = as_runs(args.run, args.checkpoint)
    task = spec_of(runs[0]).task()
    out = args.out
    if out is None and task.writes_predictions:
        out = home_of(runs) / "predict"
    with capsjax.implementation(args.implementation):
        found = each_prediction(runs, args.files, out, args.pixel_range, args.scores, args.windows)
        report.predictions(task, found, args.format, args.scores, args.windows)


def embed(args: commands.Embed) -> None:
    run = training.load_run(args.run, checkpoint=args.checkpoint)
    out = args.out or home_of([run]) / "poses.npz"
    poses = training.embed(run, args.files, out=out, pixel_range=args.pixel_range)
    report.show(f"Wrote {out}, with poses of shape {poses.shape}.")


def compare(args: commands.Compare) -> None:
    report.comparison(training.compare(args.runs, out=args.out))


def inspect(args: commands.Inspect) -> None:
    run = training.load_run(args.run, checkpoint=args.checkpoint)
    with capsjax.implementation(args.implementation):
        found = training.inspect(run, args.images or None, out=args.out, data_dir=args.data_dir)
    report.inspection(found)


def export(args: commands.Export) -> None:
    run = training.load_run(args.run, checkpoint=args.checkpoint)
    report.show(f"Wrote {training.export(run, args.out)}")


def _given(args: object, *names: str) -> dict[str, Any]:
    """Those of some arguments that are not None."""
    return {name: x for name, x in vars(args).items() if name in names and x is not None}
