"""Reading result files, and writing their figures as text."""

import json
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Result = dict[str, Any]
Results = Mapping[str, Result]


def read(folder: Path) -> dict[str, Result]:
    """A study's results by name."""
    return {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}


def by_model(results: Results, order: Sequence[str]) -> dict[str, list[Result]]:
    """The results `MODEL-seedN` of each model that has any."""
    groups = {
        model: [x for name, x in results.items() if re.fullmatch(rf"{model}-seed\d+", name)]
        for model in order
    }
    return {model: runs for model, runs in groups.items() if runs}


def spread(runs: Sequence[Result], key: str, scale: float = 100, digits: int = 1) -> str:
    """The mean over seeds and, if there are several, the sample standard deviation."""
    values = [scale * x[key] for x in runs]
    mean = f"{statistics.mean(values):.{digits}f}"
    return f"{mean} ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else mean


def percent(share: float) -> str:
    """A share as a percentage, without the sign."""
    return f"{100 * share:.2f}"


def entropies(runs: Sequence[Result]) -> str:
    """Each routed layer's coupling entropy, from the lowest up, averaged over seeds."""
    layers = zip(*(x["coupling_entropy"] for x in runs), strict=True)
    return " / ".join(f"{statistics.mean(layer):.2f}" for layer in layers) or "-"


def processor(result: Result) -> str:
    """What a run was timed on, in short."""
    return re.sub(r"\(R\)| Processor| \(family 6\)|, \d+ cores?", "", result["hardware"])


def minutes(result: Result) -> str:
    """A run's time with its processor, for a table that has several."""
    if result["cpu_seconds"] is None:
        return "-"
    return f"{result['cpu_seconds'] / 60:.0f}, {processor(result)}"
