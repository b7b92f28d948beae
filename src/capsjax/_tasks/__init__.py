"""What a network is trained to do: its targets, loss, metrics and predictions."""

from capsjax._tasks._classification import Classification, measure, top_classes
from capsjax._tasks._segmentation import Segmentation, overlaps
from capsjax._tasks._task import Batch, Loss, Objective, Task

__all__ = [
    "Batch",
    "Classification",
    "Loss",
    "Objective",
    "Segmentation",
    "Task",
    "measure",
    "overlaps",
    "top_classes",
]
