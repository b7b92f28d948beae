"""Arrays and random-access sources."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from capsjax._errors import InputError
from capsjax.data._axes import arranged, axes_for_run, conventional_axes
from capsjax.data._listing import Example, Label, Listing, Row, split_name
from capsjax.data._options import Options
from capsjax.data._readers import Header, check_size
from capsjax.data._readers._pictures import as_shown


@dataclasses.dataclass(frozen=True)
class Lazy:
    """Items that are made when they are asked for. `shapes` are theirs, if those are known."""

    count: int
    item: Callable[[int], Any]
    shapes: Sequence[tuple[int, ...]] = ()

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.item(index)


def examples_in(items: Any, axes: str | None = None, name: str = "The examples") -> list[Example]:
    """The examples of an array or of a sequence. With no `axes`, they are `[*grid, channels]`."""
    if hasattr(items, "__array__"):
        array = items if axes is None else arranged(items, axes, name)
        check_size(array.shape[1:], name)
        headers = (Header(array.shape[1:]),)
        return [Example((), array, k, headers) for k in range(len(array))]

    def as_example(item: Any, k: int) -> np.ndarray:
        return item if axes is None else arranged(item, axes.replace("n", ""), f"{name}[{k}]")

    shapes = getattr(items, "shapes", None) or [np.shape(items[k]) for k in range(len(items))]
    source = Lazy(len(shapes), lambda k: as_example(items[k], k))
    first = {shape: k for k, shape in reversed([*enumerate(shapes)])}
    own = {x: (Header(as_example(np.broadcast_to(0, x), k).shape),) for x, k in first.items()}
    return [Example((), source, k, own[shape]) for k, shape in enumerate(shapes)]


def labelled(
    examples: Sequence[Example], labels: Sequence[Label | None], splits: Sequence[str]
) -> Listing:
    """The rows of those examples that have a target."""
    fields = zip(examples, labels, splits, strict=True)
    rows = [Row(example, label, split) for example, label, split in fields if label is not None]
    lacking = len(examples) - len(rows)
    return Listing(
        rows, notes=[f"Left out {lacking:,} examples with no target."] if lacking else []
    )


def read_objects(
    data: Any, options: Options, class_names: Sequence[str] | None = None, masks: Any = None
) -> Listing:
    """Read `(images, labels)`, a source of examples, or a dictionary of either by split."""
    data = data if masks is None else (data, masks)
    parts = {}
    for word, part in (data if isinstance(data, Mapping) else {"train": data}).items():
        if (split := split_name(str(word))) is None or split in parts:
            raise InputError(f"The splits must be train, val and test, but one is {word!r}.")
        parts[split] = _pair(part)
    if not parts:
        raise InputError("The data is an empty dictionary.")
    _, first_targets = next(iter(parts.values()))
    are_masks = masks is not None or options.kind.are_masks or _are_grids(first_targets)
    examples, splits, mask_examples = [], [], []
    for split, (images, targets) in parts.items():
        name = f"The {split} examples"
        if not len(images) or not len(targets):
            raise InputError(f"The {split} split is empty.")
        axes = _axes_of(images, np.shape(targets[0]) if are_masks else None, options, name)
        own = examples_in(_without_modes(images), axes, name)
        if are_masks:
            targets = examples_in(targets, axes, f"The {split} masks")
            mask_examples += targets
        if len(own) != len(targets):
            raise InputError(
                f"The {split} split has {len(own)} examples and {len(targets)} "
                f"{'masks' if are_masks else 'labels'}; it needs as many of each. The n of "
                "--axes says which axis counts the examples."
            )
        examples += own
        splits += [split] * len(own)
    if are_masks and class_names is not None:
        raise InputError("class_names is for labels. The classes of masks are their values.")
    if are_masks:
        fields = zip(examples, splits, mask_examples, strict=True)
        listing = Listing([Row(x, split=split, mask=mask) for x, split, mask in fields])
    else:
        labels, names = options.kind.from_arrays([x for _, x in parts.values()], class_names)
        listing = labelled(examples, labels, splits).replace(class_names=names)
    listing = listing.replace(assumed={"axes": axes})
    return listing.without_unused_classes() if class_names is None else listing


def _pair(data: Any) -> tuple[Any, Any]:
    """The examples and the targets of one split."""
    if isinstance(data, tuple) and len(data) == 2 and hasattr(data[1], "__len__"):
        images, targets = (np.asanyarray(x) if hasattr(x, "__array__") else x for x in data)
        return images, np.atleast_1d(targets) if isinstance(targets, np.ndarray) else targets
    if isinstance(data, np.ndarray) and data.dtype.kind in "buif":
        raise InputError(
            "The data is images without labels. Give both as a pair: (images, labels)."
        )
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise InputError(
            "Data must be a name, a path, (images, labels), a source with __len__ and "
            f"__getitem__, or a dictionary of splits; it is a {type(data).__name__}."
        )

    def fields(index: int) -> Sequence[Any]:
        item = data[index]
        if isinstance(item, Mapping) and item.keys() >= {"image", "label"}:
            return item["image"], item["label"]
        if isinstance(item, tuple | list) and len(item) == 2:
            return item
        raise InputError(
            f'Example {index} must be (image, label) or have the keys "image" and "label".'
        )

    seen = [(np.shape(image), label) for image, label in map(fields, range(len(data)))]
    return Lazy(len(seen), lambda k: fields(k)[0], [x for x, _ in seen]), [x for _, x in seen]


def _without_modes(images: Any) -> Any:
    """Pillow's images as their pixels, since one may have a palette or an opacity."""
    if not isinstance(images[0], Image.Image):
        return images
    return Lazy(len(images), lambda k: as_shown(images[k]))


def _are_grids(targets: Any) -> bool:
    return len(targets) > 0 and np.ndim(targets[0]) >= 2 and min(np.shape(targets[0])[:2]) > 1


def _axes_of(images: Any, mask: tuple[int, ...] | None, options: Options, name: str) -> str:
    is_array = hasattr(images, "__array__")
    shape = images.shape if is_array else (len(images), *np.shape(images[0]))
    if not is_array and isinstance(images[0], Image.Image) and options.axes in (None, "nhw"):
        return "nhw"
    if options.run:
        return axes_for_run(shape, options.run.preprocessing, "several")
    if options.axes:
        return options.axes
    # A signal's mask has no channels, so only a picture has one of its own two sides.
    if len(shape) == 3 and mask is not None and mask[:2] == shape[1:]:
        return "nhw"
    return conventional_axes(shape[1:], name)
