"""95% confidence intervals. The examples of one group count as one draw, as far as they agree."""

from collections.abc import Callable

import numpy as np

Interval = tuple[float, float]

_MOST_BLOCKS = 50


def count_groups(groups: np.ndarray) -> int | None:
    """How many groups an interval is taken over; None if each example is its own."""
    count = int(groups.max()) + 1
    return count if count < len(groups) else None


def of_share(is_right: np.ndarray, groups: np.ndarray) -> Interval:
    """Wilson's interval, for as many independent examples as would vary as the groups do."""
    from scipy import special

    share, sizes = is_right.mean(), np.bincount(groups)
    count = float(len(sizes))
    quantile = special.ndtri(0.975)
    if 1 < len(sizes) < len(groups) and 0 < share < 1:
        residuals = (np.bincount(groups, is_right) - share * sizes) / len(groups)
        variance = np.square(residuals).sum() * len(sizes) / (len(sizes) - 1)
        count = min(len(groups), share * (1 - share) / max(variance, 1e-12))
        quantile = special.stdtrit(len(sizes) - 1, 0.975)
    pull = quantile**2 / count
    half = np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = np.clip((share + pull / 2 + np.array([-half, half])) / (1 + pull), 0, 1)
    return float(low), float(high)


def by_jackknife(
    figure: Callable[[np.ndarray], float | None], groups: np.ndarray, most: float = np.inf
) -> Interval | None:
    """The jackknife interval: each group, or block of groups, is left out in turn."""
    from scipy import special

    blocks = groups % _MOST_BLOCKS
    count = int(blocks.max()) + 1
    if count < 2:
        return None
    whole, *parts = (figure(np.flatnonzero(blocks != k)) for k in range(-1, count))
    if whole is None or None in parts:
        return None
    half = special.stdtrit(count - 1, 0.975) * np.sqrt((count - 1) * np.var(np.array(parts, float)))
    return float(max(0, whole - half)), float(min(most, whole + half))
