"""Makes the splits that a source lacks. They depend on the data alone, and never on a seed."""

import collections
import warnings
from collections.abc import Container, Hashable, Sequence

import numpy as np

from capsjax._errors import InputError
from capsjax.data._found import Options

_SHARE, _MOST = 0.1, 5000


def link(*keys: Sequence[Hashable]) -> np.ndarray:
    """Number the examples, giving one number to those that any chain of equal keys connects."""
    leaders = list(range(len(keys[0])))

    def leader(k: int) -> int:
        while leaders[k] != k:
            leaders[k] = leaders[leaders[k]]
            k = leaders[k]
        return k

    for each in keys:
        first: dict[Hashable, int] = {}
        for k, key in enumerate(each):
            if (earlier := first.setdefault(key, k)) != k:
                leaders[leader(k)] = leader(earlier)
    return np.array([*map(leader, range(len(leaders)))])


def plan(
    given: Container[str],
    classes: np.ndarray,
    units: np.ndarray,
    is_free: np.ndarray,
    options: Options,
    names: np.ndarray | None,
) -> dict[str, np.ndarray]:
    """The training rows that go to each split that is not given.

    A unit's rows stay together, and stay in training unless all of them are free. With `names`,
    the rows with the first names are held out, and otherwise random ones.
    """
    total = len(classes)
    rows = np.flatnonzero(~np.isin(units, units[~is_free]))
    found = {}
    for name, share in (("test", options.test_share), ("validation", options.validation_share)):
        if name == "test" and options.fold:
            held = _fold(classes, units, *options.fold)
        elif name in given:
            continue
        elif share == 0:
            held = np.zeros(len(rows), bool)
        else:
            wanted = min(_SHARE * total, _MOST) if share is None else share * total
            if names is None:  # NumPy never changes this stream.
                order = np.random.RandomState(0).permutation(len(rows))
            else:
                order = np.argsort(names[rows])
            held = _hold_out(classes[rows], units[rows], wanted / max(len(rows), 1), order)
        found[name], rows = rows[held], rows[~held]
    return found | {
        "train": np.setdiff1d(np.arange(total), np.concatenate([rows[:0], *found.values()]))
    }


def _hold_out(
    classes: np.ndarray, units: np.ndarray, share: float, order: np.ndarray
) -> np.ndarray:
    """Mark the same share of each class, as nearly as whole units allow, trying rows in order."""
    left = np.bincount(classes).tolist()
    quotas = [min(n - 1, max(1, round(share * n))) for n in left]
    taken = [0] * len(left)
    held = np.zeros(len(classes), bool)
    members = collections.defaultdict(list)
    for row in order.tolist():
        members[int(units[row])].append(row)
    for rows in members.values():
        counts = collections.Counter(classes[rows].tolist()).items()
        gain = sum(abs(quotas[k] - taken[k]) - abs(quotas[k] - taken[k] - n) for k, n in counts)
        is_needed = gain > 0 or any(quotas[k] and not taken[k] for k, _ in counts)
        if is_needed and all(n < left[k] for k, n in counts):
            held[rows] = True
            for k, n in counts:
                taken[k], left[k] = taken[k] + n, left[k] - n
    if not held.any():
        raise InputError(
            "There are too few examples to hold some out for validation and testing. "
            "Give each class at least three examples or groups, or supply those splits."
        )
    return held


def _fold(classes: np.ndarray, units: np.ndarray, number: int, folds: int) -> np.ndarray:
    from sklearn.model_selection import StratifiedGroupKFold

    if folds > min(len(np.unique(units)), np.bincount(classes).max()):
        raise InputError(f"There are too few examples or groups for {folds} folds. Use fewer.")
    # Shuffled here, since scikit-learn's own shuffle differs between its versions.
    shuffled = np.random.RandomState(0).permutation(len(units))[units]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        _, rows = list(StratifiedGroupKFold(folds).split(classes, classes, shuffled))[number]
    return np.isin(np.arange(len(classes)), rows)
