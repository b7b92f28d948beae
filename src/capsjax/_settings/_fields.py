"""The flat list of what a user can set, with each number's limits."""

import dataclasses
import difflib
import os
import typing
from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

from capsjax._errors import InputError, check_count, per_axis

if TYPE_CHECKING:
    from capsjax.data._options import Options

    RuleName = str
else:  # A test holds these to the table of rules.
    RuleName = Literal[
        "uniform", "dynamic", "em", "variational-bayes", "self-attention", "inverted-attention",
        "self", "heinsen",
    ]  # fmt: skip

_STEPS = 2**31 - 1


def _within(least: float, most: float, *, above: bool = False, below: bool = False) -> Any:
    """A number's field. With `above` or `below`, that limit is itself excluded."""
    return dataclasses.field(default=None, metadata={"limits": (least, most, above, below)})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of a run. None leaves one to the preset."""

    preset: str | None = None
    """The network and its training recipe."""
    routing: RuleName | None = None
    """The rule of every routed layer."""
    iterations: int | None = _within(1, 1000)
    """The routing iterations, for a rule that iterates."""
    channels: int | None = _within(1, 65_536)
    """The channels of the first convolution (matrix presets, capsnet, residual, unet, points)."""
    types: tuple[int, ...] | None = _within(1, 4096)
    """The capsule types per layer: three numbers for matrix presets, two for residual, else one."""
    depth: int | None = _within(0, 100)
    """The routed layers with a skip connection in residual; the layers of attention in points."""
    width: float | None = _within(0, 16, above=True)
    """The size of segcaps, as a share of the paper's."""
    head: Literal["shared", "max_pool", "average_pool", "plain"] | None = None
    """The class layer: max_pool for a matrix preset; or a control, average_pool or plain."""
    coordinate_addition: bool | None = None
    """Whether the shared head adds positions to the votes."""
    backbone: str | None = None
    """Put capsules on an ImageNet network: resnet18, resnet50, or the .safetensors file of one."""
    freeze: bool | None = None
    """Leave the backbone, or else the layers below the capsules, as they start."""
    init_from: str | None = None
    """Start from the weights of another run, or of pretrained:NAME."""
    standardize: bool | None = None
    """Have the network scale each channel to the training images' mean 0 and variance 1."""
    task: Literal["classification", "regression", "segmentation"] | None = None
    """regression takes the labels as numbers to predict."""
    axes: str | None = None
    """An array's axes, as in ncl: n examples, c channels, l length, p points, and d, h, w."""
    scale_each: bool | None = None
    """Scale each example by its own statistics."""
    image_size: tuple[int, ...] | None = None
    """Resize the images to one side, or to a height and a width."""
    pixel_range: tuple[float, ...] | None = None
    """The pixel values of black and of white."""
    path_column: tuple[str, ...] | None = None
    """A table's column of files, by its heading or its number from 1; several are channels."""
    example_column: tuple[str, ...] | None = None
    """A table's column that the rows of one signal share. axes says what a row is: nlc or ncl."""
    label_column: tuple[str, ...] | None = None
    """A table's column of labels, or its 0/1 columns. For folders, the classes' level: 1 or 2."""
    label_pattern: str | None = None
    """A regular expression on each file's path, whose first group is its class or its number."""
    split_column: str | None = None
    """A table's column of splits or folds, or none."""
    group_column: str | None = None
    """The column or array of patients or other groups, which each stay in one split; or none."""
    group_pattern: str | None = None
    """A regular expression on each file's path, whose first group names its patient or group."""
    ignore_label: int | str | None = None
    """The masks' value for pixels that count for nothing: a number, a colour (#rrggbb), or none."""
    background: int | str | None = None
    """The masks' value that the mean Dice and IoU leave out, or none."""
    unmasked: Literal["skip", "background"] | None = None
    """What to do with an image that has no mask: leave it out, or take it as all background."""
    crop_size: int | None = None
    """The side of crops and tiles with masks; else of a signal's windows or a volume's middle."""
    validation_share: float | None = None
    """The share of the images to hold out for validation; 0 for none, to keep the last weights."""
    test_share: float | None = None
    """The same for testing; 0 for no test split. Both are for data that lacks that split."""
    holdout: Literal["runs", "random"] | None = None
    """Hold out runs of neighbours and drop their training copies; or scattered examples."""
    folds: int | None = _within(2, 100)
    """Cross-validate: train this many runs, each tested on its own fold of the training split."""
    steps: int | None = _within(1, _STEPS)
    """The length of the run in steps."""
    epochs: float | None = _within(0, 10**6, above=True)
    """The length of the run in passes over the training split, in place of steps."""
    batch_size: int | None = _within(1, 2**20)
    """The examples per step, over all devices and hosts."""
    accumulate: int | None = _within(1, 2**20)
    """Work through each batch in this many parts, to save memory."""
    learning_rate: float | None = _within(0, 1e30, above=True)
    """The peak rate, reached after 5% of the steps and followed by a cosine to 0."""
    muon: bool | None = None
    """Move the kernels of convolutions and routed layers with Muon, in place of AdamW."""
    capsule_rate_factor: float | None = _within(0, 10**6, above=True)
    """How many times faster than the rest the matrices that make the votes learn."""
    weight_decay: float | None = _within(0, 10**6)
    """Decoupled weight decay on the kernels."""
    loss: (
        Literal["margin", "spread", "cross-entropy", "dice", "squared-error", "absolute-error"]
        | None
    ) = None
    """The loss. dice, for masks, is cross-entropy plus 1 less the soft Dice."""
    class_weights: str | tuple[float, ...] | None = _within(0, 10**6)
    """balanced, or the weight of each class in the loss, in the order of the classes."""
    select_by: Literal["accuracy", "balanced_accuracy", "auroc", "loss", "dice", "r2"] | None = None
    """The validation figure that picks the best checkpoint."""
    patience: int | None = _within(1, _STEPS)
    """Stop after this many validations in a row that do not improve on that figure."""
    reconstruction_weight: float | None = _within(0, 10**6)
    """The weight of the reconstruction loss. Above 0, the network gets a decoder."""
    pose_weight: float | None = _within(0, 10**6)
    """For points: the weight of the loss that has two samples of one object give one pose."""
    shift: int | None = _within(0, 511)
    """Shift training images by up to this many pixels."""
    rotate: float | None = _within(0, 181, below=True)
    """Rotate training images by up to this many degrees."""
    zoom: float | None = _within(0, 1, below=True)
    """Stretch or shrink each axis of training images by up to this share."""
    flip: bool | None = None
    """Mirror half of the training images left to right."""
    jitter: float | None = _within(0, 1, below=True)
    """Change contrast by up to this share, and brightness by up to half of it."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The precision of convolutions and votes. Parameters and routing statistics stay float32."""
    seed: int | None = _within(0, 2**32 - 1)
    """The seed of the weights, batch order, augmentation and generated data."""
    log_every: int | None = _within(1, _STEPS)
    """The steps between rows of metrics."""
    checkpoint_every: int | None = _within(1, _STEPS)
    """The steps between validations, each of which saves a checkpoint."""

    def __post_init__(self) -> None:
        options = options_of(self)
        for field in dataclasses.fields(Settings):
            value = getattr(self, field.name)
            if field.name in DATA_SETTINGS:
                value = getattr(options, field.name)
            elif value is not None:
                value = _checked(field, value)
            object.__setattr__(self, field.name, value)


if TYPE_CHECKING:

    class Resolved(Settings):
        """Settings that a preset has filled in. At run time they are plain `Settings`."""

        steps: int
        batch_size: int
        accumulate: int
        seed: int
        log_every: int
        checkpoint_every: int
        select_by: Literal["accuracy", "balanced_accuracy", "auroc", "loss", "dice", "r2"]
        shift: int
        rotate: float
        zoom: float
        flip: bool
        jitter: float

else:
    Resolved = Settings


_NAMES = [field.name for field in dataclasses.fields(Settings)]
# The settings that `data.load` takes too, and those that decide the splits.
DATA_SETTINGS = tuple(_NAMES[_NAMES.index("task") : _NAMES.index("folds")])
SPLIT_SETTINGS = (
    "split_column",
    "group_column",
    "group_pattern",
    "validation_share",
    "test_share",
    "holdout",
)


def options_of(settings: Settings) -> "Options":
    """How the settings have the data read."""
    from capsjax.data._options import make_options

    return make_options(**{name: getattr(settings, name) for name in DATA_SETTINGS})


def given_in(settings: Settings) -> dict[str, Any]:
    """The settings that are not None."""
    return {name: x for name, x in vars(settings).items() if x is not None}


def settings_from(values: Mapping[str, Any]) -> Resolved:
    """Settings from their names, which may be misspelt."""
    for name in values.keys() - _NAMES:
        close = difflib.get_close_matches(name, _NAMES, 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"There are: {', '.join(_NAMES)}."
        raise InputError(f"There is no setting {name!r}. {hint}")
    return Resolved(**values)


def _checked(field: dataclasses.Field[Any], value: Any) -> Any:
    """A setting as a plain Python value of its declared type."""
    name = field.name
    kind = typing.get_args(field.type)[0]
    limits = field.metadata.get("limits", ())
    if name == "class_weights":
        if isinstance(value, str) and value == "balanced":
            return value
        if isinstance(value, str) or not hasattr(value, "__len__") or not any(value):
            raise InputError(
                f"{name} must be balanced or a number for each class, but is {value!r}."
            )
        return tuple(_number(name, x, *limits) for x in value)
    if typing.get_origin(kind) is Literal:
        if name == "select_by" and isinstance(value, str):
            value = value.lower().replace("-", "_").replace(" ", "_")
        if value not in typing.get_args(kind):
            raise InputError(
                f"{name} must be one of {', '.join(typing.get_args(kind))}, but is {value!r}."
            )
        return value
    if typing.get_origin(kind) is tuple:
        values = list(value) if isinstance(value, list | tuple) else [value]
        check_count(name, max(per_axis(name, values, len(values)), default=0), *limits[:2])
        return tuple(map(int, values))
    if kind is float:
        return _number(name, value, *limits)
    if kind is int:
        check_count(name, value, *limits[:2])
        return int(value)
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, kind):
        raise InputError(
            f"{name} must be {'true or false' if kind is bool else 'text'}, but is {value!r}."
        )
    return value


def _number(name: str, value: Any, least: float, most: float, above: bool, below: bool) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not (value > least if above else value >= least):
        wanted = f"above {least}" if above else f"{least} or more"
        raise InputError(f"{name} must be a number, {wanted}, but is {value!r}.")
    if value >= most if below else value > most:
        raise InputError(
            f"{name} must be {'below' if below else 'at most'} {most:,}, but is {value!r}."
        )
    return float(value)
