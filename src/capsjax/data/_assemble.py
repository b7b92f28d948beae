"""How what a reader found becomes a data set: checks, class ids, pixels and splits."""

import collections
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from capsjax._checks import InputError
from capsjax._text import listed
from capsjax.data import _holdout as holdout
from capsjax.data._dataset import Dataset, Split
from capsjax.data._found import SPLITS, Found, Options
from capsjax.data._images import ImageFiles, upright_size
from capsjax.data._labels import encode, sort_names
from capsjax.data._masks import read_masks
from capsjax.data._pixels import Reader, Survey, survey
from capsjax.data._preprocessing import Preprocessing
from capsjax.data._scale import choose_range, range_of

# A longer side above the first number is scaled to the second.
_SIDES, _SIDES_WITH_MASKS = (64, 48), (256, 256)
_SHORTEST_SIDE = 20


@dataclasses.dataclass(frozen=True)
class Pool:
    """A source's own splits, checked and ready to read."""

    found: Found
    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    splits: Mapping[str, Split]
    digests: Mapping[str, Sequence[bytes]]
    fingerprint: str
    masks: dict[str, Any] | None

    def divide(self, options: Options) -> Dataset:
        """Hold out the splits that the source lacks."""
        notes, whole = list(self.found.notes), self.splits["train"]
        groups = self.found.splits["train"].groups
        apart: Sequence[Any] = groups or range(len(whole))
        for name in ("validation", "test"):
            if name in self.splits and getattr(options, f"{name}_share") is not None:
                notes.append(f"{name}_share has no effect: the data has its own {name} split.")
        if options.fold and "test" in self.splits:
            notes.append("The folds are made of the training split. The test split is left out.")
        units = holdout.link(apart, *([] if options.as_format_2 else [self.digests["train"]]))
        try:
            rows = holdout.plan(self.splits, units, options)
        except InputError:  # Nearly every image is a copy. The note on copies will say so.
            rows = holdout.plan(self.splits, holdout.link(apart), options)

        splits, digests = dict(self.splits), dict(self.digests)
        for name, chosen in rows.items():
            origin = f"held out from training{', in whole groups' if groups else ''}"
            if name == "test" and options.fold:
                origin = f"fold {options.fold[0] + 1} of {options.fold[1]}"
            origin = whole.origin if name == "train" else origin if len(chosen) else "none"
            splits[name] = whole._subset(chosen, origin)
            digests[name] = [self.digests["train"][row] for row in chosen]
        return Dataset(
            class_names=self.class_names,
            preprocessing=self.preprocessing,
            train=splits["train"],
            validation=splits["validation"],
            test=splits["test"],
            notes=(*notes, *_copies(splits, digests)),
            _fingerprint=self.fingerprint,
            _options=options,
            _masks=self.masks,
            _resplit=self.divide,
        )


def _copies(splits: Mapping[str, Split], digests: Mapping[str, Sequence[bytes]]) -> list[str]:
    notes = []
    for first, second in itertools.combinations(SPLITS, 2):
        known = dict(zip(digests[first], splits[first].sources, strict=True))
        pairs = zip(digests[second], splits[second].sources, strict=True)
        if copies := [(source, known[digest]) for digest, source in pairs if digest in known]:
            notes.append(
                f"{len(copies):,} {second} images are duplicates of {first} images, which "
                f"flatters the {second} score: {copies[0][0]} is a copy of {copies[0][1]}."
            )
    return notes


def assemble(found: Found, options: Options) -> Dataset:
    """Check every example, and hold out the splits that the source lacks."""
    if "train" not in found.splits:
        raise InputError(f"The data has no training split, only: {', '.join(found.splits)}.")
    if found.splits["train"].masks is not None:
        return gather(found, (), options).divide(options)
    used = {name for label in found.splits["train"].labels for name in label}
    names = tuple(found.class_names or sort_names(used))
    if empty := [name for name in names if name not in used]:
        raise InputError(f"The classes {empty[:12]} have no training examples.")
    if len(names) < 2:
        raise InputError(f"Training needs at least two classes, but the data has {list(names)}.")
    _check_groups(found)
    return gather(found, names, options).divide(options)


def _check_groups(found: Found) -> None:
    for (first, x), (second, y) in itertools.combinations(found.splits.items(), 2):
        if shared := sorted(set(x.groups or ()) & set(y.groups or ())):
            raise InputError(
                f"The groups {listed(shared)} are in both the {first} and the {second} split. "
                "Have new splits made with --split-column none, or leave out --group-column."
            )


def gather(
    found: Found, names: Sequence[str], options: Options, masks: dict[str, Any] | None = None
) -> Pool:
    """Read a source's own splits, with the classes `names` or the masks' values."""
    has_masks = any(x.masks is not None for x in found.splits.values())
    for name, x in found.splits.items():
        if len(x.images) != len(targets := x.masks if has_masks else x.labels) or not len(targets):
            raise InputError(
                f"The {name} split has {len(x.images)} images and {len(targets)} "
                f"{'masks' if has_masks else 'labels'}; it needs as many of each, and at least one."
            )
    if not has_masks:
        multi_label = any(len(label) != 1 for x in found.splits.values() for label in x.labels)
        labels = {name: encode(x.labels, names, multi_label) for name, x in found.splits.items()}
    preprocessing, surveys = _survey(found, options, _SIDES_WITH_MASKS if has_masks else _SIDES)
    found = found.noting(*_clipped(found, surveys, preprocessing))
    if has_masks:
        labels, masks = read_masks(found, preprocessing.size, masks, options.progress)
        names = masks["names"]

    # Run folders store this fingerprint: a change to it would stop them from resuming.
    digest, splits = hashlib.sha256(json.dumps(list(names)).encode()), {}
    for name, x in sorted(found.splits.items()):
        digest.update(f"{name}{surveys[name].checksum}".encode() + labels[name].tobytes())
        digest.update(json.dumps(x.groups).encode() if x.groups else b"")
        sources = x.images.paths if isinstance(x.images, ImageFiles) else ()
        reader = Reader(x.images, preprocessing, surveys[name])
        splits[name] = Split(labels[name], reader, None, sources, x.origin)
    digests = {name: x.digests for name, x in surveys.items()}
    return Pool(found, tuple(names), preprocessing, splits, digests, digest.hexdigest(), masks)


def _survey(
    found: Found, options: Options, sides: tuple[int, int]
) -> tuple[Preprocessing, dict[str, Survey]]:
    """Keep colour if any image has it, and the commonest size unless that is large."""
    given = options.like or found.preprocessing
    size = options.like.size if options.like else options.image_size or (given and given.size)
    files = [x.images for x in found.splits.values() if isinstance(x.images, ImageFiles)]
    if not size and files:
        sizes = (upright_size(path) for each in files for path in each.paths)
        size = _usual_size(collections.Counter(filter(None, sizes)), sides)
    how = {"reduce": not options.as_format_2, "progress": options.progress}
    surveys = {
        name: survey(x.images, f"The {name} images", size or (), **how)
        for name, x in found.splits.items()
    }
    if options.like:
        return options.like, surveys
    channels = set().union(*(x.channels for x in surveys.values()))
    if len(channels) > 1 and not channels <= {1, 3, 4}:
        raise InputError(f"The images have different numbers of channels: {sorted(channels)}.")
    height, width = size or _usual_size(
        sum((x.sizes for x in surveys.values()), collections.Counter()), sides
    )
    chosen = given or Preprocessing(
        size=(height, width), channels=3 if len(channels) > 1 else max(channels)
    )
    if chosen.size != (height, width):
        chosen = dataclasses.replace(chosen, size=(height, width), crop=None)
    kind, pixels = choose_range(extents := surveys["train"].by_kind(), bool(files))
    if options.pixel_range:
        kind = kind if kind in extents else next(iter(extents))
        pixels = (options.pixel_range[0], options.pixel_range[1])
    return dataclasses.replace(chosen, pixel_range=pixels, pixel_type=kind), surveys


def _usual_size(sizes: Mapping[tuple[int, ...], int], sides: tuple[int, int]) -> tuple[int, ...]:
    size = max(sizes, key=lambda size: (sizes[size], size), default=(1, 1))
    if (longest := max(size)) <= sides[0]:
        return size
    return tuple(max(_SHORTEST_SIDE, round(side * sides[1] / longest)) for side in size)


def _clipped(found: Found, surveys: Mapping[str, Survey], stored: Preprocessing) -> list[str]:
    notes = []
    for name, x in surveys.items():
        is_file, count = isinstance(found.splits[name].images, ImageFiles), 0
        for extent, images in collections.Counter(x.extents).items():
            black, white = range_of(extent, stored, is_file)
            margin = 0.01 * (white - black)
            count += images * (extent.low < black - margin or extent.high > white + margin)
        if count:
            notes.append(
                f"{count:,} {name} images have pixels outside the pixel range, which are clipped. "
                "--pixel-range sets it."
            )
    return notes
