"""Everything that decides a run's result."""

import dataclasses
import difflib
import json
import math
import tomllib
import typing
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any, Literal, Self

from capsjax._checks import check_count, per_axis

Preset = Literal["demo", "capsnet", "matrix-small", "matrix", "efficient", "cnn"]
RuleName = Literal[
    "uniform", "dynamic", "em", "variational-bayes", "self-attention", "inverted-attention", "self"
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of a run. None leaves one to the preset."""

    preset: Preset | None = None
    """The network and its training recipe; by default demo."""
    routing: RuleName | None = None
    """The rule of every routed layer."""
    iterations: int | None = None
    """The routing iterations, for a rule that iterates."""
    channels: int | None = None
    """The channels of the first convolution (matrix presets and capsnet)."""
    types: tuple[int, ...] | None = None
    """The capsule types per layer: three numbers for a matrix preset, one for capsnet."""
    head: Literal["shared", "max_pool"] | None = None
    """The class layer of a matrix preset."""
    coordinate_addition: bool | None = None
    """Whether the shared head adds positions to the votes."""
    image_size: tuple[int, ...] | None = None
    """Resize the images to one side, or to a height and a width."""
    steps: int | None = None
    """The length of the run in steps."""
    epochs: float | None = None
    """The length of the run in passes over the training split, in place of steps."""
    batch_size: int | None = None
    """The examples per step, over all devices and hosts."""
    accumulate: int | None = None
    """Work through each batch in this many parts, to save memory."""
    learning_rate: float | None = None
    """Adam's peak rate, reached after 5% of the steps and followed by a cosine to 0."""
    capsule_rate_factor: float | None = None
    """How many times faster than the rest the matrices that make the votes learn."""
    weight_decay: float | None = None
    """Decoupled weight decay on the kernels."""
    loss: Literal["margin", "spread", "cross-entropy"] | None = None
    """The classification loss."""
    reconstruction_weight: float | None = None
    """The weight of the reconstruction loss. Above 0, the network gets a decoder."""
    shift: int | None = None
    """Shift training images by up to this many pixels."""
    rotate: float | None = None
    """Rotate training images by up to this many degrees."""
    zoom: float | None = None
    """Stretch or shrink each axis of training images by up to this share."""
    flip: bool | None = None
    """Mirror half of the training images left to right."""
    jitter: float | None = None
    """Change contrast by up to this share, and brightness by up to half of it."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The precision of convolutions and votes. Parameters and routing statistics stay float32."""
    seed: int | None = None
    """The seed of the weights, batch order, augmentation and generated data; by default 0."""
    log_every: int | None = None
    """The steps between rows of metrics."""
    checkpoint_every: int | None = None
    """The steps between validations, each of which saves a checkpoint."""

    def __post_init__(self) -> None:
        for name, hint in typing.get_type_hints(Settings).items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, _checked(name, value, hint))

    @classmethod
    def _from_mapping(cls, values: Mapping[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in values.keys() - known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"There are: {', '.join(known)}."
            raise ValueError(f"There is no setting {name!r}. {hint}")
        return cls(**values)


_MAY_BE_ZERO = (
    "seed",
    "shift",
    "rotate",
    "zoom",
    "jitter",
    "weight_decay",
    "reconstruction_weight",
)
_BELOW = {"zoom": 1, "jitter": 1, "rotate": 181, "shift": 512, "seed": 2**32, "steps": 2**31}


def _checked(name: str, value: Any, hint: Any) -> Any:
    """A setting as a plain Python value of its declared type."""
    kind = typing.get_args(hint)[0]
    if typing.get_origin(kind) is Literal:
        if value not in (choices := typing.get_args(kind)):
            raise ValueError(f"{name} must be one of {', '.join(choices)}, but is {value!r}.")
        return value
    if typing.get_origin(kind) is tuple:
        values = list(value) if isinstance(value, list | tuple) else [value]
        if name == "image_size" and len(values) == 1:
            values *= 2
        return tuple(map(int, per_axis(name, values, 2 if name == "image_size" else len(values))))
    if kind is bool and not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, but is {value!r}.")
    if kind is int:
        check_count(name, value, 0 if name in _MAY_BE_ZERO else 1)
    if kind is float:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not is_number or not (value > 0 or (value == 0 and name in _MAY_BE_ZERO)):
            least = "0 or more" if name in _MAY_BE_ZERO else "above 0"
            raise ValueError(f"{name} must be a number, {least}, but is {value!r}.")
    if not value < (limit := _BELOW.get(name, math.inf)):
        raise ValueError(f"{name} must be below {limit}, but is {value!r}.")
    return kind(value)


def read_config_file(path: Path) -> dict[str, Any]:
    """The keys of a TOML or JSON file, which may be spelt with hyphens like the flags."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        values = json.loads(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
    except ValueError as error:
        raise ValueError(f"{path} is not valid TOML or JSON: {error}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold settings by name, such as: steps = 1000")
    return {name.replace("-", "_"): value for name, value in values.items()}
