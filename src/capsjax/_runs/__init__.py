"""The run folder: its format, migrations and checkpoints, and the shipped networks."""

from capsjax._runs._arrays import Arrays, Skeleton, arrays_of
from capsjax._runs._checkpoints import Checkpoints, DamagedError, State, named_arrays
from capsjax._runs._files import json_bytes, local_path, write_atomically
from capsjax._runs._folder import RunFolder
from capsjax._runs._network import Code, Model, Network, describe_rule, traits_of
from capsjax._runs._run import (
    Run,
    RunLike,
    as_run,
    data_options,
    load_run,
    make_run,
    open_folder,
    task_of,
)
from capsjax._runs._settings import DATA_SETTINGS, Resolved, Settings, resolved

__all__ = [
    "DATA_SETTINGS",
    "Arrays",
    "Checkpoints",
    "Code",
    "DamagedError",
    "Model",
    "Network",
    "Resolved",
    "Run",
    "RunFolder",
    "RunLike",
    "Settings",
    "Skeleton",
    "State",
    "arrays_of",
    "as_run",
    "data_options",
    "describe_rule",
    "json_bytes",
    "load_run",
    "local_path",
    "make_run",
    "named_arrays",
    "open_folder",
    "resolved",
    "task_of",
    "traits_of",
    "write_atomically",
]
