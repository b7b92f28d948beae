"""One answer for an example from the answers of its windows, in NumPy or JAX."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import PyTree

from capsjax.data import Split
from capsjax.data._dataset import subset, with_reader
from capsjax.data._preprocessing import without_padding
from capsjax.nn import Capsules

_PARTS, _EXAMPLES = 3, 200


def strongest(output: PyTree, background: int | None) -> PyTree:
    """Each class's logit or capsule, from the window of `[n, windows, ...]` where it is highest.

    Windows that answer the background count only if all of them do.
    """
    scores = output.activations if isinstance(output, Capsules) else output
    xp = scores.__array_namespace__()
    if background is not None:
        is_event = scores.argmax(-1, keepdims=True) != background
        scores = xp.where(is_event | ~is_event.any(1, keepdims=True), scores, -np.inf)
    best = scores.argmax(1, keepdims=True)
    if not isinstance(output, Capsules):
        return xp.take_along_axis(output, best, 1)[:, 0]
    poses = xp.take_along_axis(output.poses, best[..., None, None], 1)
    return Capsules(poses[:, 0], xp.take_along_axis(output.activations, best, 1)[:, 0])


def averaged(output: PyTree) -> PyTree:
    """The mean over the windows of `[n, windows, ...]`."""
    output = output.replace(mask=None) if isinstance(output, Capsules) else output
    return jax.tree.map(lambda x: x.mean(1), output)


def find_background(train: Split, score: Callable[[Split], np.ndarray]) -> int | None:
    """The class that only means that there is no event, if a network has learnt one.

    The network is shown each third of some examples alone. Every third of that class's examples
    looks like it. So do many thirds of the other examples, although one third gives them away.
    """
    rows = np.random.RandomState(0).permutation(len(train))[:_EXAMPLES]
    examples = subset(train, np.sort(rows), train.origin)
    labels = examples.labels
    answers = np.stack([score(_only_part(examples, k)).argmax(-1) for k in range(_PARTS)], 1)
    is_found = (answers == labels[:, None]).any(1)
    for class_id in np.unique(labels).tolist():
        is_other = labels != class_id
        is_taken = answers == class_id
        is_uniform = is_other.any() and is_taken[~is_other].mean() >= 0.9
        if is_uniform and is_taken[is_other].mean() >= 0.25 and is_found[is_other].mean() >= 0.6:
            return class_id
    return None


def _only_part(split: Split, number: int) -> Split:
    def read(indices: np.ndarray) -> np.ndarray:
        examples = split.images(indices)
        parts = np.full_like(examples, np.nan)
        for padded, example in zip(parts, examples, strict=True):
            part = np.array_split(without_padding(example), _PARTS)[number]
            padded[: len(part)] = part
        return parts

    return with_reader(split, read)
