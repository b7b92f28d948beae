"""Training runs, and what can be done with one afterwards. The command line calls these."""

from capsjax._analysis import (
    Comparison,
    Evaluation,
    Inspection,
    MaskEvaluation,
    MaskPrediction,
    Prediction,
    compare,
    embed,
    evaluate,
    export,
    inspect,
    predict,
)
from capsjax._runs import Run, Settings, load_run
from capsjax.training._folds import CrossValidation
from capsjax.training._presets import PRESETS as _PRESETS  # noqa: F401
from capsjax.training._presets import describe_default as _describe_default  # noqa: F401
from capsjax.training._train import train

__all__ = [
    "Comparison",
    "CrossValidation",
    "Evaluation",
    "Inspection",
    "MaskEvaluation",
    "MaskPrediction",
    "Prediction",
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
