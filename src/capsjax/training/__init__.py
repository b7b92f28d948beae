"""Training runs, and what can be done with one afterwards. The command line calls these."""

from capsjax._analysis import (
    Comparison,
    Inspection,
    compare,
    embed,
    evaluate,
    export,
    inspect,
    predict,
)
from capsjax._runs import Run, load_run
from capsjax._spec import Settings
from capsjax._tasks import (
    Evaluation,
    MaskEvaluation,
    MaskPrediction,
    Prediction,
    RegressionEvaluation,
    RegressionPrediction,
)
from capsjax.training._folds import CrossValidation
from capsjax.training._train import train

__all__ = [
    "Comparison",
    "CrossValidation",
    "Evaluation",
    "Inspection",
    "MaskEvaluation",
    "MaskPrediction",
    "Prediction",
    "RegressionEvaluation",
    "RegressionPrediction",
    "Run",
    "Settings",
    "compare",
    "embed",
    "evaluate",
    "export",
    "inspect",
    "load_run",
    "predict",
    "train",
]
