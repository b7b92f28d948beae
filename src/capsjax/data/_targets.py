"""What the examples' targets are. There is one kind for each task."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import ClassVar, NamedTuple, Self

import numpy as np

from capsjax.data._found import Found, Options
from capsjax.data._preprocessing import Preprocessing
from capsjax.data._wholes import Wholes


class Encoded(NamedTuple):
    """Each split's `Split.labels`, what else it has, and any reading that could surprise."""

    labels: Mapping[str, np.ndarray]
    wholes: Mapping[str, Wholes] = MappingProxyType({})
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
    # An image's longer side above the first number is scaled to the second.
    sides: ClassVar[tuple[int, int]] = (64, 48)

    @classmethod
    def crop_size(cls, found: Found, size: Sequence[int]) -> int | None:
        """The side of the crops to train on, if the targets would suffer from being shrunk."""
        return None

    @classmethod
    @abc.abstractmethod
    def learn(
        cls, found: Found, preprocessing: Preprocessing, options: Options
    ) -> tuple[Self, Encoded]:
        """Find the classes of some training data, and encode it."""

    @abc.abstractmethod
    def encode(self, found: Found, preprocessing: Preprocessing, options: Options) -> Encoded:
        """Encode other data in these terms."""

    @abc.abstractmethod
    def strata(self, tallies: np.ndarray, options: Options) -> np.ndarray:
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
