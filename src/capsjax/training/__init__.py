"""Training runs, and what can be done with one afterwards. The command line calls these."""

from capsjax.training._evaluate import Evaluation, evaluate
from capsjax.training._export import export
from capsjax.training._inspect import Inspection, inspect
from capsjax.training._loop import train
from capsjax.training._predict import Prediction, predict
from capsjax.training._run import Run, load_run
from capsjax.training._settings import Settings

__all__ = [
    "Evaluation",
    "Inspection",
    "Prediction",
    "Run",
    "Settings",
    "evaluate",
    "export",
    "inspect",
    "load_run",
    "predict",
    "train",
]
