"""Makes the splits that a source lacks. They depend on the data alone, and never on a seed."""

import collections
import warnings
from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from capsjax._errors import InputError
from capsjax.data._options import Options

_SHARE, _MOST = 0.1, 5000
_LEAST_RUN, _MOST_RUNS = 10, 3
_RUN_MIDDLES = {"test": 0.7, "validation": 0.3}
_LEAST_FOLDS = 4  # With so many of its own, one of a set's folds is the validation split.


class Candidates(NamedTuple):
    """The strata, groups and places of the rows that splits are held out from."""

    strata: np.ndarray  # Each held-out split takes the same share of each.
    groups: Sequence[Hashable]  # Equal ones stay together,
    copies: Sequence[Hashable]  # and so do these.
    folds: Sequence[str | None]  # The data's own.
    is_free: np.ndarray  # The others stay in training, with all that they are linked to.
    # Each row's place among its neighbours. With none, held-out rows are scattered.
    places: np.ndarray | None
    in_order: bool = False  # Whether the first groups by name are held out, or random ones.


class Part(NamedTuple):
    """The rows of a split, and how they were chosen."""

    rows: np.ndarray
    origin: str


def plan(given: Container[str], candidates: Candidates, options: Options) -> dict[str, Part]:
    """The training rows that go to each split that is not given, and those that are left."""
    try:
        return _plan(given, candidates, _link(candidates.groups, candidates.copies), options)
    except InputError:  # Nearly every example is a copy. The note on copies will say so.
        return _plan(given, candidates, _link(candidates.groups), options)


def _link(*keys: Sequence[Hashable]) -> np.ndarray:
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


def _plan(
    given: Container[str], candidates: Candidates, units: np.ndarray, options: Options
) -> dict[str, Part]:
    strata = candidates.strata
    rows = np.flatnonzero(~np.isin(units, units[~candidates.is_free]))
    own_folds = _own_folds(candidates.folds, given, options)
    are_groups = isinstance(candidates.groups[0], str)
    places = None if are_groups else candidates.places
    parts = {}
    for name, share in (("test", options.test_share), ("validation", options.validation_share)):
        origin = f"held out from training{', in whole groups' if are_groups else ''}"
        if name in own_folds:
            held = np.array(candidates.folds)[rows] == own_folds[name]
            origin = f"the data's own fold {own_folds[name]}"
        elif name == "test" and options.fold:
            if places is not None:
                held = _fold_of_neighbours(strata, units, places, *options.fold)
            else:
                held = _fold(strata, units, *options.fold)
            origin = f"fold {options.fold[0] + 1} of {options.fold[1]}"
        elif name in given:
            continue
        elif share == 0:
            held, origin = np.zeros(len(rows), bool), "none"
        else:
            wanted = min(_SHARE * len(units), _MOST) if share is None else share * len(units)
            order = np.random.RandomState(0).permutation(len(rows))  # NumPy never changes this.
            if places is not None:
                origin += ", in runs of neighbours"
                order = _in_runs(strata[rows], places[rows], wanted / len(units), name)
            elif candidates.in_order:
                order = np.argsort(np.array(candidates.groups)[rows])
            held = _hold_out(strata[rows], units[rows], wanted / max(len(rows), 1), order)
        parts[name], rows = Part(rows[held], origin), rows[~held]
    held_out = np.concatenate([rows[:0], *(part.rows for part in parts.values())])
    return parts | {"train": Part(np.setdiff1d(np.arange(len(units)), held_out), "")}


def _ranks(strata: np.ndarray, places: np.ndarray) -> np.ndarray:
    """How far along its stratum each row lies, between 0 and 1."""
    order = np.lexsort((places, strata))
    counts = np.bincount(strata)
    ranks = np.empty(len(strata))
    ranks[order] = np.arange(len(strata)) - (counts.cumsum() - counts)[strata[order]] + 0.5
    return ranks / counts[strata]


def _in_runs(strata: np.ndarray, places: np.ndarray, share: float, split: str) -> np.ndarray:
    """The rows from the middles of a few runs in each stratum outwards."""
    runs = np.clip(share * np.bincount(strata) // _LEAST_RUN, 1, _MOST_RUNS)[strata]
    return np.abs(_ranks(strata, places) * runs % 1 - _RUN_MIDDLES[split]).argsort(kind="stable")


def _fold_of_neighbours(
    strata: np.ndarray, units: np.ndarray, places: np.ndarray, number: int, folds: int
) -> np.ndarray:
    """One stretch of each stratum. A unit goes where the row that it is numbered by does."""
    chosen = (_ranks(strata, places) * folds).astype(int)
    is_small = np.bincount(strata)[strata] < folds  # These would all fall into the same folds.
    chosen = (chosen + strata * is_small) % folds
    if len(np.unique(chosen[units])) < folds:
        raise InputError(f"There are too few examples or groups for {folds} folds. Use fewer.")
    return chosen[units] == number


def _own_folds(
    folds: Sequence[str | None], given: Container[str], options: Options
) -> dict[str, str]:
    """The last fold is the test split, or each in turn; the one before it is for validation."""
    names = sorted(set(filter(None, folds)), key=lambda name: (len(name), name))
    number, count = options.fold or (len(names) - 1, len(names))
    if len(names) < 2:
        return {}
    if count != len(names) or options.test_share:
        raise InputError(
            f"The data has {len(names)} folds of its own. Give --folds {len(names)} or no share, "
            "or have new splits made with --split-column none."
        )
    has_test = bool(options.fold) or ("test" not in given and options.test_share is None)
    chosen = {"test": names[number]} if has_test else {}
    if "validation" not in given and options.validation_share is None and count >= _LEAST_FOLDS:
        chosen["validation"] = names[number - has_test]
    return chosen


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
            if taken == quotas:
                break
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
