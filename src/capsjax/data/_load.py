"""Tells what kind of data a user named, and loads it."""

import dataclasses
import os
from collections.abc import Container, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from capsjax._errors import InputError, check_count, per_axis
from capsjax.data._assemble import KINDS, assemble
from capsjax.data._axes import checked_axes
from capsjax.data._dataset import Dataset, about, with_about
from capsjax.data._found import Found, Options
from capsjax.data._groups import check_pattern, with_groups
from capsjax.data._mask_values import as_mask_value
from capsjax.data._pages import are_stacks, with_pages
from capsjax.data._preprocessing import MAX_LENGTH, Preprocessing
from capsjax.data._source import NAMES, Source
from capsjax.data._sources import _generated, _smallnorb
from capsjax.data._sources._arrays import read_objects
from capsjax.data._sources._builtin import read_published, read_sample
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
    path_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
    split_column: str | None = None,
    group_column: str | None = None,
    pixel_range: Sequence[float] | None = None,
    validation_share: float | None = None,
    test_share: float | None = None,
    group_pattern: str | None = None,
    ignore_label: int | str | None = None,
    background: int | str | None = None,
    unmasked: str | None = None,
    crop_size: int | None = None,
    axes: str | None = None,
    scale_each: bool | None = None,
    task: str | None = None,
) -> Dataset:
    """Load labelled images, check every one, and hold out the splits that are missing.

    Args:
        data: A name (`sample`, `mnist`, `fashion_mnist`, `smallnorb`, `multimnist`,
            `affine_mnist`, `tfds:NAME`); the path of a folder, or of a CSV, TSV, `.npz` or `.zip`
            file; `(images, labels)`; a source of `(image, label)` with `__len__` and `__getitem__`;
            or a dictionary of the last two with the keys `train`, `val` and `test`.
        data_dir: A folder with a named set's files, in place of downloading them.
        image_size: One side, or the height and width. By default the commonest size, which is
            scaled down to a longer side of 48 if it exceeds 64; with masks, to at most 256.
        class_names: Names for the numbered labels of arrays or a source.
        seed: The seed of a generated set. Held-out splits do not depend on it.
        masks: For segmentation: a folder or glob pattern, if `data` is one too, or an array.
        path_column: A table's column of images. Name a column by its heading or its number from 1.
        label_column: Its column of labels, or its 0/1 columns, one for each class. For folders,
            the level that names the classes, 1 or 2.
        split_column: Its column of splits; `"none"` to use none.
        group_column: Its column of patients or other groups, each of which stays in one split.
        pixel_range: The values of black and white; by default chosen from the training images.
        validation_share: The share to hold out for validation; by default 0.1, up to 5,000 images.
            With 0 there is no validation split, and a run keeps its last weights.
        test_share: The same for testing; 0 for no test split.
        group_pattern: A regular expression on each file's path, such as `r"(patient\\d+)"`. Files
            whose first group is the same stay in one split.
        ignore_label: The masks' value for pixels that count for nothing: a number, a colour such
            as `"#ffffff"`, or `"none"`. By default 255, if the other values are class ids.
        background: The value that the mean figures leave out, or `"none"`; by default the lowest.
        unmasked: For an image without a mask: `"skip"` it, or take it as all `"background"`.
        crop_size: Keep the images' own resolution, and train on crops of this side. By default
            that is done, with 256, where shrinking the masks would lose detail. Signals and
            volumes without masks are cut to it.
        axes: An array's axes, such as `"ncl"` or `"ndhw"`: n examples, c channels, l length, and
            d, h, w. For TIFF stacks, `"ndhw"` reads volumes and `"nhw"` slices.
        scale_each: Whether each example is scaled by its own statistics. By default it is for
            signals to classify and for scans, except CT.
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
        label_column=label_column,
        split_column=split_column,
        group_column=group_column,
        pixel_range=pixel_range,
        validation_share=validation_share,
        test_share=test_share,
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


def make_options(**given: Any) -> Options:
    """Check `load`'s options before anything is read, and give each its one form."""
    given = {name: value for name, value in given.items() if value is not None}
    if "image_size" in given:
        size = given["image_size"]
        is_one_side = isinstance(size, list | tuple) and len(size) == 1
        given["image_size"] = per_axis("image_size", size[0] if is_one_side else size, 2)
        Preprocessing(size=given["image_size"], channels=1)
    for name in given.keys() & {"path_column", "split_column", "group_column"}:
        given[name] = str(given[name])
    if (names := given.get("label_column")) is not None:
        given["label_column"] = tuple(
            map(str, names if isinstance(names, list | tuple) else [names])
        )
    if (pixels := given.get("pixel_range")) is not None:
        values = list(pixels) if hasattr(pixels, "__len__") else []
        is_pair = len(values) == 2 and all(
            isinstance(x, Real) and abs(float(x)) < 1e30 for x in values
        )
        if not is_pair or not float(values[0]) < float(values[1]):
            raise InputError(
                "pixel_range must be two numbers, black and then a higher white, but is "
                f"{pixels!r}."
            )
        given["pixel_range"] = tuple(map(float, values))
    for name in given.keys() & {"ignore_label", "background"}:
        given[name] = as_mask_value(name, given[name])
    if given.get("unmasked") not in (None, "skip", "background"):
        raise InputError(f"unmasked must be skip or background, but is {given['unmasked']!r}.")
    if "crop_size" in given:
        check_count("crop_size", given["crop_size"], 16, MAX_LENGTH)
    if "axes" in given:
        given["axes"] = checked_axes(given["axes"])
    if not isinstance(given.get("scale_each", False), bool):
        raise InputError(f"scale_each must be true or false, but is {given['scale_each']!r}.")
    if given.get("scale_each") and "pixel_range" in given:
        raise InputError("Give scale_each or pixel_range, not both.")
    if given.get("task") not in (None, *KINDS):
        raise InputError(f"task must be one of {', '.join(KINDS)}, but is {given['task']!r}.")
    if "group_pattern" in given:
        check_pattern(given["group_pattern"])
    for pair in (("crop_size", "image_size"), ("group_pattern", "group_column")):
        if given.keys() >= set(pair):
            raise InputError(f"Give {' or '.join(pair)}, not both.")
    shares = [given.get(name, 0.1) for name in ("validation_share", "test_share")]
    are_numbers = all(isinstance(x, Real) for x in shares)
    if not (are_numbers and min(shares) >= 0 and 0 < sum(shares) < 1):
        raise InputError(
            "validation_share and test_share must be 0 or more, and their sum above 0 and below 1, "
            f"but they are {shares[0]!r} and {shares[1]!r}."
        )
    return Options(**given)


def load_with(source: Source, options: Options) -> Dataset:
    """`load`, with its options checked."""
    if not source.is_generated:
        return as_loaded(assemble(find(source, options), options), source, options)
    if options.fold or source.masks is not None:
        raise InputError(f"{source.data} is generated, so it has no folds and takes no masks.")
    if options.axes or options.scale_each or options.crop_size or options.task == "regression":
        raise InputError(f"{source.data} is generated: it takes no axes, scaling, crops or task.")
    name, _, base = source.data.partition(":")
    plain = dataclasses.replace(options, image_size=None, like=None)
    digits = assemble(find(dataclasses.replace(source, data=base or "mnist"), plain), plain)
    dataset = _GENERATORS[name](digits, source.seed)
    if size := options.like.size if options.like else options.image_size:
        resized = dataclasses.replace(dataset.preprocessing, size=(size[0], size[1]))
        dataset = _generated.resized(dataset, resized)
    return as_loaded(dataset, source, options)


def refuse_idle_shares(dataset: Dataset, given: Container[str]) -> None:
    """Refuse the share of a split that the data has of its own."""
    for name in ("validation", "test"):
        if f"{name}_share" in given and name in about(dataset).sizes:
            raise InputError(f"The data has its own {name} split. Leave out {name}_share.")


def as_loaded(dataset: Dataset, source: Source, options: Options) -> Dataset:
    """Note where a data set came from."""
    return with_about(dataset, source=source, options=options)


def find(source: Source, options: Options) -> Found:
    """List the examples of anything but a generated set."""
    found = _read(source, options)
    for name in ("ignore_label", "background"):
        if getattr(options, name) is not None and not found.has_masks:
            raise InputError(f"{name} is for data with masks. Leave it out, or add --masks.")
    if options.unmasked and options.like is None and not (source.is_path and found.has_masks):
        raise InputError("unmasked is for masks that are files. Leave it out.")
    found = with_groups(found, source, options)
    is_paged = all(are_stacks(x.images, options.axes) for x in found.splits.values())
    return with_pages(found) if is_paged else found


def _read(source: Source, options: Options) -> Found:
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
    if not source.is_path or masks is not None:
        refuse_columns(data if isinstance(data, str | os.PathLike) else "The data", options)
    if not isinstance(data, str | os.PathLike):
        return read_objects(data, source.class_names, options, masks)
    if source.class_names is not None:
        raise InputError("class_names is for arrays and sources; files carry their own names.")
    if masks is not None:
        return read_pairs(data, masks, options.unmasked)
    if isinstance(data, str) and source.is_named:
        if data.startswith("tfds:"):
            return read_tfds(data.removeprefix("tfds:"), folder)
        if folder is not None and not folder.is_dir():
            raise InputError(f"--data-dir {folder} is not a folder.")
        if data in _smallnorb.NAMES:
            return _smallnorb.read_smallnorb(data.partition(":")[2], folder)
        return read_sample() if data == "sample" else read_published(data, folder)

    path = Path(data).expanduser()
    if not path.exists() or data == "":
        raise InputError(
            f"There is no file or folder {os.fspath(data)!r}, and it is none of the named sets: "
            f"{', '.join(NAMES)}, tfds:NAME."
        )
    return read_path(path, options)
