"""What can be done with a trained run. `capsjax.training` exports the public names."""

# ruff: noqa: F401
from capsjax._analysis._compare import Comparison, compare
from capsjax._analysis._evaluate import evaluate
from capsjax._analysis._export import export
from capsjax._analysis._forward import Forward, Wanted, each_output, in_batches, map_examples
from capsjax._analysis._inspect import Inspection, coupling_entropies, inspect
from capsjax._analysis._predict import each_prediction, embed, predict
from capsjax._analysis._sizes import layer_sizes, training_bytes
