"""Tells from a run's curves whether it ended too soon."""

from collections.abc import Mapping, Sequence
from typing import Any

# A gain counts if it is this large, and removes this share of the error that was left.
_LEAST_GAIN, _LEAST_SHARE = 0.01, 0.1


def still_improving(rows: Sequence[Mapping[str, Any]], metric: str) -> list[str]:
    """A warning if the last third of a run gained much: by validation, or else in training."""
    end = max((row["step"] for row in rows), default=0)
    for kind, key in (("validation", f"validation_{metric}"), ("training", metric)):
        earlier = [row[key] for row in rows if key in row and row["step"] <= 0.7 * end]
        if earlier and key in rows[-1]:
            before = max(earlier)
            after = rows[-1][key]
            later = [row[key] for row in rows if key in row and row["step"] > 0.7 * end]
            is_noise = min(later) <= before
            if is_noise or after - before < max(_LEAST_GAIN, _LEAST_SHARE * (1 - before)):
                return []
            form = ".1%" if "accuracy" in metric else ".3f"
            return [
                f"The run was still improving when it ended: its {kind} {metric.replace('_', ' ')} "
                f"rose from {before:{form}} to {after:{form}} in the last third. "
                "Train for more --epochs, or go on from it with --init-from and another --out."
            ]
    return []
