"""Tells what kind of data a user named, and loads it."""

import dataclasses
import glob
import os
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from capsjax._errors import InputError, check_count
from capsjax.data._annotate import with_headers, with_labels_from_paths
from capsjax.data._assemble import assemble
from capsjax.data._dataset import Dataset, with_metadata
from capsjax.data._groups import with_groups
from capsjax.data._listing import Listing
from capsjax.data._options import Options, make_options
from capsjax.data._source import NAMES, Source
from capsjax.data._sources import _generated, _smallnorb
from capsjax.data._sources._archives import removed_if_refused, root_of
from capsjax.data._sources._arrays import read_objects
from capsjax.data._sources._builtin import read_published, read_sample
from capsjax.data._sources._folders import read_folder
from capsjax.data._sources._pairs import read_pairs
from capsjax.data._sources._paths import read_path, refuse_columns
from capsjax.data._sources._tfds import read_tfds

_GENERATORS = {"multimnist": _generated.multimnist, "affine_mnist": _generated.affine_mnist}


def load(
    data: Any = "sample",
    *,
    data_dir: str | os.PathLike[str] | None = None,
    image_size: int | Sequence[int] | None = None,
    class_names: Sequence[str] | None = None,
    seed: int = 0,
    masks: Any = None,
    path_column: str | Sequence[str] | None = None,
    example_column: str | Sequence[str] | None = None,
    label_column: str | Sequence[str] | None = None,
    label_pattern: str | None = None,
    split_column: str | None = None,
    group_column: str | None = None,
    pixel_range: Sequence[float] | None = None,
    validation_share: float | None = None,
    test_share: float | None = None,
    holdout: str | None = None,
    group_pattern: str | None = None,
    ignore_label: int | str | None = None,
    background: int | str | None = None,
    unmasked: str | None = None,
    crop_size: int | None = None,
    axes: str | None = None,
    scale_each: bool | None = None,
    task: str | None = None,
) -> Dataset:
    """Load labelled examples, check every one, and hold out the splits that are missing.

    Args:
        data: A name (`sample`, `mnist`, `fashion_mnist`, `smallnorb`, `multimnist`,
            `affine_mnist`, `tfds:NAME`); a folder, or a pattern of its files; a CSV, TSV, `.ts`,
            `.arff`, `.npz`, `.mat` or `.zip` file; `(images, labels)`; a source of `(image, label)`
            with `__len__` and `__getitem__`; or a dictionary of the last two with the keys `train`,
            `val` and `test`.
        data_dir: A folder with a named set's files, in place of downloading them.
        image_size: One side, or the height and width. By default the commonest size, which is
            scaled down to a longer side of 48 if it exceeds 64; with masks, to at most 256.
        class_names: Names for the numbered labels of arrays or a source.
        seed: The seed of a generated set. Held-out splits do not depend on it.
        masks: For segmentation: a folder or glob pattern, if `data` is one too, or an array.
        path_column: A table's column of files, or several whose files are one example's channels.
            Name a column by its heading or its number from 1.
        example_column: Its column, or columns, that the rows of one signal share. `axes` says
            whether a row is an instant, `"nlc"`, or a channel, `"ncl"`.
        label_column: Its column of labels, or its 0/1 columns, one for each class. For folders,
            the level that names the classes, 1 or 2. For masks in `.mat` files, their variable.
        label_pattern: A regular expression on each file's path, whose first group is its class or
            its number. With masks, it finds the class of each mask's file.
        split_column: Its column of splits or folds; `"none"` to use none.
        group_column: Its column, or a file's array, of patients or other groups, each of which
            stays in one split; `"none"` for no groups. By default, those that the data shows.
        pixel_range: The values of black and white; by default chosen from the training images.
        validation_share: The share to hold out for validation; by default 0.1, up to 5,000 images.
            With 0 there is no validation split, and a run keeps its last weights.
        test_share: The same for testing; 0 for no test split.
        holdout: `"runs"` holds out runs of neighbours, and drops the training copies of held-out
            examples. `"random"`, the named sets' default, scatters them and drops nothing.
        group_pattern: A regular expression on each file's path, such as `r"(patient\\d+)"`. Files
            whose first group is the same stay in one split.
        ignore_label: The masks' value for pixels that count for nothing: a number, a colour such
            as `"#ffffff"`, or `"none"`. By default 255, if the other values are class ids.
        background: The value that the mean figures leave out, or `"none"`. By default the lowest
            if it has most of the pixels, and none if no value has.
        unmasked: For an image without a mask: `"skip"` it, or take it as all `"background"`.
        crop_size: Keep the images' own resolution, and train on crops of this side. By default
            that is done, with 256, where shrinking the masks would lose detail. Without masks,
            it is the length of a signal's windows, or the side that volumes are cut to.
        axes: An array's axes, such as `"ncl"` or `"ndhw"`: n examples, c channels, l length, p
            points, and d, h, w. For TIFF stacks, `"ndhw"` reads volumes and `"nhw"` slices.
        scale_each: Whether each example is scaled by its own statistics. By default it is only
            for MRI slices, and for volumes to segment whose peaks differ fourfold.
        task: `"regression"` takes the labels as numbers.

    Raises:
        ValueError: The data cannot be used; the message names the file or example.

    Examples:
        >>> digits = load()
        >>> digits
        Dataset(10 classes, 28x28x1, train=9,001, validation=999, test=2,000)
        >>> digits.test.images([0, 1]).shape
        (2, 28, 28, 1)
    """
    check_count("seed", seed, 0, 2**32 - 1)
    options = make_options(
        image_size=image_size,
        path_column=path_column,
        example_column=example_column,
        label_column=label_column,
        label_pattern=label_pattern,
        split_column=split_column,
        group_column=group_column,
        pixel_range=pixel_range,
        validation_share=validation_share,
        test_share=test_share,
        holdout=holdout,
        group_pattern=group_pattern,
        ignore_label=ignore_label,
        background=background,
        unmasked=unmasked,
        crop_size=crop_size,
        axes=axes,
        scale_each=scale_each,
        task=task,
    )
    return load_with(Source(data, data_dir, masks, class_names, seed), options)


def load_with(source: Source, options: Options) -> Dataset:
    """`load`, with its options checked."""
    if not source.is_generated:
        with removed_if_refused(source.data):
            dataset = assemble(find(source, options), options)
        return with_metadata(dataset, source=source)
    if options.fold or source.masks is not None:
        raise InputError(f"{source.data} is generated, so it has no folds and takes no masks.")
    if options.axes or options.scale_each or options.crop_size or options.kind.are_numbers:
        raise InputError(f"{source.data} is generated: it takes no axes, scaling, crops or task.")
    name, _, base = source.data.partition(":")
    plain = dataclasses.replace(options, image_size=None, run=None)
    digits = load_with(dataclasses.replace(source, data=base or "mnist"), plain)
    dataset = _GENERATORS[name](digits, source.seed)
    if size := options.run.preprocessing.size if options.run else options.image_size:
        dataset = _generated.resized(dataset, dataclasses.replace(dataset.preprocessing, size=size))
    return with_metadata(dataset, source=source, options=options)


def refuse_idle_shares(dataset: Dataset, given: Container[str]) -> None:
    """Refuse the share of a split that the data has of its own."""
    for name in ("validation", "test"):
        if f"{name}_share" in given and name in dataset.metadata.sizes:
            raise InputError(f"The data has its own {name} split. Leave out {name}_share.")


def find(source: Source, options: Options) -> Listing:
    """List the examples of anything but a generated set, with their headers."""
    listing = _list(source, options)
    for name in ("ignore_label", "background"):
        if getattr(options, name) is not None and not listing.has_masks:
            raise InputError(f"{name} is for data with masks. Leave it out, or add --masks.")
    if options.unmasked and options.run is None and not (source.is_path and listing.has_masks):
        raise InputError("unmasked is for masks that are files. Leave it out.")
    if source.is_named:
        listing = listing.replace(holdout="random")
    if options.split_column == "none":
        listing = listing.replace(rows=[row._replace(fold=None) for row in listing.rows])
    root, masks_root = roots_of(source)
    if options.label_pattern:
        listing = with_labels_from_paths(listing, masks_root, options.label_pattern)
    return with_groups(with_headers(listing, options), root, options)


def roots_of(source: Source) -> tuple[Path, Path]:
    """The folders that the paths of a source's examples, and of its masks, count from."""
    if not source.is_path:
        return Path(), Path()
    return root_of(source.data), root_of(source.masks or source.data)


def _list(source: Source, options: Options) -> Listing:
    data, masks = source.data, source.masks
    folder = None if source.data_dir is None else Path(source.data_dir).expanduser()
    if folder is not None and (not source.is_named or data == "sample"):
        raise InputError(
            "--data-dir goes with --data mnist, fashion_mnist, smallnorb, multimnist, "
            f"affine_mnist or tfds:NAME. For data of your own, use --data {folder}"
        )
    are_alike = not source.is_named and source.is_path == isinstance(masks, str | os.PathLike)
    if masks is not None and not are_alike:
        raise InputError(
            "Give the images and the masks both as folders or patterns, or both as arrays."
        )
    if not source.is_path:
        refuse_columns(data if isinstance(data, str | os.PathLike) else "The data", options)
    if not isinstance(data, str | os.PathLike):
        return read_objects(data, options, source.class_names, masks)
    if source.class_names is not None:
        raise InputError("class_names is for arrays and sources; files carry their own names.")
    if masks is not None:
        return read_pairs(data, masks, options)
    if isinstance(data, str) and source.is_named:
        if options.axes and options.run is None:
            raise InputError(f"{data} says what its axes are. Leave out --axes.")
        if data.startswith("tfds:"):
            return read_tfds(data.removeprefix("tfds:"), folder)
        if folder is not None and not folder.is_dir():
            raise InputError(f"--data-dir {folder} is not a folder.")
        if data in _smallnorb.NAMES:
            return _smallnorb.read_smallnorb(data.partition(":")[2], folder)
        return read_sample() if data == "sample" else read_published(data, folder)

    path = Path(data).expanduser()
    if not path.exists() and any(glob.iglob(str(path), recursive=True)):  # noqa: PTH207
        return read_folder(path, options)
    if not path.exists() or data == "":
        raise InputError(
            f"There is no file or folder {os.fspath(data)!r}, and it is none of the named sets: "
            f"{', '.join(NAMES)}, tfds:NAME."
        )
    return read_path(path, options)
