"""Everything that decides a run's result."""

import dataclasses
import difflib
import os
import typing
from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, Self

from capsjax import data
from capsjax._checks import InputError, check_count, per_axis
from capsjax.routing import RULES

if TYPE_CHECKING:
    RuleName = str
else:
    RuleName = Literal[*RULES]

# The settings that `data.load` takes too.
DATA_SETTINGS = (
    "image_size", "path_column", "label_column", "split_column", "group_column", "pixel_range",
    "validation_share", "test_share",
)  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of a run. None leaves one to the preset."""

    preset: str | None = None
    """The network and its training recipe."""
    routing: RuleName | None = None
    """The rule of every routed layer."""
    iterations: int | None = None
    """The routing iterations, for a rule that iterates."""
    channels: int | None = None
    """The channels of the first convolution (matrix presets, capsnet, residual and unet)."""
    types: tuple[int, ...] | None = None
    """The capsule types per layer: three numbers for matrix presets, two for residual, else one."""
    depth: int | None = None
    """The routed layers with a skip connection in residual."""
    width: float | None = None
    """The size of segcaps, as a share of the paper's."""
    head: Literal["shared", "max_pool", "average_pool"] | None = None
    """The class layer: max_pool for a matrix preset; average_pool, the control, for the others."""
    coordinate_addition: bool | None = None
    """Whether the shared head adds positions to the votes."""
    backbone: str | None = None
    """Put capsules on an ImageNet network: resnet18, resnet50, or the .safetensors file of one."""
    freeze: bool | None = None
    """Train only the capsules, and leave the backbone or the layers below them as they start."""
    init_from: str | None = None
    """Start from the weights of another run, or of pretrained:NAME."""
    standardize: bool | None = None
    """Have the network scale each channel to the training images' mean 0 and variance 1."""
    image_size: tuple[int, ...] | None = None
    """Resize the images to one side, or to a height and a width."""
    pixel_range: tuple[float, ...] | None = None
    """The pixel values of black and of white."""
    path_column: str | None = None
    """A table's column of images, by its heading or its number from 1."""
    label_column: tuple[str, ...] | None = None
    """A table's column of labels, or its 0/1 columns. For folders, the classes' level: 1 or 2."""
    split_column: str | None = None
    """A table's column of splits, or none."""
    group_column: str | None = None
    """A table's column of patients or other groups, each of which stays in one split."""
    validation_share: float | None = None
    """The share of the images to hold out for validation, if the data has no such split."""
    test_share: float | None = None
    """The same for testing; 0 for no test split."""
    folds: int | None = None
    """Cross-validate: train this many runs, each tested on its own fold of the training split."""
    steps: int | None = None
    """The length of the run in steps."""
    epochs: float | None = None
    """The length of the run in passes over the training split, in place of steps."""
    batch_size: int | None = None
    """The examples per step, over all devices and hosts."""
    accumulate: int | None = None
    """Work through each batch in this many parts, to save memory."""
    learning_rate: float | None = None
    """The peak rate, reached after 5% of the steps and followed by a cosine to 0."""
    muon: bool | None = None
    """Move the kernels of convolutions and routed layers with Muon, in place of AdamW."""
    capsule_rate_factor: float | None = None
    """How many times faster than the rest the matrices that make the votes learn."""
    weight_decay: float | None = None
    """Decoupled weight decay on the kernels."""
    loss: Literal["margin", "spread", "cross-entropy", "dice"] | None = None
    """The loss. dice, for masks, is cross-entropy plus 1 less the soft Dice."""
    class_weights: str | tuple[float, ...] | None = None
    """balanced, or the weight of each class in the loss, in the order of the classes."""
    select_by: Literal["accuracy", "balanced_accuracy", "auroc", "loss", "dice"] | None = None
    """The validation figure that picks the best checkpoint."""
    patience: int | None = None
    """Stop after this many validations in a row that do not improve on that figure."""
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
    """The seed of the weights, batch order, augmentation and generated data."""
    log_every: int | None = None
    """The steps between rows of metrics."""
    checkpoint_every: int | None = None
    """The steps between validations, each of which saves a checkpoint."""

    def __post_init__(self) -> None:
        for name, hint in _HINTS.items():
            if (value := getattr(self, name)) is not None and name not in DATA_SETTINGS:
                object.__setattr__(self, name, _checked(name, value, hint))
        options = self._data_options()
        for name in DATA_SETTINGS:
            object.__setattr__(self, name, getattr(options, name))

    def _data_options(self) -> data._Options:
        given = {name: getattr(self, name) for name in DATA_SETTINGS}
        if isinstance(size := given["image_size"], list | tuple) and len(size) == 1:
            given["image_size"] = size[0]
        return data._make_options(**given)

    def _given(self) -> dict[str, Any]:
        return {name: x for name, x in dataclasses.asdict(self).items() if x is not None}

    @classmethod
    def _from_mapping(cls, values: Mapping[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in values.keys() - known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"There are: {', '.join(known)}."
            raise InputError(f"There is no setting {name!r}. {hint}")
        return cls(**values)


if TYPE_CHECKING:

    class Resolved(Settings):
        """Settings that a preset has filled in. At run time they are plain `Settings`."""

        steps: int
        batch_size: int
        accumulate: int
        seed: int
        log_every: int
        checkpoint_every: int
        select_by: Literal["accuracy", "balanced_accuracy", "auroc", "loss", "dice"]
        shift: int
        rotate: float
        zoom: float
        flip: bool
        jitter: float

else:
    Resolved = Settings


def resolved(values: Mapping[str, Any]) -> Resolved:
    """The settings that a run's `config.json` holds."""
    return Resolved._from_mapping(values)


_HINTS = typing.get_type_hints(Settings)
_MAY_BE_ZERO = (
    "seed",
    "shift",
    "rotate",
    "zoom",
    "jitter",
    "weight_decay",
    "depth",
    "reconstruction_weight",
)
_STEPS = 2**31 - 1
_LIMITS: dict[str, Any] = {
    "iterations": 1000, "channels": 65_536, "types": 4096, "depth": 100, "width": 16,
    "folds": 100, "steps": _STEPS, "epochs": 10**6, "batch_size": 2**20, "accumulate": 2**20,
    "learning_rate": 1e30, "capsule_rate_factor": 10**6, "weight_decay": 10**6,
    "class_weights": 10**6, "patience": _STEPS, "reconstruction_weight": 10**6, "shift": 511,
    "rotate": 181, "zoom": 1, "jitter": 1, "seed": 2**32 - 1, "log_every": _STEPS,
    "checkpoint_every": _STEPS,
}  # fmt: skip


def _checked(name: str, value: Any, hint: Any) -> Any:
    """A setting as a plain Python value of its declared type."""
    kind = typing.get_args(hint)[0]
    if name == "class_weights":
        if isinstance(value, str) and value == "balanced":
            return value
        if isinstance(value, str) or not hasattr(value, "__len__") or not any(value):
            raise InputError(
                f"{name} must be balanced or a number for each class, but is {value!r}."
            )
        return tuple(_number(name, x, may_be_zero=True) for x in value)
    if typing.get_origin(kind) is Literal:
        if name == "select_by" and isinstance(value, str):
            value = value.lower().replace("-", "_").replace(" ", "_")
        if value not in (choices := typing.get_args(kind)):
            raise InputError(f"{name} must be one of {', '.join(choices)}, but is {value!r}.")
        return value
    if typing.get_origin(kind) is tuple:
        values = list(value) if isinstance(value, list | tuple) else [value]
        check_count(name, max(per_axis(name, values, len(values)), default=0), 1, _LIMITS[name])
        return tuple(map(int, values))
    if kind is int:
        least = 2 if name == "folds" else int(name not in _MAY_BE_ZERO)
        check_count(name, value, least, _LIMITS[name])
    elif kind is float:
        return _number(name, value, may_be_zero=name in _MAY_BE_ZERO)
    elif not isinstance(
        value := os.fspath(value) if isinstance(value, os.PathLike) else value, kind
    ):
        raise InputError(
            f"{name} must be {'true or false' if kind is bool else 'text'}, but is {value!r}."
        )
    return kind(value)


def _number(name: str, value: Any, *, may_be_zero: bool) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not (value > 0 or (value == 0 and may_be_zero)):
        least = "0 or more" if may_be_zero else "above 0"
        raise InputError(f"{name} must be a number, {least}, but is {value!r}.")
    is_open = name in ("zoom", "jitter", "rotate")
    if value > (limit := _LIMITS[name]) or (is_open and value == limit):
        raise InputError(
            f"{name} must be {'below' if is_open else 'at most'} {limit:,}, but is {value!r}."
        )
    return float(value)
