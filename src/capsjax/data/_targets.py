"""What the examples' targets are. There is one kind for each task."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from capsjax._errors import InputError
from capsjax.data._cells import Table
from capsjax.data._crops import WholeMasks
from capsjax.data._decoder import FileDecoder
from capsjax.data._listing import Label, Listing
from capsjax.data._loader import Loader

if TYPE_CHECKING:
    from capsjax.data._options import Options


class Encoded(NamedTuple):
    """A split's `Split.labels`, and what else it has."""

    labels: np.ndarray
    masks: WholeMasks | None = None


class FittedTargets(NamedTuple):
    """The targets of some training data, each split's encoding, and what could surprise."""

    targets: "Targets"
    encoded: Mapping[str, Encoded]
    notes: Sequence[str] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Targets(abc.ABC):
    """How a source's targets become arrays. A run stores this.

    Attributes:
        task: The name of the task that learns them.
        names: The name of each class id.
    """

    task: str
    names: tuple[str, ...]

    noun: ClassVar[str] = "class"  # What each name stands for.
    are_masks: ClassVar[bool] = False
    are_numbers: ClassVar[bool] = False  # Then they may be missing, and look like any column.
    # An image's longer side above the first number is scaled to the second.
    sides: ClassVar[tuple[int, int]] = (64, 48)

    @classmethod
    def from_cells(
        cls, table: Table, columns: Sequence[int], known: Sequence[str]
    ) -> list[Label | None]:
        """Each row's target, or None if it has none. `known` are a stored run's classes."""
        raise InputError(f"This task needs --masks, and {table.path} is a table.")

    @classmethod
    def from_arrays(
        cls, arrays: Sequence[np.ndarray], names: Sequence[str] | None
    ) -> tuple[list[Label | None], Sequence[str] | None]:
        """The target of each row of some arrays, end to end; and the class names in order."""
        raise InputError("This task needs masks, and the data has labels.")

    @classmethod
    def crop_size(cls, listing: Listing, decoder: FileDecoder, size: Sequence[int]) -> int | None:
        """The side of the crops to train on, if the targets would suffer from being shrunk."""
        return None

    @classmethod
    @abc.abstractmethod
    def learn(
        cls, listing: Listing, loaders: Mapping[str, Loader], options: "Options"
    ) -> FittedTargets:
        """Find the classes of some training data, and encode it."""

    @abc.abstractmethod
    def encode(
        self, listing: Listing, loaders: Mapping[str, Loader], options: "Options"
    ) -> Mapping[str, Encoded]:
        """Encode other data in these terms."""

    def fitted_to(self, labels: np.ndarray) -> Self:
        """These targets with any statistics taken from a training split's labels alone."""
        return self

    @abc.abstractmethod
    def strata(self, tallies: np.ndarray) -> np.ndarray:
        """A number for each example. Held-out splits take the same share of each number."""

    @abc.abstractmethod
    def counts(self, tallies: np.ndarray) -> np.ndarray:
        """How much there is of each class."""

    @abc.abstractmethod
    def cells(self, tallies: np.ndarray) -> list[str]:
        """A split's column in the table of classes."""

    @abc.abstractmethod
    def summary(self) -> str:
        """What an example's target is, in words."""

    def choices(self) -> dict[str, Any]:
        """The options of this kind, with the values that they came to."""
        return {}
