"""The .ts and .arff files of the UCR and UEA archives, with a line for each signal."""

import io
import re
from pathlib import Path

import numpy as np

from capsjax._errors import InputError
from capsjax._text import read_text
from capsjax.data._cells import ColumnError
from capsjax.data._label_cells import tidy
from capsjax.data._listing import Label, Listing
from capsjax.data._options import Options
from capsjax.data._preprocessing import without_padding
from capsjax.data._sources._arrays import examples_in, labelled
from capsjax.data._sources._columns import NoLabelsError


def read_ts(path: Path, options: Options, *, needs_labels: bool = True) -> Listing:
    """Read a .ts file, in which colons part channels and target. Its libraries need Numba."""
    head, *body = re.split(r"(?im)^@data\s*$", read_text(path)[0])
    tags = {k.lower(): x.lower() for k, x in re.findall(r"(?m)^@(\w+)\s+(\S+)", head)}
    if len(body) != 1 or tags.get("timestamps") == "true":
        raise InputError(f"{path} has no @data line, or has time stamps, which are not read.")
    has_labels = "true" in (tags.get("classlabel"), tags.get("targetlabel"))
    signals, labels = [], []
    for number, line in enumerate(body[0].splitlines(), head.count("\n") + 1):
        if not line.strip() or line.startswith("#"):
            continue
        parts = line.strip().split(":")
        labels += [parts.pop()] if has_labels else []
        try:
            channels = [np.array(x.replace("?", "nan").split(","), np.float32) for x in parts]
            signal = np.full((max(map(len, channels)), len(channels)), np.nan, np.float32)
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}.") from None
        for column, channel in zip(signal.T, channels, strict=True):
            column[: len(channel)] = channel
        signals.append(signal)
    listing = _listing(path, signals, labels, options, needs_labels)
    return listing.replace(read={"task": "regression"} if tags.get("targetlabel") == "true" else {})


def read_arff(path: Path, options: Options, *, needs_labels: bool = True) -> Listing:
    """The last attribute is the target. The others are steps, or one relation of channels."""
    from scipy.io import arff

    try:
        records, about = arff.loadarff(io.StringIO(read_text(path)[0]))
        *names, target = about.names()
        if about[names[0]][0] == "relational" and len(names) == 1:
            signals = [np.array(x.tolist(), np.float32).T for x in records[names[0]]]
        else:
            signals = [*np.array(records[names].tolist(), np.float32)[..., None]]
    except Exception as error:  # The parser raises many kinds.
        raise InputError(f"Cannot read {path} as signals and then a target: {error}.") from None
    labels = [x.decode() if isinstance(x, bytes) else str(x) for x in records[target].tolist()]
    return _listing(path, signals, labels, options, needs_labels)


def _listing(
    path: Path, signals: list[np.ndarray], labels: list[str], options: Options, needs_labels: bool
) -> Listing:
    if options.names_columns or options.label_column or options.axes:
        raise ColumnError(f"{path} says what its values are, so it takes no columns and no axes.")
    known = [x not in ("?", "nan") for x in labels]
    if not signals or (needs_labels and not any(known)):
        raise NoLabelsError(f"{path} has no examples with labels.")
    examples = examples_in([*map(without_padding, signals)])
    targets: list[Label | None] = [None] * len(signals) if needs_labels else [()] * len(signals)
    for k in np.flatnonzero(known) if needs_labels else ():
        targets[k] = (tidy(labels[k]),)
    return labelled(examples, targets, ["train"] * len(signals)).replace(
        origins={"train": f"the file {path}"}
    )
