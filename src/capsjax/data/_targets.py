"""What the examples' targets are. There is one kind for each task."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np

from capsjax.data._found import Found, Options

Encoded = dict[str, np.ndarray]  # Each split's `Split.labels`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Targets(abc.ABC):
    """How a source's targets become arrays. A run stores this.

    Attributes:
        task: The name of the task that learns them.
        names: The name of each class id.
    """

    task: str
    names: tuple[str, ...]

    # An image's longer side above the first number is scaled to the second.
    sides: ClassVar[tuple[int, int]] = (64, 48)

    @classmethod
    @abc.abstractmethod
    def learn(cls, found: Found, size: Sequence[int], options: Options) -> tuple[Self, Encoded]:
        """Find the classes of some training data, and encode it for images of a size."""

    @abc.abstractmethod
    def encode(self, found: Found, size: Sequence[int], options: Options) -> Encoded:
        """Encode other data in these terms."""

    @abc.abstractmethod
    def strata(self, labels: np.ndarray, options: Options) -> np.ndarray:
        """A number for each example. Held-out splits take the same share of each number."""

    @abc.abstractmethod
    def counts(self, labels: np.ndarray) -> np.ndarray:
        """How much there is of each class."""

    @abc.abstractmethod
    def cells(self, labels: np.ndarray) -> list[str]:
        """A split's column in the table of classes."""

    @abc.abstractmethod
    def summary(self) -> str:
        """What an example's target is, in words."""
