"""What can be done with a trained run. `capsjax.training` exports the public names."""

from capsjax._analysis._compare import Comparison, compare
from capsjax._analysis._evaluate import Evaluation, MaskEvaluation, evaluate
from capsjax._analysis._export import export
from capsjax._analysis._forward import Forward, map_examples
from capsjax._analysis._inspect import Inspection, coupling_entropies, inspect
from capsjax._analysis._plots import plot_curves, plot_examples
from capsjax._analysis._predict import MaskPrediction, Prediction, embed, predict
from capsjax._analysis._sizes import sizes_of, training_bytes

__all__ = [
    "Comparison",
    "Evaluation",
    "Forward",
    "Inspection",
    "MaskEvaluation",
    "MaskPrediction",
    "Prediction",
    "compare",
    "coupling_entropies",
    "embed",
    "evaluate",
    "export",
    "inspect",
    "map_examples",
    "plot_curves",
    "plot_examples",
    "predict",
    "sizes_of",
    "training_bytes",
]
