"""The table of networks, with what the trainer must know of each."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from capsjax import models
from capsjax.models._classifier import Network

# The settings of routed layers, beside the rule itself.
_OF_ROUTING = ("iterations", "capsule_rate_factor")
_OF_CAPSULES = ("routing", *_OF_ROUTING, "types", "coordinate_addition", "reconstruction_weight")


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A network's options. Its constructor's arguments are the settings of the same names.

    Attributes:
        network: Its class.
        task: What it is for.
        heads: Its choices of `head`, each with the settings that are then of no use.
        least_side: Smaller images are enlarged for it.
        takes_squares: Whether images are padded to squares for it, and never stretched.
        takes_arrays: Whether the trainer gives it signals, volumes and bands too.
        takes_points: Whether its examples are point clouds.
        fixed: The arguments that no setting changes.
        scalars: The arguments that take the one number of a setting that is a tuple.
    """

    network: type[Network]
    task: str = "classification"
    heads: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    least_side: int = 1
    takes_squares: bool = False
    takes_arrays: bool = False
    takes_points: bool = False
    fixed: tuple[str, ...] = ()
    scalars: tuple[str, ...] = ()

    @property
    def arguments(self) -> set[str]:
        """The names of the constructor's options."""
        return inspect.signature(self.network.__init__).parameters.keys() - set(self.fixed)

    def settings(self, head: str | None) -> set[str]:
        """The settings that make a difference to the network with one of its heads."""
        names = self.arguments
        if "routing" in names:
            names.update(_OF_ROUTING)
        if "decoder" in names:
            names.add("reconstruction_weight")
        if self.takes_points:
            names.add("pose_weight")
        elif "backbone" not in names:  # A backbone scales its input itself.
            names.add("standardize")
        return names - set(self.heads.get(str(head), ()))

    def options(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The constructor's options among some values."""
        options = {k: x for k, x in values.items() if k in self.arguments and x is not None}
        return options | {name: options[name][0] for name in self.scalars}


# The heads of a network whose control pools in place of routing.
_POOLING = {"shared": (), "average_pool": (*_OF_CAPSULES, "depth")}

_ROWS = (
    Blueprint(models.BackboneCapsNet, heads=_POOLING),
    Blueprint(
        models.BackboneSegmenter, task="segmentation", heads={"shared": (), "plain": _OF_CAPSULES}
    ),
    Blueprint(models.CapsNet, least_side=17, scalars=("types",)),
    Blueprint(models.CNN, least_side=16, fixed=("channels",), takes_arrays=True),
    Blueprint(models.EfficientCapsNet, least_side=11),
    Blueprint(
        models.MatrixCapsNet,
        heads={"shared": (), "max_pool": ("coordinate_addition",)},
        least_side=17,
        takes_arrays=True,
    ),
    Blueprint(models.OrientedCapsNet, heads=_POOLING, least_side=16, takes_squares=True),
    Blueprint(
        models.PointCapsNet,
        heads={"shared": (), "average_pool": ("routing", *_OF_ROUTING, "pose_weight")},
        takes_points=True,
    ),
    Blueprint(models.ResidualCapsNet, heads=_POOLING, takes_arrays=True),
    Blueprint(models.SegCaps, task="segmentation", takes_arrays=True),
    Blueprint(models.UNet, task="segmentation", takes_arrays=True),
)
# By the names that run folders store.
BLUEPRINTS = {row.network.__name__: row for row in _ROWS}
