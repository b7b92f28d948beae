"""What a user named as the data, and where a run remembers that it is."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from capsjax.data._sources import _smallnorb as smallnorb
from capsjax.data._sources._builtin import PUBLISHED
from capsjax.data._sources._paths import has_own_masks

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
    def set_name(self) -> str:
        """The named set, without a choice of its splits, version or configuration; or nothing."""
        if not self.is_named:
            return ""
        if self.data.removeprefix("tfds:") in smallnorb.NAMES:
            return "smallnorb"
        return re.sub(r"(/|:\d).*", "", self.data)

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
        has_masks = self.is_path and has_own_masks(Path(self.data).expanduser())
        return "segmentation" if has_masks or self.masks is not None else "classification"

    @property
    def place(self) -> Place:
        """Where to find it again."""
        data, data_dir, masks = (
            str(Path(x).expanduser().absolute()) if isinstance(x, str | os.PathLike) else None
            for x in (self.data, self.data_dir, self.masks)
        )
        return Place(self.data if self.is_named else data, data_dir, masks)
