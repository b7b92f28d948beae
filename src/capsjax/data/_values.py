"""Numbers as targets."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from capsjax._errors import InputError
from capsjax.data._cells import Table
from capsjax.data._listing import Label, Listing, Row
from capsjax.data._loader import Loader
from capsjax.data._targets import Encoded, FittedTargets, Targets

if TYPE_CHECKING:
    from capsjax.data._options import Options

_STRATA = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Values(Targets):
    """Numbers `[n, targets]`, in their own units.

    Attributes:
        means: Each target's, in the training split.
        deviations: Likewise.
        reach: Half as many deviations again as the furthest example lies from its mean.
    """

    task: Literal["regression"] = "regression"
    means: tuple[float, ...]
    deviations: tuple[float, ...]
    reach: float

    noun = "target"
    are_numbers = True

    @classmethod
    def from_cells(
        cls, table: Table, columns: Sequence[int], known: Sequence[str]
    ) -> list[Label | None]:
        # Each column may be written in its own way.
        return cls.from_arrays([np.hstack([table.numbers([k]) for k in columns])], None)[0]

    @classmethod
    def from_arrays(
        cls, arrays: Sequence[np.ndarray], names: Sequence[str] | None
    ) -> tuple[list[Label | None], Sequence[str] | None]:
        labels = (tuple(map(str, np.ravel(row).tolist())) for array in arrays for row in array)
        return [None if "nan" in x else x for x in labels], names and [*map(str, names)]

    @classmethod
    def learn(
        cls, listing: Listing, loaders: Mapping[str, Loader], options: "Options"
    ) -> FittedTargets:
        values = _numbers(listing.by_split()["train"])
        count = values.shape[1]
        names = tuple(listing.class_names or (map(str, range(count)) if count > 1 else ["value"]))
        if len(names) != count:
            raise InputError(f"There are {len(names)} names for {count} numbers.")
        targets = cls(names=names, means=(), deviations=(), reach=0).fitted_to(values)
        return FittedTargets(targets, targets.encode(listing, loaders, options))

    def fitted_to(self, labels: np.ndarray) -> Self:
        if not len(labels):
            return self
        means = labels.mean(0)
        deviations = labels.std(0)
        if not deviations.all():
            name = self.names[deviations.argmin()]
            raise InputError(f"Every training example has the same {name}.")
        return dataclasses.replace(
            self,
            means=tuple(means.tolist()),
            deviations=tuple(deviations.tolist()),
            reach=1.5 * float(np.abs((labels - means) / deviations).max()),
        )

    def encode(
        self, listing: Listing, loaders: Mapping[str, Loader], options: "Options"
    ) -> Mapping[str, Encoded]:
        encoded = {name: Encoded(_numbers(rows)) for name, rows in listing.by_split().items()}
        if any(x.labels.shape[1] != len(self.names) for x in encoded.values()):
            raise InputError(f"Each example needs {len(self.names)} number(s): {list(self.names)}.")
        return encoded

    def strata(self, tallies: np.ndarray) -> np.ndarray:
        """Bands of the first target, with at least ten examples each."""
        bands = min(_STRATA, max(1, len(tallies) // 10))
        return tallies[:, 0].argsort(kind="stable").argsort() * bands // len(tallies)

    def counts(self, tallies: np.ndarray) -> np.ndarray:
        return np.full(len(self.names), len(tallies))

    def cells(self, tallies: np.ndarray) -> list[str]:
        return [f"{x.mean():.4g} ± {x.std():.3g}" if len(x) else "-" for x in tallies.T]

    def summary(self) -> str:
        return "each a number, with its mean and deviation"


def _numbers(rows: Sequence[Row]) -> np.ndarray:
    values = np.empty((len(rows), len(rows[0].label)))
    for numbers, row in zip(values, rows, strict=True):
        try:
            numbers[:] = row.label if len(row.label) == len(numbers) else math.nan
        except ValueError:
            numbers[:] = math.nan
        if not row.label or not np.isfinite(numbers).all():
            raise InputError(
                f"Regression needs as many finite numbers for every example, but "
                f"{row.example.name} has {list(row.label)}."
            )
    return values
