"""What `train` was asked for, and the data set that goes with it."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from capsjax import data as sources
from capsjax import nn
from capsjax._checks import InputError
from capsjax._runs import (
    DATA_SETTINGS,
    Code,
    Run,
    Settings,
    data_options,
    describe_rule,
    load_run,
    open_folder,
)
from capsjax.data import Dataset
from capsjax.training._presets import ARCHITECTURE, OF_OPTIMIZER, preset_of, with_preset

_ENLARGED_SIDE = 28
_OF_ONE_RUN = (
    "steps",
    "epochs",
    "checkpoint_every",
    "folds",
    "freeze",
    "init_from",
    "class_weights",
)


def as_json(value: Any) -> Any:
    """A value as it will read back from a file."""
    return json.loads(json.dumps(value))


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments that decide a run's result."""

    given: Settings
    code: Code
    data: Any
    data_dir: str | os.PathLike[str] | None
    masks: Any
    rule: nn.Routing | None = None  # A built-in one, with options that settings cannot name.
    inherited: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    parent: Run | None = None  # The run of `init_from`.

    @classmethod
    def of(
        cls, data: Any, data_dir: Any, masks: Any, code: Code, settings: dict[str, Any]
    ) -> "Request":
        """Tell the settings that are code from those that can be stored."""
        rule = None
        if callable(settings.get("loss")):
            code = dataclasses.replace(code, loss=settings.pop("loss"))
        if not isinstance(routing := settings.get("routing"), str | None):
            if not isinstance(routing, nn.Routing):
                raise InputError(
                    f"routing must be a name or a rule, such as nn.EMRouting(), but is {routing!r}."
                )
            if settings.get("iterations") is not None:
                raise InputError(
                    "Give iterations to the rule itself, as in nn.EMRouting(iterations=2)."
                )
            settings["routing"] = describe_rule(routing)["name"]
            rule = routing if settings["routing"] else None
            code = dataclasses.replace(code, routing=None if rule else routing)
        if code.optimizer is not None and not all(
            hasattr(code.optimizer, x) for x in ("init", "update")
        ):
            raise InputError("optimizer must be an Optax transformation, such as optax.adam(1e-3).")
        if code.model is not None and not callable(code.model):
            raise InputError(
                "model must be a function (input_shape, num_classes, *, rngs). Name a built-in "
                "network with preset=."
            )
        if isinstance(settings.get("init_from"), Run):
            settings["init_from"] = settings["init_from"].path
        return cls(Settings._from_mapping(settings), code, data, data_dir, masks, rule)

    @property
    def settings(self) -> Settings:
        """What was given, over what the run of `init_from` passes on."""
        return Settings(**{**self.inherited, **self.given._given()})

    @property
    def filled(self) -> Settings:
        """The settings with the preset's, as far as they are known without the data."""
        has_masks = self.masks is not None or getattr(self.data, "_masks", None) is not None
        return with_preset(self.settings, self.code, has_masks)

    def as_stored(self) -> dict[str, Any]:
        """The `requested` of `config.json`."""
        rule = {"routing_options": describe_rule(self.rule)["options"]} if self.rule else {}
        return as_json(self.given._given() | rule)

    def where(self) -> dict[str, Any]:
        """The data's name and place, as `config.json` holds them."""
        name = os.fspath(self.data) if isinstance(self.data, str | os.PathLike) else None
        return {
            "name": name,
            "source": name if sources._is_name(self.data) else _absolute(name),
            "data_dir": _absolute(self.data_dir),
            "masks": _absolute(self.masks) if name else None,
        }

    def with_data_of(self, config: Mapping[str, Any] | None) -> "Request":
        """Where no data was named, take that of a run, or else the bundled digits."""
        if self.data is not None:
            return self
        if config is None:
            return dataclasses.replace(self, data="sample")
        if (stored := config["data"])["source"] is None:
            raise InputError("The run of init_from was trained on data from Python. Name the data.")
        return dataclasses.replace(
            self,
            data=stored["source"],
            data_dir=self.data_dir or stored["data_dir"],
            masks=stored["masks"],
        )

    def with_parent(self) -> "Request":
        """Open the run of `init_from`, and take its network and recipe unless others are named."""
        if (path := self.given.init_from) is None or self.parent is not None:
            return self.with_data_of(None)
        is_own = open_folder(path).read_config()["model"]["network"] is None
        parent = load_run(
            path, model=self.code.model if is_own else None, routing=self.code.routing
        )
        request = self.with_data_of(None if parent._is_pretrained else parent._config)
        stored, inherited = parent.settings._given(), {}
        if not self.code.model and self.given.preset in (None, parent.settings.preset):
            names = {
                "preset",
                "standardize",
                "reconstruction_weight",
                *ARCHITECTURE,
                *parent._config["requested"],
            }
            names -= {*_OF_ONE_RUN, *DATA_SETTINGS, "seed", "loss" if self.code.loss else ""}
            names -= set(OF_OPTIMIZER if self.code.optimizer else ())
            names -= {"iterations"} if self.given.routing or self.code.routing else set()
            inherited = {name: x for name, x in stored.items() if name in names}
            if not isinstance(request.data, Dataset) and parent.preprocessing.crop is None:
                inherited["image_size"] = parent.preprocessing.size
        if (
            parent._data["source"] is not None
            and request.where()["source"] == parent._data["source"]
        ):
            # Other splits of the same data would test on what the weights have seen.
            inherited |= {name: x for name, x in stored.items() if name in DATA_SETTINGS}
        return dataclasses.replace(request, inherited=inherited, parent=parent)

    def load(self, stored: Mapping[str, Any] | None, progress: bool) -> Dataset:
        """The data set; for a stored run, read and split as it was then."""
        filled = self.filled
        if not isinstance(dataset := self.data, Dataset):
            options = data_options(stored) if stored else filled._data_options()
            options = dataclasses.replace(options, progress=progress)
            dataset = sources._load_with(
                self.data, self.data_dir, self.masks, filled.seed or 0, options
            )
        else:
            own = dataclasses.replace(dataset._options, image_size=dataset.preprocessing.size)
            names = [
                x for x in DATA_SETTINGS if getattr(self.given, x) not in (None, getattr(own, x))
            ]
            names += ["data_dir"] * (self.data_dir is not None) + ["masks"] * (
                self.masks is not None
            )
            if names:
                raise InputError(
                    f"For a loaded data set, give {' and '.join(names)} to capsjax.data.load."
                )
        options, size = dataset._options, dataset.preprocessing.size
        if dataset._reload is None:
            return dataset
        if stored and data_options(stored).as_format_2 and not options.as_format_2:
            return dataset._reload(dataclasses.replace(options, like=data_options(stored).like))
        is_chosen = options.image_size is not None or options.like is not None
        if (
            not is_chosen
            and not self.code.model
            and min(size)
            < preset_of(
                with_preset(self.settings, self.code, dataset._masks is not None)
            ).least_side
        ):
            enlarged = tuple(min(512, round(side * _ENLARGED_SIDE / min(size))) for side in size)
            dataset = dataset._reload(dataclasses.replace(options, image_size=enlarged))
            note = (
                f"The images are enlarged from {size[0]}x{size[1]}, which is too small for the "
                "network."
            )
            return dataclasses.replace(dataset, notes=(*dataset.notes, note))
        return dataset


def _absolute(path: str | os.PathLike[str] | None) -> str | None:
    return None if path is None else str(Path(path).expanduser().absolute())
