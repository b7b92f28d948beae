"""What a user can set, and the presets that fill in the rest. Importing it loads no JAX."""

# ruff: noqa: F401
from capsjax._settings._fields import (
    DATA_SETTINGS,
    SPLIT_SETTINGS,
    Resolved,
    Settings,
    given_in,
    options_of,
    settings_from,
)
from capsjax._settings._named_sets import NAMED_SETS
from capsjax._settings._presets import COMMON, OWN_MODEL, PRESETS, Preset, describe_default
