"""The description of a network for the trainer, which each network's own file gives."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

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

    network: Any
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


# Of a network whose control pools in place of routing.
POOLING_HEADS = {"shared": (), "average_pool": (*_OF_CAPSULES, "depth")}
PLAIN_HEADS = {"shared": (), "plain": _OF_CAPSULES}
