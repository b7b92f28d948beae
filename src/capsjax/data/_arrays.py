"""Arrays and random-access sources, in memory or in an .npz file."""

import dataclasses
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from capsjax.data._dataset import Examples, Found, split_name
from capsjax.data._labels import class_name, labels_from_array, rename
from capsjax.data._pixels import as_image_stack

_ROLES = {
    **dict.fromkeys(("images", "image", "imgs", "x", "data"), "images"),
    **dict.fromkeys(("labels", "label", "y", "targets", "target"), "labels"),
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
        raise ValueError(
            f'Example {index} must be (image, label) or have the keys "image" and "label".'
        )


def read_objects(data: Any, class_names: Sequence[str] | None = None) -> Found:
    """Read `(images, labels)`, a source of examples, or a dictionary of either by split."""
    splits, widths = {}, set()
    for word, part in (data if isinstance(data, Mapping) else {"train": data}).items():
        if (name := split_name(str(word))) is None or name in splits:
            raise ValueError(f"The splits must be train, val and test, but one is {word!r}.")
        splits[name], width = _read_examples(part, name)
        widths.add(width)
    if class_names is None:
        columns = widths.pop() if len(widths) == 1 else None
        return Found(splits, (columns and [str(k) for k in range(columns)]) or None)

    names = [class_name(name, "class_names") for name in class_names]
    if len(set(names)) != len(names):
        raise ValueError(f"class_names holds a name twice: {names}.")
    # All at once: a split alone may not show whether the labels count from 0 or from 1.
    renamed = iter(
        rename([label for x in splits.values() for label in x.labels], names, "The data")
    )
    return Found(
        {k: Examples(x.images, [next(renamed) for _ in x.labels]) for k, x in splits.items()}, names
    )


def as_images(images: Any, name: str) -> Any:
    """An array as an image stack; a list or another source as it is."""
    return as_image_stack(images, name) if hasattr(images, "__array__") else images


def _read_examples(data: Any, split: str) -> tuple[Examples, int | None]:
    if isinstance(data, tuple) and len(data) == 2 and hasattr(data[1], "__len__"):
        images, labels = as_images(data[0], f"The {split} images"), data[1]
        if hasattr(labels, "__array__"):
            labels = np.atleast_1d(np.asarray(labels))
    elif hasattr(data, "__len__") and hasattr(data, "__getitem__"):
        images, labels = _Field(data, "image"), _Field(data, "label")
        labels = [labels[k] for k in range(len(labels))]
    else:
        raise ValueError(
            "Data must be a name, a path, (images, labels), a source with __len__ and "
            f"__getitem__, or a dictionary of splits; it is a {type(data).__name__}."
        )
    names, width = labels_from_array(labels, f"The {split} labels")
    return Examples(images, names), width


def read_npz(path: Path) -> Found:
    """Read arrays named like `images` and `labels`, `x_train` or `test_labels`."""
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is corrupt, or is not an .npz file.")
    parts: dict[str, dict[str, np.ndarray]] = {}
    with np.load(path, allow_pickle=False) as archive:

        def read(key: str) -> np.ndarray:
            try:
                return np.asarray(archive[key])
            except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
                if "allow_pickle" in str(error):
                    raise ValueError(
                        f"{path}: {key!r} holds Python objects, which are never unpickled. "
                        "Save it as an array of numbers or strings."
                    ) from None
                raise ValueError(f"{path}: {key!r} is corrupt ({error}).") from None

        keys = list(archive)
        for key in keys:
            words = re.split(r"[_\- ]", {"arr_0": "x", "arr_1": "y"}.get(key, key).lower())
            roles = [_ROLES[word] for word in words if word in _ROLES]
            splits = [name for word in words if (name := split_name(word))]
            if len(roles) == 1 and len(words) == 1 + len(splits):
                parts.setdefault(splits[0] if splits else "train", {})[roles[0]] = read(key)
        names = read("class_names").tolist() if "class_names" in keys else None
    if not parts or any(len(part) != 2 for part in parts.values()):
        raise ValueError(
            f"{path} holds {keys}, but needs 'images' and 'labels', or such pairs as "
            "'train_images' and 'train_labels' or 'x_test' and 'y_test'."
        )
    return read_objects({k: (x["images"], x["labels"]) for k, x in parts.items()}, names)
