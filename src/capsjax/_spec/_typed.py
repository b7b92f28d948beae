"""Reads and compares frozen values by their fields' types, with no code for any one of them."""

import contextlib
import dataclasses
import json
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal


def from_json(hint: Any, value: Any) -> Any:
    """A JSON value as a type. It raises `TypeError` or `ValueError` if it is none."""
    kind = typing.get_origin(hint) or hint
    arguments = typing.get_args(hint)
    if kind in (types.UnionType, typing.Union):
        for choice in arguments:
            with contextlib.suppress(TypeError):
                return from_json(choice, value)
    elif dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = typing.get_type_hints(kind)
        return hint(**{name: from_json(hints.get(name, Any), x) for name, x in value.items()})
    elif kind is Mapping and isinstance(value, dict):
        return {name: from_json(arguments[1], x) for name, x in value.items()}
    elif isinstance(value, list) and kind is tuple:
        return tuple(from_json(arguments[0], x) for x in value)
    elif isinstance(value, list) and hasattr(kind, "_fields"):
        return hint(*value)
    elif kind is Any or type(value) is kind or (kind is Literal and value in arguments):
        return value
    elif kind is float and type(value) is int:
        return float(value)
    raise TypeError(f"{value!r:.60} is no {getattr(hint, '__name__', hint)}")


def flattened(value: Any, prefix: str = "") -> dict[str, Any]:
    """The plain values within a value, as they read back from JSON, by names such as `a.b`."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if not isinstance(value, Mapping):
        return {prefix.removesuffix("."): json.loads(json.dumps(value))}
    return {
        k: x for name, item in value.items() for k, x in flattened(item, f"{prefix}{name}.").items()
    }


def differences(there: object, here: object) -> list[str]:
    """Where a value departs from a stored one, in words. What it leaves out is no departure."""
    stored = flattened(there)
    changed = {name: x for name, x in flattened(here).items() if stored.get(name) != x}
    return [f"{name} is {stored.get(name)} there and {x} here" for name, x in changed.items()]
