"""The settings as flags, and as a config file."""

import dataclasses
import json
import tomllib
import typing
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tomli_w
import tyro

from capsjax._errors import InputError
from capsjax._settings import DATA_SETTINGS, PRESETS, Settings, describe_default, given_in
from capsjax._text import printable, read_text

_TYPES = typing.get_type_hints(Settings) | {
    "preset": Literal[*PRESETS] | None,
    "class_weights": tuple[str, ...] | None,
}
_SWITCHES = {f"--{name}".replace("_", "-") for name, kind in _TYPES.items() if kind == bool | None}


def default(text: str) -> Any:
    """Show a flag's real default in the help, in place of None."""
    return tyro.conf.arg(help_behavior_hint=f"(default: {text})")


def _flags(name: str, names: Iterable[str]) -> Any:
    """Settings that are not checked, so that flags and files get the same messages later."""
    fields = []
    for x in dataclasses.fields(Settings):
        hint = default(describe_default(x.name)) if x.name in names else tyro.conf.Suppress
        fields.append((x.name, Annotated[_TYPES[x.name], hint], None))
    body = {
        "__doc__": "Those left out come from the config file or the preset.",
        "__post_init__": lambda _: None,
    }
    return dataclasses.make_dataclass(
        name, fields, bases=(Settings,), namespace=body, frozen=True, kw_only=True
    )


if TYPE_CHECKING:
    Flags = Settings
    DataFlags = Settings
else:
    Flags, DataFlags = _flags("Flags", _TYPES), _flags("DataFlags", DATA_SETTINGS)


def given(flags: Any) -> dict[str, Any]:
    """The settings that were given as flags."""
    values = given_in(flags)
    if words := values.get("class_weights"):
        try:
            values["class_weights"] = [float(x) for word in words for x in word.split(",")]
        except ValueError:
            values["class_weights"] = " ".join(words)
    return values


def with_switches(args: Sequence[str]) -> list[str]:
    """Let `--flip True` and `--flip=false` stand for `--flip` and `--no-flip`."""
    found: list[str] = []
    for arg in args:
        name, _, value = arg.partition("=")
        for word in (name, value) if value and name.replace("_", "-") in _SWITCHES else (arg,):
            if (
                found
                and found[-1].replace("_", "-") in _SWITCHES
                and word.lower() in ("true", "false")
            ):
                found[-1] = found[-1] if word.lower() == "true" else f"--no-{found[-1][2:]}"
            else:
                found.append(word)
    return found


def config_text(sections: Mapping[str, Mapping[str, Any]]) -> str:
    """Settings as TOML, each group under a comment."""
    return "\n".join(
        f"# {printable(title)}\n{tomli_w.dumps(values)}" for title, values in sections.items()
    )


def read_config_file(path: Path) -> dict[str, Any]:
    """The keys of a TOML or JSON file, which may be spelt with hyphens like the flags."""
    text = read_text(path)[0]
    try:
        values = json.loads(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML or JSON: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold settings by name, such as: steps = 1000")
    return {name.replace("-", "_"): value for name, value in values.items()}
