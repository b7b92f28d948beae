"""What was understood of some data: as text, and as a file for `--config`."""

import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from rich.cells import cell_len

from capsjax._text import printable
from capsjax.data._listing import SPLITS

if TYPE_CHECKING:
    from capsjax.data._dataset import Dataset

_NOT_FLAGS = ("fold", "pads", "run", "progress", "decoder")


class OptionsByOrigin(NamedTuple):
    """Options by where their values came from, and what headers say that no option sets."""

    given: dict[str, Any]
    read: dict[str, Any]
    defaults: dict[str, Any]
    facts: list[str]


def options_by_origin(dataset: "Dataset") -> OptionsByOrigin:
    """Everything that decided how some data is read."""
    metadata = dataset.metadata
    recipe, listing = dataset.preprocessing, metadata.listing
    given = {
        k: x for k, x in vars(metadata.options).items() if x is not None and k not in _NOT_FLAGS
    }
    defaults = {"task": metadata.targets.task, **listing.assumed, **metadata.targets.choices()}
    defaults = {name: x for name, x in defaults.items() if name not in listing.read}
    header = listing.rows[0].example.headers[0]
    facts = [f"modality {header.modality}"] if header.modality else []
    facts += [f"sample rate {recipe.sample_rate:,} Hz"] if recipe.sample_rate else []
    facts += [f"voxels of {_sides(recipe.spacing)} mm"] if recipe.spacing else []
    if listing.layout.modalities:
        facts.append(f"channels from the files {', '.join(listing.layout.modalities)}")
    if recipe.tiles:
        defaults["crop_size"] = max(16, *recipe.size)
    elif recipe.windows > 1:
        defaults["crop_size"] = recipe.size[0]
    elif recipe.is_array or header.shape[:-1] == recipe.size:
        facts.append(f"size {_sides(recipe.size)}")
    else:
        defaults["image_size"] = recipe.size
    defaults["scale_each"] = recipe.scale_each
    if recipe.pixel_range and not recipe.scale_each:
        defaults["pixel_range"] = recipe.pixel_range
    read, defaults = (
        {k: x for k, x in each.items() if k not in given} for each in (listing.read, defaults)
    )
    return OptionsByOrigin(given, read, defaults, facts)


def _sides(sides: tuple[float, ...]) -> str:
    return "x".join(f"{side:.7g}" for side in sides)


def _as_flags(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        flag = name.replace("_", "-")
        values = value if isinstance(value, tuple) else (value,)
        words = " ".join(
            f"{x:g}" if isinstance(x, float) else shlex.quote(str(x)) for x in values[:12]
        )
        words += " ..." * (len(values) > 12)
        yield (
            f"--{'' if value else 'no-'}{flag}" if isinstance(value, bool) else f"--{flag} {words}"
        )


def describe(dataset: "Dataset", cells: list[list[str]]) -> str:
    """The text of `Dataset.describe`. `cells` has each split's column of the first classes."""
    splits = [getattr(dataset, name) for name in SPLITS]
    count = len(dataset.class_names)
    targets, recipe = dataset.metadata.targets, dataset.preprocessing
    rows = [
        (targets.noun, *SPLITS),
        *zip(map(printable, dataset.class_names), *cells, strict=False),
    ]
    if len(rows) <= count:
        rows.append((f"and {count + 1 - len(rows):,} more", "", "", ""))
    noun = "examples" if recipe.is_array else "images"
    rows.append((noun, *(f"{len(x):,}" for x in splits)))
    width = max(cell_len(row[0]) for row in rows)
    room = max(12, *(len(cell) + 3 for row in rows for cell in row[1:]))
    table = (
        f"  {name}{' ' * (width - cell_len(name))}" + "".join(f"{x:>{room}}" for x in figures)
        for name, *figures in rows
    )
    plural = {"class": "classes"}.get(targets.noun, f"{targets.noun}(s)")
    axes = ("length", "height, width", "depth, height, width")[len(recipe.size) - 1]
    axes = "points" if recipe.is_cloud else axes
    parts = "Crops" if recipe.tiles else "Windows" if recipe.windows > 1 else noun.title()
    head = f"{count:,} {plural}, {targets.summary()}. {parts} "
    head += f"are {_sides((*recipe.size, recipe.channels))} ({axes}, channels)"
    if recipe.scale_each:
        head += ", each scaled by its own statistics"
    elif recipe.pixel_range:
        head += f", pixel range {recipe.pixel_range[0]:g} to {recipe.pixel_range[1]:g}"
    given, read, defaults, facts = options_by_origin(dataset)
    lines = [
        *(f"{name.title()}: {x.origin}." for name, x in zip(SPLITS, splits, strict=True)),
        f"Given: {', '.join(_as_flags(given)) or 'no options'}.",
        f"Read from headers: {', '.join([*_as_flags(read), *facts]) or 'nothing'}.",
        f"Defaults: {', '.join(_as_flags(defaults)) or 'none'}.",
        *dataset.notes,
    ]
    return "\n".join([f"{head}.", *table, *map(printable, lines)])


def as_config(dataset: "Dataset") -> dict[str, dict[str, Any]]:
    """The settings that read some data again as it was read, under a title for each origin."""
    given, read, defaults, facts = options_by_origin(dataset)
    place = dataset.metadata.source.place._asdict()
    place = {name: x for name, x in place.items() if x is not None}
    also = f" They also say: {', '.join(facts)}." if facts else ""
    return {"Given.": place | given, f"Read from headers.{also}": read, "Defaults.": defaults}
