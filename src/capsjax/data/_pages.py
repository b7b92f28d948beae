"""The pages of TIFF stacks, each as an example of its own."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from capsjax._errors import InputError
from capsjax.data._found import Examples, Found
from capsjax.data._images import ImageFiles
from capsjax.data._tiff import read_stack

_LEAST_GROUPS = 3


class Pages:
    """Pictures `[height, width, channels]`. The last stack that was read stays in memory."""

    def __init__(self, stacks: Sequence[Path]) -> None:
        self._read = functools.lru_cache(1)(read_stack)
        self._stacks, self.counts = stacks, [len(self._read(path)) for path in stacks]
        self.places = [(k, page) for k, count in enumerate(self.counts) for page in range(count)]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> np.ndarray:
        stack, page = self.places[index]
        return self._read(self._stacks[stack])[page]


def are_stacks(images: object, axes: str | None) -> bool:
    """Whether some files are to be read as slices."""
    if not isinstance(images, ImageFiles) or axes not in ("nhw", "nhwc"):
        return False
    return all(path.suffix.lower() in (".tif", ".tiff") for path in images.paths)


def with_pages(found: Found) -> Found:
    """Give each page its stack's label or its mask's page. Of three or more, each is a group."""

    def paged(x: Examples) -> Examples:
        images = Pages(x.images.paths)
        masks = None
        paths = x.images.paths
        if x.masks is not None:
            masks = Pages([path for group in x.masks.groups for path in group])
            if masks.counts != images.counts:
                raise InputError(
                    f"Each stack needs one mask with as many pages: see {paths[0].parent}."
                )
        stacks = [stack for stack, _ in images.places]
        names = x.groups or ["/".join(path.parts[-3:]) for path in paths]
        groups = [names[k] for k in stacks] if len(paths) >= _LEAST_GROUPS else None
        return Examples(images, x.labels and [x.labels[k] for k in stacks], x.origin, groups, masks)

    splits = {name: paged(x) for name, x in found.splits.items()}
    return dataclasses.replace(found, splits=splits, axes="nhwc").noting(
        "Each page of a TIFF stack is an example."
    )
