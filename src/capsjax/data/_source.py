"""What a user named as the data, and where a run remembers that it is."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from capsjax.data._sources import _smallnorb as smallnorb
from capsjax.data._sources._builtin import PUBLISHED

GENERATED = ("multimnist", "multimnist:sample", "affine_mnist", "affine_mnist:sample")
NAMES = ("sample", *PUBLISHED, *smallnorb.NAMES, *GENERATED)


class Place(NamedTuple):
    """A source as text. Paths are absolute, and `data` is None for objects from Python."""

    data: str | None
    data_dir: str | None = None
    masks: str | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """The arguments of `load` that say which examples there are."""

    data: Any
    data_dir: str | os.PathLike[str] | None = None
    masks: Any = None
    class_names: Sequence[str] | None = None
    seed: int = 0

    @property
    def is_named(self) -> bool:
        """Whether it is a known set. A name wins over a file; write `./mnist` for a folder."""
        return isinstance(self.data, str) and (self.data in NAMES or self.data.startswith("tfds:"))

    @property
    def recipe_name(self) -> str:
        """The named set whose training recipes suit it; empty for a user's own data."""
        if not self.is_named:
            return ""
        return "smallnorb" if self.data.removeprefix("tfds:") in smallnorb.NAMES else self.data

    @property
    def is_generated(self) -> bool:
        """Whether it is a set that is made from a seed."""
        return self.is_named and self.data in GENERATED

    @property
    def is_path(self) -> bool:
        """Whether it is a file, a folder or a pattern."""
        return isinstance(self.data, str | os.PathLike) and not self.is_named

    @property
    def task(self) -> str:
        """The task, as far as it is known before the data is read."""
        return "classification" if self.masks is None else "segmentation"

    @property
    def place(self) -> Place:
        """Where to find it again."""
        data, data_dir, masks = (
            str(Path(x).expanduser().absolute()) if isinstance(x, str | os.PathLike) else None
            for x in (self.data, self.data_dir, self.masks)
        )
        return Place(self.data if self.is_named else data, data_dir, masks)
