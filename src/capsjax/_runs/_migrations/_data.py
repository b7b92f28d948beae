"""The data of a run of formats 1 to 5, read and split as it was then.

Formats 1 to 3 have no manifest but a fingerprint, so each reading that they had is tried in turn.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from capsjax._errors import InputError
from capsjax._runs._migrations._readers import signal_readings, stand_ins
from capsjax._spec import RunSpec
from capsjax.data import Dataset
from capsjax.data._annotate import with_headers
from capsjax.data._assemble import gather
from capsjax.data._dataset import with_metadata
from capsjax.data._labels import class_name
from capsjax.data._listing import Example, Listing, Row, split_name
from capsjax.data._load import find, load_with
from capsjax.data._loader import number_type_of
from capsjax.data._manifest import ChangedError, Manifest, placed
from capsjax.data._options import Options, RunTerms
from capsjax.data._preprocessing import without_padding
from capsjax.data._source import Source
from capsjax.data._sources._archives import root_of
from capsjax.data._sources._arrays import examples_in
from capsjax.data._sources._files import find_examples, subfolders
from capsjax.data._survey import digest_of

_MOST_COLUMNS = 8
_TABLES = (".csv", ".tsv", ".txt")


def with_legacy_readers(terms: RunTerms, spec: RunSpec, version: int) -> RunTerms:
    """A run's terms, with the readers of its release."""

    def read_signals(path: Path) -> list[np.ndarray]:
        return _signals(signal_readings(path, spec)[0])

    return dataclasses.replace(
        terms,
        stand_ins=stand_ins(version),
        read_signals=read_signals if len(spec.preprocessing.size) == 1 else None,
    )


def _signals(rows: np.ndarray) -> list[np.ndarray]:
    return [without_padding(np.ascontiguousarray(row[:, None])) for row in rows]


def reopen_legacy_dataset(
    manifest: Manifest, spec: RunSpec, source: Source, options: Options, splits: Sequence[str]
) -> Dataset:
    """Some splits of a run that has a manifest."""
    is_table = source.is_path and not str(source.data).lower().endswith(".npz")
    if is_table and len(spec.preprocessing.size) == 1 and not spec.preprocessing.sample_rate:
        return manifest.checked(_listed_signals(manifest, spec, source, splits), source, options)
    names = spec.targets.names
    try:
        return manifest.reopen(source, options, splits)
    except ChangedError:
        if source.is_named or not all(map(str.isdecimal, names)):
            raise
    # A label that was also one of `class_names` was that name, and not an index into them.
    listing = manifest.picked_from(find(source, options), splits)
    ids = {name: str(k) for k, name in enumerate(names)}
    rows = [row._replace(label=tuple(ids.get(x, x) for x in row.label)) for row in listing.rows]
    return manifest.checked(listing.replace(rows=rows), source, options)


def _listed_signals(
    manifest: Manifest, spec: RunSpec, source: Source, splits: Sequence[str]
) -> Listing:
    """Find each listed signal by its digest, under any reading of any of the tables."""
    path = Path(source.data).expanduser()
    files = [path] if path.suffix.lower() in _TABLES else root_of(path).rglob("*")
    signals: dict[str, np.ndarray] = {}
    for table in (x for x in files if x.suffix.lower() in _TABLES):
        with contextlib.suppress(InputError):
            for reading in signal_readings(table, spec):
                signals |= {digest_of(x.data): x for x in _signals(reading)}
    entries = manifest.entries(splits)
    if not manifest.lists(source) or any(x.identity not in signals for _, x in entries):
        raise ChangedError("its table has changed")
    examples = examples_in([signals[entry.identity] for _, entry in entries])
    pairs = zip(examples, entries, strict=True)
    return Listing([placed(Row(x, entry.target), name, entry) for x, (name, entry) in pairs])


def read_legacy_dataset(spec: RunSpec, source: Source, options: Options) -> Dataset:
    """All the splits of a run that has no manifest, if the source is its own data."""
    if source.is_generated:
        dataset = load_with(source, options)
        if dataset.metadata.fingerprint == spec.data.fingerprint:
            return dataset
        raise ChangedError("it is another set")
    reasons = []
    for read in _readings(source, options):
        try:
            source_splits = gather(*_as_then(read(), options))
        except InputError as error:
            reasons.append(str(error).removesuffix("."))
            continue
        if source_splits.fingerprint != spec.data.fingerprint:
            reasons.append("its images or targets are others")
            continue
        candidates = source_splits.candidates(options)
        count = len(candidates.strata)
        candidates = candidates._replace(
            strata=np.zeros(count, int) if spec.targets.are_masks else candidates.strata,
            groups=range(count) if candidates.in_order else candidates.groups,
            copies=range(count) if spec.data.migrated_from in (1, 2) else candidates.copies,
            in_order=False,
        )
        dataset = with_metadata(source_splits.divided(candidates, options), source=source)
        return dataclasses.replace(dataset, preprocessing=spec.preprocessing)
    raise ChangedError(reasons[0])


def _as_then(listing: Listing, options: Options) -> tuple[Listing, Options]:
    """An image had only its first mask, and no fold. With no range, arrays shared one scale."""
    rows = []
    for row in listing.rows:
        mask = row.mask and row.mask._replace(
            files=row.mask.files[:1], headers=row.mask.headers[:1]
        )
        rows.append(row._replace(mask=mask, fold=None))
    run, array = options.run, rows[0].example.array
    if run and run.preprocessing.pixel_range is None and isinstance(array, np.ndarray):
        peak = array.max()
        white = 1.0 if peak <= 1.001 else 255.0 if peak <= 255.5 else 65535.0
        recipe = dataclasses.replace(
            run.preprocessing, pixel_range=(0, white), pixel_type=number_type_of(array.dtype)
        )
        options = dataclasses.replace(options, run=dataclasses.replace(run, preprocessing=recipe))
    return listing.replace(rows=rows), options


def _readings(source: Source, options: Options) -> Iterator[Callable[[], Listing]]:
    """The ways in which an old run may have listed its data, starting with today's."""
    if options.group_column is None:  # No release found groups by itself without a manifest.
        options = dataclasses.replace(options, group_pattern="none")
    yield lambda: find(source, options)
    if not source.is_path or source.masks is not None:
        return
    path = Path(source.data).expanduser()
    if path.is_dir():
        for folders in _class_folders(path):
            yield functools.partial(_plain_folders, folders, options)
        every_file = dataclasses.replace(source, data=path / "**" / "*")  # Twins were not refused.
        yield lambda: find(every_file, options)
    elif path.suffix.lower() == ".npz":  # Arrays with "eval" in their names were left out.
        yield lambda: Listing([x for x in find(source, options).rows if x.split != "validation"])
    else:
        for number, split in itertools.product(range(1, _MOST_COLUMNS + 1), (None, "none")):
            changed = dataclasses.replace(options, path_column=(str(number),), split_column=split)
            yield functools.partial(find, source, changed)


def _class_folders(root: Path) -> Iterator[dict[str, Path]]:
    """The folders that may have held the classes of each split."""
    folders = subfolders(root)
    if len(folders) == 1 and folders[0].resolve() != root.resolve():
        yield from _class_folders(folders[0])
    yield {split: x for x in folders if (split := split_name(x.name))}
    yield {"train": root}


def _plain_folders(folders: dict[str, Path], options: Options) -> Listing:
    rows = [
        Row(Example((path,)), (class_name(x.name, str(x)),), split)
        for split, folder in folders.items()
        for x in subfolders(folder)
        if x.name.lower() not in ("thumbs", "thumbnails")
        for path in find_examples(x)[0]
    ]
    if not any(row.split == "train" for row in rows):
        raise InputError("it has no classes")
    return with_headers(Listing(rows), options)
