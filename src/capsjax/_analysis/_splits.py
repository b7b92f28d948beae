"""The examples to measure a run on."""

import dataclasses
import os
from typing import Any, Literal

from capsjax import data as sources
from capsjax._checks import InputError
from capsjax._runs import Run, data_options
from capsjax._text import warn
from capsjax.data import Dataset, Split

SplitName = Literal["train", "validation", "test"]


def split_for(
    run: Run,
    data: Any,
    split: SplitName,
    data_dir: str | os.PathLike[str] | None,
    masks: Any = None,
    **columns: Any,
) -> Split:
    """A split of the run's own data or of other data, in the run's terms."""
    if split not in ("train", "validation", "test"):
        raise InputError(f"split must be train, validation or test, but is {split!r}.")
    if run._is_pretrained and data is None and data_dir is None:
        data = "sample"  # The part of MNIST that needs no download.
    options, stored = data_options(run._config), run._data
    if data is None and data_dir is None and run._dataset is not None:
        data = run._dataset
    elif data is None:
        if stored["source"] is None:
            raise InputError(f"{run.path} was trained on data from Python. Pass that data in.")
        where = (stored["source"], data_dir or stored["data_dir"], stored["masks"])
        data = sources._load_with(*where, run.settings.seed, options)
        if data._fingerprint != stored["fingerprint"]:
            raise InputError(
                f"{stored['source']} has changed since {run.path} was trained on it, so its "
                "held-out examples are unknown. Name the examples to use with --data."
            )
    elif sources._is_generated(data):
        data = sources._load_with(data, data_dir, None, run.settings.seed, options)
    elif not isinstance(data, Dataset):
        return _other_split(run, (data, data_dir, masks), split, columns)
    elif (
        data._reload
        and _scale(data) != _scale(run)
        and (
            data.preprocessing.pixel_type == run.preprocessing.pixel_type
            or data._fingerprint == stored["fingerprint"]
        )
    ):
        data = data._reload(dataclasses.replace(data._options, like=run.preprocessing))

    shape, expected = ((x.preprocessing.size, x.preprocessing.channels) for x in (data, run))
    if data.class_names != run.class_names or shape != expected:
        raise InputError(
            f"The data has the classes {list(data.class_names)[:12]} and images of {shape}, but "
            f"the run has {list(run.class_names)[:12]} and {expected}."
        )
    return _filled(getattr(data, split), split)


def _scale(holder: Dataset | Run) -> Any:
    return holder.preprocessing.pixel_range


def _filled(examples: Split, split: str) -> Split:
    if not len(examples):
        raise InputError(f"The run has no {split} split. Give --split validation, or other --data.")
    return examples


def _other_split(run: Run, where: tuple[Any, Any, Any], split: SplitName, columns: Any) -> Split:
    options, given = data_options(run._config), sources._make_options(**columns)
    names = ("path_column", "label_column", "split_column", "group_column")
    plain = dataclasses.replace(options, **{name: getattr(given, name) for name in names})
    # The run's own columns where the table has them, since it may be the training data, moved.
    as_run = dataclasses.replace(
        options,
        **{name: getattr(given, name) for name in names if getattr(given, name) is not None},
    )
    tries = list(
        dict.fromkeys(
            [
                as_run,
                dataclasses.replace(as_run, split_column=given.split_column, group_column=None),
                plain,
            ]
        )
    )
    for each in tries:
        try:
            pool = sources._like_run(*where, each, run.class_names, run._data["mask_values"])
            break
        except sources._ColumnError:
            if each is tries[-1]:
                raise
    if pool.fingerprint == run._data["fingerprint"]:  # The training data: split it as then.
        return _filled(getattr(pool.divide(options), split), split)
    for note in pool.found.notes:
        warn(note)
    if len(pool.splits) == 1:
        return next(iter(pool.splits.values()))
    if split not in pool.splits:
        raise InputError(f"The data has no {split} split. Choose one of: {', '.join(pool.splits)}.")
    return pool.splits[split]
