"""The type of the settings that a preset or a named data set fills in."""

from typing import TypedDict


class Recipe(TypedDict, total=False):
    """`Settings` describes each. None takes back a value of a weaker recipe."""

    routing: str
    channels: int
    types: tuple[int, ...]
    depth: int
    width: float
    head: str
    coordinate_addition: bool
    backbone: str
    standardize: bool
    image_size: tuple[int, ...]
    steps: int | None
    epochs: float | None
    batch_size: int
    accumulate: int
    learning_rate: float
    muon: bool
    capsule_rate_factor: float
    weight_decay: float
    loss: str
    reconstruction_weight: float
    pose_weight: float
    shift: int
    rotate: float
    zoom: float
    flip: bool
    jitter: float
    dtype: str
    seed: int
    log_every: int
