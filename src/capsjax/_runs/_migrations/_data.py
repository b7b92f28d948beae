"""The data of a run that has no manifest, read and split as it was then.

Such a run stores a fingerprint, so each reading that its release may have had is tried in turn.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from capsjax._errors import InputError
from capsjax._spec import RunSpec
from capsjax.data import Dataset
from capsjax.data._internal import (
    ChangedError,
    Examples,
    Found,
    ImageFiles,
    MaskFiles,
    Options,
    Source,
    about,
    as_loaded,
    assemble,
    class_name,
    find,
    find_images,
    is_thumbnails,
    load_with,
    split_name,
    subfolders,
)

_MOST_COLUMNS = 8


def read_as_then(spec: RunSpec, source: Source) -> Dataset:
    """All the splits of a source, if it is the run's own data."""
    options, reason = spec.reading, "its images or targets are others"
    try:
        if source.is_generated:
            dataset = load_with(source, options)
        else:
            dataset = assemble(_with_old_files(find(source, options)), options, spec.targets)
        if about(dataset).fingerprint == spec.data.fingerprint:
            return as_loaded(dataset, source, options)
    except InputError as error:
        reason = str(error).removesuffix(".")
    is_format_2 = spec.preprocessing.pixel_range is None
    for found in _simpler_readings(source, options) if is_format_2 and source.is_path else ():
        with contextlib.suppress(InputError):
            dataset = assemble(_with_old_files(found), options, spec.targets)
            if about(dataset).fingerprint == spec.data.fingerprint:
                return as_loaded(dataset, source, options)
    raise ChangedError(reason)


def _with_old_files(found: Found) -> Found:
    """Pillow read the TIFFs, and an image had only its first mask, and named sets had no groups."""
    splits = dict(found.splits)
    for name, x in found.splits.items():
        if found.has_own_groups:
            splits[name] = dataclasses.replace(x, groups=None)
        if isinstance(x.images, ImageFiles):
            masks = x.masks and MaskFiles([group[:1] for group in x.masks.groups], by_pillow=True)
            splits[name] = dataclasses.replace(
                x, images=ImageFiles(x.images.paths, by_pillow=True), masks=masks
            )
    return dataclasses.replace(found, splits=splits, has_own_groups=False)


def _simpler_readings(source: Source, options: Options) -> Iterator[Found]:
    """Formats 1 and 2 knew plain class folders, took a table's first images, and few splits."""
    path = Path(source.data).expanduser()
    if path.is_dir():
        yield from _plain_folders(path)
        return
    is_table = path.suffix.lower() != ".npz"
    tries = [
        dataclasses.replace(options, path_column=str(number), split_column=split)
        for number in range(1, _MOST_COLUMNS + 1)
        for split in (None, "none")
    ]
    for each in tries if is_table else [options]:
        with contextlib.suppress(InputError):
            found = find(source, each)
            # Arrays with "eval" in their names were left out.
            yield (
                found
                if is_table
                else Found({k: x for k, x in found.splits.items() if k != "validation"})
            )


def _plain_folders(root: Path) -> Iterator[Found]:
    def classes_in(folder: Path) -> Examples:
        classes = [x for x in subfolders(folder) if not is_thumbnails(x)]
        files = [(path, class_name(x.name, str(x))) for x in classes for path in find_images(x)]
        return Examples(ImageFiles([path for path, _ in files]), [(name,) for _, name in files])

    folders = subfolders(root)
    if len(folders) == 1 and folders[0].resolve() != root.resolve():
        yield from _plain_folders(folders[0])
    splits = {str(split_name(x.name)): classes_in(x) for x in folders if split_name(x.name)}
    yield Found({name: x for name, x in splits.items() if x.labels})
    yield Found({"train": classes_in(root)})
