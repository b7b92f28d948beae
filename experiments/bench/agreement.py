"""How far two contenders' values differ."""

from collections.abc import Mapping

import numpy as np


def difference(values: Mapping[str, np.ndarray], reference: Mapping[str, np.ndarray]) -> float:
    """The largest relative error of any array: the result, and each gradient."""
    errors = [
        np.linalg.norm(values[k] - x) / max(np.linalg.norm(x), 1e-6) for k, x in reference.items()
    ]
    return float(np.max(errors))
