"""All that decides a run's result, as one value. `config.json` holds it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from capsjax._settings import Resolved
from capsjax._tasks import TASKS, AnyTargets, Loss, Objective, Task
from capsjax.data import Preprocessing
from capsjax.data._listing import Layout
from capsjax.data._options import Options
from capsjax.data._source import Place


@dataclasses.dataclass(frozen=True, kw_only=True)
class RuleSpec:
    """A built-in rule by its name and options, or a user's own by its class."""

    name: str | None
    options: Mapping[str, Any]
    class_name: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A network.

    Attributes:
        network: The name of a built-in one, or None for a user's own.
        options: The arguments of a built-in one.
        routing: Its rule.
        standardize: Its input channels' means, and their deviations.
        class_name: The class of a user's own.
        traits: The plain numbers in a user's code, which can say how other code differs.
        outputs: What a user's code gave for made-up weights and images, which shows that it does.
        advice: What to tell a user whose code gives other outputs than that.
    """

    network: str | None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    routing: RuleSpec | None = None
    standardize: tuple[tuple[float, ...], ...] | None = None
    class_name: str | None = None
    traits: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    outputs: tuple[float, ...] | None = None
    advice: str = ""

    @property
    def has_own_rule(self) -> bool:
        """Whether a built-in network has a user's rule."""
        return self.routing is not None and self.routing.name is None


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSpec:
    """The data as it was named and where it first was, how it is read, and its fingerprint."""

    name: str | None
    place: Place
    options: Options
    fingerprint: str
    layout: Layout = dataclasses.field(default_factory=Layout)
    migrated_from: int | None = None  # The format of an older run, for the migrations.


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSpec:
    """A run. Nothing in it is left to a preset.

    Attributes:
        requested: The settings as they were given.
        required: Those of them that the preset would have filled in otherwise.
        own: For a user's optimiser or loss, a number that it gave on made-up input.
        muon_moves_convolutions: Whether `muon` moves them as well as the routed layers.
        validates_as_tested: Whether validation measures as the test does, at the masks' own size.
    """

    capsjax_version: str
    requested: Mapping[str, Any]
    required: tuple[str, ...]
    settings: Resolved
    model: ModelSpec
    data: DataSpec
    targets: AnyTargets
    class_weights: tuple[float, ...] | None
    preprocessing: Preprocessing
    own: Mapping[str, float]
    muon_moves_convolutions: bool
    validates_as_tested: bool = True

    def task(self, loss: Loss | None = None) -> Task:
        """The run's task. Only training needs its loss, if that is a user's own."""
        kind, settings = TASKS[self.targets.task], self.settings
        objective = Objective(
            loss or settings.loss or kind.losses[0],
            self.class_weights,
            settings.reconstruction_weight or 0.0,
            settings.select_by,
        )
        return kind(self.targets, objective)
