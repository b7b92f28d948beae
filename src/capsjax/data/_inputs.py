"""New examples in the terms of a trained run."""

import dataclasses
import os
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from capsjax._errors import InputError
from capsjax._text import warn
from capsjax.data._annotate import with_headers
from capsjax.data._axes import arranged, axes_for_run
from capsjax.data._cells import ColumnError
from capsjax.data._choose import notes_on
from capsjax.data._listing import Example, Listing, Row
from capsjax.data._loader import Loader, check_fit
from capsjax.data._options import Options, RunTerms
from capsjax.data._preprocessing import check_levels
from capsjax.data._readers import ending_of
from capsjax.data._readers._pictures import as_shown
from capsjax.data._sources._archives import is_archive, root_of
from capsjax.data._sources._array_files import unlabelled_array
from capsjax.data._sources._arrays import examples_in
from capsjax.data._sources._files import by_case, find_examples, left_out
from capsjax.data._sources._paths import ROW_FILES
from capsjax.data._survey import survey
from capsjax.data._windows import Windows


class Inputs(NamedTuple):
    """Examples without targets, and the path of each that has one."""

    loader: Loader
    paths: Sequence[Path | None]
    examples: Callable[[np.ndarray], np.ndarray] | Windows  # What the network is given.


def read_inputs(given: Any, options: Options) -> Inputs:
    """Take paths of files or folders, an array, or a list of arrays."""
    run = options.run
    assert run is not None
    recipe = run.preprocessing
    is_one = isinstance(given, str | os.PathLike) or hasattr(given, "__array__")
    found: list[tuple[Example, Path | None]] = []
    files = list[Path]()  # Those that are read together, since several may make one example.
    for item in [given] if is_one else given:
        for part in _files(item) if isinstance(item, str | os.PathLike) else [item]:
            if isinstance(part, Path) and not _holds_several(part, run):
                files.append(part)
                continue
            found += _in_files(files, options, run)
            files = []
            if isinstance(part, Path):
                found += _in_one_file(part, options, run)
            else:
                count = "either" if is_one or recipe.is_array else "one"
                found += [(x, None) for x in _in_array(part, run, count, "The examples")]
    found += _in_files(files, options, run)
    if not found:
        raise InputError("There are no images or other examples.")
    examples = [example for example, _ in found]
    paths = [path for _, path in found]
    if examples[0].files and examples[0].item is None and not recipe.is_array:
        # These are decoded as they are answered, so that a large folder's answers start at once.
        check_fit(examples, recipe)
        loader = Loader(examples, recipe, options.decoder)
        return Inputs(loader, paths, loader)
    checked = survey(examples, recipe, options.decoder, None)
    for subject, note in notes_on(examples, [checked], recipe).items():
        if subject == "gaps" or (subject == "large" and not recipe.windows):
            warn(note)
    check_levels(checked.extents, recipe)
    loader = Loader(examples, recipe, options.decoder, checked.decoded)
    return Inputs(loader, paths, Windows.of(loader) or loader)


def _files(spec: str | os.PathLike[str]) -> list[Path]:
    path = Path(spec).expanduser()
    if path.is_file() and not is_archive(path):
        return [path]
    files, others = find_examples(root_of(path) if is_archive(path) else path)
    if not (files or path.exists()):
        raise InputError(f"There is no file or folder {path}.")
    if not files:
        raise InputError(f"The folder {path} has no examples.")
    for note in left_out(others):
        warn(note)
    return files


def _holds_several(path: Path, run: RunTerms) -> bool:
    """Whether a file is a table or array of examples, and not one example as in training."""
    ending = ending_of(path.name)
    is_text = {ending, run.layout.ending} <= {".txt", ".csv", ".tsv"}
    return ending in (*ROW_FILES, ".npy", ".npz") and ending != run.layout.ending and not is_text


def _in_files(files: list[Path], options: Options, run: RunTerms) -> list[tuple[Example, Path]]:
    if not files:
        return []
    cases: list[tuple[Path, ...]] = [(x,) for x in files]
    if run.layout.modalities:
        cases = [*by_case(files, run.layout.modalities)[0].values()]
        for note in left_out(sorted(set(files).difference(*cases))):
            warn(note)
    elif len(options.path_column or ()) > 1:
        raise InputError(f"Give a table with the columns {', '.join(options.path_column or ())}.")
    rows = with_headers(Listing([Row(Example(x)) for x in cases]), options).rows
    return [(row.example, row.example.files[0]) for row in rows]


def _in_one_file(path: Path, options: Options, run: RunTerms) -> list[tuple[Example, Path]]:
    ending = ending_of(path.name)
    if ending in (".npy", ".npz"):
        try:
            array = np.load(path, mmap_mode="r") if ending == ".npy" else unlabelled_array(path)
            examples = _in_array(array, run, "either", "It")
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{path}: {error}") from None
    elif run.read_signals and ending in (".csv", ".tsv", ".txt"):
        examples = examples_in(run.read_signals(path))
    else:
        examples = [row.example for row in with_headers(_unlabelled(path, options), options).rows]
    return [(x, x.files[0] if x.files else path) for x in examples]


def _unlabelled(path: Path, options: Options) -> Listing:
    """A table's rows, with the run's own columns as far as it has them."""
    read = ROW_FILES[ending_of(path.name)]
    options = dataclasses.replace(options, label_pattern=None)
    # A number means a column only in a table that is as wide as the training table.
    if all(name.isdecimal() for name in options.label_column or ()):
        options = dataclasses.replace(options, label_column=None)
    for name in ("split_column", "group_column", "label_column", "path_column", "axes"):
        try:
            return read(path, options, needs_labels=False)
        except ColumnError:
            options = dataclasses.replace(options, **{name: None})  # type: ignore[arg-type]
    return read(path, options, needs_labels=False)


def _in_array(array: Any, run: RunTerms, count: str, name: str) -> list[Example]:
    array = as_shown(array) if isinstance(array, Image.Image) else np.asanyarray(array)
    axes = axes_for_run(array.shape, run.preprocessing, count)
    array = arranged(array, axes, name)
    return examples_in(array if "n" in axes else array[None])
