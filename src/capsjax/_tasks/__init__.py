"""What a network is trained to do: its targets, loss, metrics, report and predictions."""

# ruff: noqa: F401
from capsjax._tasks._classification import Classification
from capsjax._tasks._intervals import count_groups
from capsjax._tasks._measures import Evaluation, Prediction
from capsjax._tasks._overlaps import MaskEvaluation, MaskPrediction
from capsjax._tasks._regression import Regression, RegressionEvaluation, RegressionPrediction
from capsjax._tasks._segmentation import Segmentation
from capsjax._tasks._task import (
    BaseEvaluation,
    Destination,
    Examples,
    Loss,
    Objective,
    Output,
    Scorer,
    Task,
    named_figures,
)
from capsjax.data._labels import Labels
from capsjax.data._masks import Masks
from capsjax.data._values import Values

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "regression": Regression,
    "segmentation": Segmentation,
}
AnyTargets = Labels | Masks | Values
