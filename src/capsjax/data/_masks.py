"""Masks as class ids, and class ids as masks in the values that they came in."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from capsjax._errors import InputError
from capsjax._text import listed
from capsjax.data._blending import threshold_for
from capsjax.data._crops import Crops, WholeMasks
from capsjax.data._decoder import FileDecoder, each_checked, grid_for, threads_for
from capsjax.data._listing import Listing, Row
from capsjax.data._loader import Loader, corner_around, filled
from capsjax.data._mask_values import COLOUR, Mask, colours, names_of, read_mask, value_of
from capsjax.data._preprocessing import nearest, part_of
from capsjax.data._targets import Encoded, FittedTargets, Targets

if TYPE_CHECKING:
    from capsjax.data._options import Options

_MAX_CLASSES = 256
_VOID = 255
_CROP_SIZE = 256
# Shrinking loses detail if, in a few masks, a class keeps a lower IoU than this with itself.
_LEAST_KEPT, _MASKS_TRIED = 0.85, 16


class _Read(NamedTuple):
    """All the masks at the network's size, with their counts at their own."""

    masks: Mapping[str, list[Mask]]
    corners: Mapping[str, np.ndarray]
    palette: tuple[int, ...] | None
    threshold: int | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Masks(Targets):
    """Class ids `[n, height, width]`. The number of classes marks an ignored pixel.

    Attributes:
        values: The value of each class.
        background: The class that the mean figures leave out.
        ignored: The value of the pixels that count for nothing.
        threshold: For blurred black and white masks, the brightest level of the first class.
        ignores_outside: Whether the pixels that augmentation brings in are ignored, or class 0.
    """

    task: Literal["segmentation"] = "segmentation"
    values: tuple[int, ...]
    palette: tuple[int, ...] | None = None
    background: int | None = 0
    ignored: int | None = None
    threshold: int | None = None
    ignores_outside: bool = True

    are_masks = True
    sides = (256, 256)

    @classmethod
    def crop_size(cls, listing: Listing, decoder: FileDecoder, size: Sequence[int]) -> int | None:
        rows = listing.by_split()["train"]
        kept = collections.defaultdict[int, np.ndarray](lambda: np.zeros(2))
        for index in np.unique(np.linspace(0, len(rows) - 1, _MASKS_TRIED, dtype=int)):
            if max(rows[index].example.grid) <= _CROP_SIZE:
                continue
            mask = read_mask(rows[index], decoder, False, _parts(listing))
            back = nearest(nearest(mask.indices, size), mask.indices.shape)
            for k in np.argsort(-mask.counts[: len(mask.values)])[:32]:
                before, after = mask.indices == k, back == k
                kept[int(mask.values[k])] += (before & after).sum(), (before | after).sum()
        loses_detail = any(both < _LEAST_KEPT * either for both, either in kept.values())
        return _CROP_SIZE if loses_detail else None

    @classmethod
    def learn(
        cls, listing: Listing, loaders: Mapping[str, Loader], options: "Options"
    ) -> FittedTargets:
        parts = _parts(listing)
        read = _read(listing, loaders, options, parts, may_index=True, may_blend=not parts)
        notes = []
        pixels = collections.Counter[int]()
        for mask in (mask for masks in read.masks.values() for mask in masks):
            pixels.update(dict(zip(mask.values.tolist(), mask.counts.tolist(), strict=False)))
        if (threshold := read.threshold) is not None:
            bright = sum(n for value, n in pixels.items() if colours(value).mean() > threshold)
            notes.append(
                f"The masks are blurred, with {len(pixels):,} values. They are read as black and "
                f"white, with levels above {threshold} as white."
            )
            pixels = collections.Counter({0: pixels.total() - bright, 255: bright})
        ignored = _ignored(sorted(pixels), read.palette is not None, options, notes)
        values = sorted(pixels.keys() - {ignored})
        if not 2 <= len(values) <= _MAX_CLASSES:
            raise InputError(
                f"The masks must hold 2 to {_MAX_CLASSES} values that are not ignored, but hold "
                f"{len(values):,}: {listed(names_of(values))}."
            )
        if options.background is None:
            background = values[0] if parts else _usual_background(values, pixels)
        else:
            background = _named("background", options.background, values)
        recipe = loaders["train"].recipe
        if recipe.tiles and not recipe.is_array:
            notes.append(
                "The images keep their own resolution: the network trains on crops and predicts in "
                "tiles. --crop-size sets their side, and --image-size shrinks the images instead."
            )
        targets = cls(
            names=tuple([[*parts][k] for k in values] if parts else names_of(values)),
            values=tuple(values),
            palette=None if parts else read.palette,
            background=None if background is None else values.index(background),
            ignored=ignored,
            threshold=threshold,
        )
        return FittedTargets(targets, _encoded(targets, listing, loaders, read, parts), notes)

    def encode(
        self, listing: Listing, loaders: Mapping[str, Loader], options: "Options"
    ) -> Mapping[str, Encoded]:
        parts = dict(zip(self.names, self.values, strict=True))
        may_blend = self.values == (0, 255) and self.threshold is None
        read = _read(listing, loaders, options, parts, self.palette is not None, may_blend)
        targets = dataclasses.replace(self, threshold=read.threshold) if may_blend else self
        return _encoded(targets, listing, loaders, read, parts)

    def table_for(self, mask: Mask) -> np.ndarray:
        """The class id of each of a mask's values."""
        ids: dict[int | None, int] = {value: k for k, value in enumerate(self.values)}
        dtype = np.min_scalar_type(len(self.values) - (self.ignored is None))
        if not len(mask.values):
            if self.background is None:
                raise InputError(
                    "With --background none, an image without a mask has no meaning. Give "
                    "--unmasked skip."
                )
            return np.array([self.background], dtype)
        if self.threshold is not None:
            return (colours(mask.values).mean(-1) > self.threshold).astype(dtype)
        ids[self.ignored] = len(self.values)
        unknown = [value for value in mask.values.tolist() if value not in ids]
        if unknown:
            raise InputError(
                f"{mask.name} holds the values {listed(names_of(unknown))}, which the run does not "
                f"know. Its classes are {listed(self.names)}."
            )
        return np.array([ids[value] for value in mask.values.tolist()], dtype)

    def strata(self, tallies: np.ndarray) -> np.ndarray:
        """The rarest class that each image has."""
        is_present = tallies[:, :-1] > 0
        images = np.where(is_present, is_present.sum(0), len(tallies) + 1)
        return images.argmin(-1)

    def counts(self, tallies: np.ndarray) -> np.ndarray:
        return tallies[:, :-1].sum(0)

    def cells(self, tallies: np.ndarray) -> list[str]:
        pixels = tallies.sum(0) / max(tallies.sum(), 1)
        images = (tallies > 0).sum(0) / max(len(tallies), 1)
        return [f"{x:.1%} in {y:4.0%}" for x, y in zip(pixels[:-1], images[:-1], strict=True)]

    def summary(self) -> str:
        background = "none" if self.background is None else self.names[self.background]
        ignored = "none" if self.ignored is None else names_of([*self.values, self.ignored])[-1]
        return (
            f"a mask per example (background: {background}; ignored: {ignored}), with each class's "
            "share of the pixels, and of the examples that it is in"
        )

    def choices(self) -> dict[str, Any]:
        background = None if self.background is None else self.values[self.background]
        values = {"background": background, "ignore_label": self.ignored}
        return {name: "none" if x is None else names_of([x])[0] for name, x in values.items()}

    def array(self, ids: np.ndarray) -> np.ndarray:
        """Class ids of any rank in the training masks' own values."""
        values = np.array(self.values)
        return values.astype(np.result_type(*map(np.min_scalar_type, self.values)))[ids]

    def picture(self, ids: np.ndarray) -> Image.Image:
        """Class ids `[height, width]` as a picture in the training masks' own values."""
        values = np.array(self.values)
        if values.max() >= COLOUR:
            return Image.fromarray(colours(values)[ids])
        image = Image.fromarray(values.astype(np.uint8 if values.max() < 256 else np.uint16)[ids])
        if self.palette:
            image.putpalette(self.palette)
        return image


def _parts(listing: Listing) -> dict[str, int]:
    """The value of each class, if each has files of its own."""
    names = sorted({name for row in listing.rows for name in row.label} - {"background"})
    if len(names) >= _MAX_CLASSES:
        raise InputError(f"--label-pattern finds {len(names):,} classes: {listed(names)}.")
    return {name: k for k, name in enumerate(["background", *names])} if names else {}


def _read(
    listing: Listing,
    loaders: Mapping[str, Loader],
    options: "Options",
    parts: Mapping[str, int],
    may_index: bool,
    may_blend: bool,
) -> _Read:
    headers = [header for row in listing.rows if row.mask for header in row.mask.headers]
    palettes = {header.palette or () for header in headers}
    longest = max(palettes, key=len, default=())
    is_indexed = may_index and bool(longest) and all(x and x == longest[: len(x)] for x in palettes)
    loader = next(iter(loaders.values()))
    recipe = loader.recipe

    def read(row: Row) -> tuple[Mask, list[int]]:
        mask = read_mask(row, loader.decoder, is_indexed, parts)
        if not recipe.tiles:
            return mask._replace(indices=nearest(mask.indices, recipe.size)), [0, 0]
        indices = nearest(mask.indices, grid_for(row.example, recipe))
        rarest = np.flatnonzero(indices == mask.counts.argmin())
        middle = np.unravel_index(rarest[len(rarest) // 2] if len(rarest) else 0, indices.shape)
        corner = corner_around([*map(int, middle)], indices.shape, recipe.size)
        return mask._replace(indices=part_of(indices, corner, recipe.size).copy()), corner

    masks, corners = {}, {}
    for name, rows in listing.by_split().items():
        title = f"Reading the {name} masks" if options.progress else None
        results = list(each_checked(read, rows, title, threads_for([x.example for x in rows])))
        masks[name] = [mask for mask, _ in results]
        corners[name] = np.array([corner for _, corner in results])
    threshold = None
    if may_blend and not is_indexed and len(recipe.size) == 2:
        everything = [mask for each in masks.values() for mask in each]
        threshold = threshold_for(everything, any(header.is_lossy for header in headers))
    return _Read(masks, corners, longest if is_indexed else None, threshold)


def _encoded(
    targets: Masks,
    listing: Listing,
    loaders: Mapping[str, Loader],
    read: _Read,
    parts: Mapping[str, int],
) -> dict[str, Encoded]:
    """Turn what was read into class ids, and let go of it meanwhile."""
    classes = len(targets.values)

    def whole(rows: Sequence[Row], decoder: FileDecoder, index: int) -> np.ndarray:
        mask = read_mask(rows[index], decoder, read.palette is not None, parts)
        return targets.table_for(mask)[mask.indices]

    encoded = {}
    for name, rows in listing.by_split().items():
        masks, loader = read.masks[name], loaders[name]
        size = loader.recipe.size
        labels = np.empty((len(rows), *size), targets.table_for(masks[0]).dtype)
        counts = np.zeros((len(rows), classes + 1), np.int64)
        for row in reversed(range(len(rows))):
            mask = masks.pop()
            table = targets.table_for(mask)
            labels[row] = filled(table[mask.indices], size, classes)
            np.add.at(counts[row], table, mask.counts)
        crops = Crops(loader, functools.partial(whole, rows, loader.decoder), classes)
        wholes = WholeMasks(crops, np.arange(len(rows)), counts, read.corners[name])
        encoded[name] = Encoded(labels, wholes)
    return encoded


def _named(name: str, option: int | str, values: Sequence[int]) -> int | None:
    value = value_of(option)
    if value is not None and value not in values:
        raise InputError(
            f"{name} is {option}, but the masks hold only: {', '.join(names_of(values)[:40])}."
        )
    return value


def _ignored(
    values: Sequence[int], is_indexed: bool, options: "Options", notes: list[str]
) -> int | None:
    if options.ignore_label is not None:
        return _named("ignore_label", options.ignore_label, values)
    *ids, last = values or [0]
    if values and values[0] < 0 <= values[-1] and sum(value < 0 for value in values) == 1:
        void = values[0]
    elif last == _VOID and len(ids) > 1 and ids[-1] < (100 if is_indexed else 4 * len(ids)):
        void = last
    else:
        return None
    notes.append(
        f"The value {void} is ignored, since the others are class ids. If it is a class, give "
        "--ignore-label none."
    )
    return void


def _usual_background(values: Sequence[int], pixels: Mapping[int, int]) -> int | None:
    """The lowest value if it has most of the pixels, and none if no value has."""
    shares = np.array([pixels[value] for value in values]) / sum(pixels[value] for value in values)
    if shares.max() <= 0.5:
        return None
    if shares.argmax() == 0:
        return values[0]
    lowest, commonest = (names_of(values)[k] for k in (0, shares.argmax()))
    raise InputError(
        f"The masks' value {commonest} has {shares.max():.0%} of the pixels. It may be a ground "
        "or a large object, and the mean Dice and IoU leave the background out. Give --background "
        f"{commonest!r}, --background {lowest!r} or --background none."
    )
