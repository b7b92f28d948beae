"""Arrays and random-access sources, in memory or in an .npz file."""

import dataclasses
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from capsjax._errors import InputError
from capsjax._text import listed
from capsjax.data._axes import require_pictures
from capsjax.data._found import Examples, Found, Options, split_name, words_of
from capsjax.data._labels import class_name, labels_from_array, rename
from capsjax.data._pixels import as_image_stack

_ROLES = {
    **dict.fromkeys(("images", "image", "imgs", "x", "data", "signals", "volumes"), "images"),
    **dict.fromkeys(("labels", "label", "y", "targets", "target", "masks"), "labels"),
}


@dataclasses.dataclass(frozen=True)
class _Field:
    """The images or the labels of a source of `(image, label)` pairs or of dictionaries."""

    source: Any
    name: str

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Any:
        item = self.source[index]
        if isinstance(item, Mapping) and self.name in item:
            return item[self.name]
        if isinstance(item, tuple | list) and len(item) == 2:
            return item[("image", "label").index(self.name)]
        raise InputError(
            f'Example {index} must be (image, label) or have the keys "image" and "label".'
        )


def read_objects(
    data: Any,
    class_names: Sequence[str] | None = None,
    options: Options | None = None,
    masks: Any = None,
) -> Found:
    """Read `(images, labels)`, a source of examples, or a dictionary of either by split."""
    splits = {}
    widths = set()
    notes = list[str]()
    options = options or Options()
    data = data if masks is None else (data, masks)
    for word, part in (data if isinstance(data, Mapping) else {"train": data}).items():
        if (name := split_name(str(word))) is None or name in splits:
            raise InputError(f"The splits must be train, val and test, but one is {word!r}.")
        splits[name], width = _read_examples(part, name, options, masks is not None)
        splits[name] = _as_pictures(splits[name], name, options, notes)
        widths.add(width)
    notes = list(dict.fromkeys(notes))
    if options.task == "regression":
        return Found(splits, class_names and [*map(str, class_names)], notes=notes)
    if class_names is None:
        columns = widths.pop() if len(widths) == 1 else None
        numbers = [str(k) for k in range(columns)] if columns else None
        return Found(splits, numbers, notes=notes).without_unused_classes()
    if any(x.masks is not None for x in splits.values()):
        raise InputError("class_names is for labels. The classes of masks are their values.")

    names = [class_name(name, "class_names") for name in class_names]
    if len(set(names)) != len(names):
        raise InputError(f"class_names holds a name twice: {names}.")
    # All at once: a split alone may not show whether the labels count from 0 or from 1.
    renamed = iter(
        rename([label for x in splits.values() for label in x.labels], names, "The data")
    )
    return Found(
        {k: Examples(x.images, [next(renamed) for _ in x.labels]) for k, x in splits.items()},
        names,
        notes=notes,
    )


def _as_pictures(x: Examples, split: str, options: Options, notes: list[str]) -> Examples:
    """Unless their axes are named, arrays must plainly be pictures."""
    name = f"The {split} images"
    is_array = hasattr(x.images, "__array__")
    images = np.asanyarray(x.images) if is_array else x.images
    if options.axes or (options.like and options.like.is_array):
        return dataclasses.replace(x, images=images)
    if options.like is None and len(images):  # A stored run keeps its own reading.
        notes += require_pictures(images if is_array else np.asarray(images[0])[None], name)
    return dataclasses.replace(x, images=as_image_stack(images, name) if is_array else images)


def _read_examples(
    data: Any, split: str, options: Options, has_masks: bool
) -> tuple[Examples, int | None]:
    if isinstance(data, tuple) and len(data) == 2 and hasattr(data[1], "__len__"):
        images, labels = data
        if hasattr(labels, "__array__"):
            labels = np.atleast_1d(np.asarray(labels))
        are_grids = len(labels) and np.ndim(labels[0]) >= 2 and min(np.shape(labels[0])[:2]) > 1
        if are_grids or options.task == "segmentation" or (has_masks and options.axes):
            return Examples(images, (), masks=labels), None
    elif isinstance(data, np.ndarray) and data.dtype.kind in "buif":
        raise InputError(
            "The data is images without labels. Give both as a pair: (images, labels)."
        )
    elif hasattr(data, "__len__") and hasattr(data, "__getitem__"):
        images, labels = _Field(data, "image"), _Field(data, "label")
        labels = [labels[k] for k in range(len(labels))]
    else:
        raise InputError(
            "Data must be a name, a path, (images, labels), a source with __len__ and "
            f"__getitem__, or a dictionary of splits; it is a {type(data).__name__}."
        )
    if options.task == "regression":
        return Examples(images, [tuple(map(str, np.ravel(x).tolist())) for x in labels]), None
    names, width = labels_from_array(labels, f"The {split} labels")
    return Examples(images, names), width


def read_npz(path: Path, options: Options | None = None) -> Found:
    """Read arrays named like `images` and `labels`, `x_train` or `test_labels`."""
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is corrupt, or is not an .npz file.")
    parts: dict[str, dict[str, np.ndarray]] = {}
    with np.load(path, allow_pickle=False) as archive:

        def read(key: str) -> np.ndarray:
            try:
                return np.asarray(archive[key])
            except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
                if "allow_pickle" in str(error):
                    raise InputError(
                        f"{path}: {key!r} holds Python objects, which are never unpickled. "
                        "Save it as an array of numbers or strings."
                    ) from None
                raise InputError(f"{path}: {key!r} is corrupt ({error}).") from None

        keys = sorted(archive, key=lambda key: "masks" in key.lower())
        unused = []
        for key in keys:
            words = words_of({"arr_0": "x", "arr_1": "y"}.get(key, key))
            roles = [_ROLES[word] for word in words if word in _ROLES]
            splits = [name for word in words if (name := split_name(word))]
            is_known = (
                len(roles) == 1
                and len(words) == 1 + len(splits)
                and (key in ("arr_0", "arr_1") or not re.search(r"\d", key))
            )
            if key == "class_names":
                continue
            if not is_known:
                unused.append(key)
            elif roles[0] in (part := parts.setdefault(splits[0] if splits else "train", {})):
                if "masks" not in words:
                    raise InputError(
                        f"{path} holds {keys}: {key!r} has the role of another array. Keep one."
                    )
                unused.append(key)
            else:
                part[roles[0]] = read(key)
        names = read("class_names").tolist() if "class_names" in keys else None
    notes = [f"Left out the arrays {listed(unused)}, whose names say no role."] if unused else []
    if len(parts) > 1 and list(parts.get("test", ())) == ["images"]:
        del parts["test"]
        notes.append("Left out the test images, which have no labels.")
    if not parts or any(len(part) != 2 for part in parts.values()):
        raise InputError(
            f"{path} holds {keys}, but needs 'images' and 'labels', or such pairs as "
            "'train_images' and 'train_labels' or 'x_test' and 'y_test'."
        )
    return read_objects(
        {k: (x["images"], x["labels"]) for k, x in parts.items()}, names, options
    ).noting(*notes)
