"""What a run is: its settings, the presets that fill them in, and the `RunSpec` that results."""

# ruff: noqa: F401
from capsjax._settings import (
    DATA_SETTINGS,
    PRESETS,
    SPLIT_SETTINGS,
    Resolved,
    Settings,
    describe_default,
    given_in,
    options_of,
    settings_from,
)
from capsjax._spec._code import Code, Model, describe_rule
from capsjax._spec._fill import blueprint_of, fill, inherited_from, resolve_settings
from capsjax._spec._resolve import Request, resolve
from capsjax._spec._spec import RuleSpec, RunSpec
from capsjax._spec._typed import differences, flattened, from_json
