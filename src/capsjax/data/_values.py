"""Numbers as targets."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal, Self

import numpy as np

from capsjax._errors import InputError
from capsjax.data._found import Found, Label, Options
from capsjax.data._preprocessing import Preprocessing
from capsjax.data._targets import Encoded, Targets

_STRATA = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Values(Targets):
    """Numbers `[n, targets]`, in their own units.

    Attributes:
        means: Each target's, in the source's training split.
        deviations: Likewise.
        reach: Half as many deviations again as the furthest example lies from its mean.
    """

    task: Literal["regression"] = "regression"
    means: tuple[float, ...]
    deviations: tuple[float, ...]
    reach: float

    noun = "target"

    @classmethod
    def learn(
        cls, found: Found, preprocessing: Preprocessing, options: Options
    ) -> tuple[Self, Encoded]:
        values = _numbers(found.splits["train"].labels, "train")
        count = values.shape[1]
        means = values.mean(0)
        deviations = values.std(0)
        names = tuple(found.class_names or (map(str, range(count)) if count > 1 else ["value"]))
        if len(names) != count:
            raise InputError(f"There are {len(names)} names for {count} numbers.")
        if not deviations.all():
            raise InputError(f"Every training example has the same {names[deviations.argmin()]}.")
        learnt = cls(
            names=names,
            means=tuple(means.tolist()),
            deviations=tuple(deviations.tolist()),
            reach=1.5 * float(np.abs((values - means) / deviations).max()),
        )
        return learnt, learnt.encode(found, preprocessing, options)

    def encode(self, found: Found, preprocessing: Preprocessing, options: Options) -> Encoded:
        if found.has_masks:
            raise InputError("Regression takes numbers, and no masks.")
        labels = {name: _numbers(x.labels, name) for name, x in found.splits.items()}
        if any(x.shape[1] != len(self.names) for x in labels.values()):
            raise InputError(f"Each example needs {len(self.names)} number(s): {list(self.names)}.")
        return Encoded(labels)

    def strata(self, tallies: np.ndarray, options: Options) -> np.ndarray:
        """Bands of the first target, with at least ten examples each."""
        bands = min(_STRATA, max(1, len(tallies) // 10))
        return tallies[:, 0].argsort(kind="stable").argsort() * bands // len(tallies)

    def counts(self, tallies: np.ndarray) -> np.ndarray:
        return np.full(len(self.names), len(tallies))

    def cells(self, tallies: np.ndarray) -> list[str]:
        return [f"{x.mean():.4g} ± {x.std():.3g}" if len(x) else "-" for x in tallies.T]

    def summary(self) -> str:
        return "each a number, with its mean and deviation"


def _numbers(labels: Sequence[Label], split: str) -> np.ndarray:
    rows = []
    for k, label in enumerate(labels):
        try:
            rows.append([*map(float, label)])
        except ValueError:
            rows.append([math.nan])
        if not label or len(label) != len(labels[0]) or not all(map(math.isfinite, rows[-1])):
            raise InputError(
                f"Regression needs as many finite numbers for every example, but {split} example "
                f"{k} has {list(label)}."
            )
    return np.array(rows)
