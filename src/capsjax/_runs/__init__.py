"""The run folder: its format, migrations and checkpoints, and the shipped networks."""

# ruff: noqa: F401
from capsjax._runs._arrays import Arrays, Skeleton, arrays_of, modules_of
from capsjax._runs._checkpoints import Checkpoints, State
from capsjax._runs._data import StoredData, leak_notes, reading_of, terms_of
from capsjax._runs._folder import RunFolder
from capsjax._runs._network import RunNetwork
from capsjax._runs._pretrained import is_pretrained
from capsjax._runs._run import (
    Run,
    RunLike,
    RunsLike,
    as_run,
    as_runs,
    data_of,
    home_of,
    load_run,
    make_run,
    open_folder,
    outputs_of,
    spec_of,
)
