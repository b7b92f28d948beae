"""The networks that several studies share, and their lengths at each budget."""

from typing import Any

Recipe = dict[str, Any]

# What the papers' authors trained for.
PAPER: dict[str, Recipe] = {
    "matrix": {"batch_size": 64, "steps": 2_000_000},
    "capsnet": {"batch_size": 128, "steps": 300_000},
    "efficient": {"epochs": 150},
}
QUICK: Recipe = {"batch_size": 16, "steps": 2}

# The quickest networks to compile. Only the second has heads.
QUICK_CAPSNET: Recipe = QUICK | {"preset": "capsnet", "channels": 4, "types": (2,)}
QUICK_MATRIX: Recipe = QUICK | {
    "preset": "matrix-small",
    "channels": 4,
    "types": (2, 2, 2),
    "iterations": 1,
}

# A run of a few hundred steps has no use for the regularisation of the preset's recipe for MNIST.
_PLAIN: Recipe = {"preset": "matrix-small", "muon": False, "loss": "cross-entropy"} | {
    "learning_rate": 0.01, "weight_decay": 0.0, "rotate": 0.0, "zoom": 0.0,
}  # fmt: skip


def short(steps: int) -> Recipe:
    """A run so short that validating more than once would cost more than training."""
    return {"steps": steps, "checkpoint_every": steps}


def stack(budget: str, routing: str = "em", iterations: int | None = None) -> Recipe:
    """The one network in which rules and iterations are compared."""
    recipe = {
        "quick": QUICK_CAPSNET,
        "cpu": _PLAIN | {"channels": 32, "types": (8, 8, 8)} | short(600),
        "paper": _PLAIN | PAPER["matrix"],
    }[budget]
    # Three is the default of EM and dynamic routing; leaving it out lets studies share those runs.
    return (
        recipe
        | {"routing": routing}
        | ({} if iterations in (None, 3) else {"iterations": iterations})
    )


def cnn_like(settings: Any) -> Recipe:
    """The CNN, with the images and the kind of optimiser of a run with these settings."""
    names = ("batch_size", "steps", "checkpoint_every", "image_size", "shift", "muon", "seed")
    return {"preset": "cnn"} | {name: getattr(settings, name) for name in names}
