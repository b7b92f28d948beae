"""Masks as class ids, and class ids as masks in the values that they came in."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Self

import numpy as np
from PIL import Image

from capsjax._errors import InputError
from capsjax._text import listed
from capsjax.data._blending import threshold_for
from capsjax.data._found import Examples, Found, Options
from capsjax.data._images import MaskFiles
from capsjax.data._mask_values import (
    COLOUR,
    Mask,
    colours,
    formats_of,
    names_of,
    read_mask,
    value_of,
)
from capsjax.data._pixels import in_threads
from capsjax.data._preprocessing import Preprocessing
from capsjax.data._targets import Encoded, Targets
from capsjax.data._wholes import Crops, WholeImages, Wholes, corner_around, filled, part_of

_MAX_CLASSES = 256
_VOID = 255
_LEAST_BACKGROUND = 0.4  # A smaller share of the pixels is questioned, unless it is the largest.
_CROP_SIZE = 256
# Shrinking loses detail if, in a few masks, a class keeps a lower IoU than this with itself.
_LEAST_KEPT, _MASKS_TRIED = 0.85, 16


class _Read(NamedTuple):
    """All the masks at the network's size, with their counts at their own."""

    masks: Mapping[str, list[Mask]]
    corners: Mapping[str, np.ndarray]
    palette: tuple[int, ...] | None
    is_lossy: bool

    @property
    def everything(self) -> list[Mask]:
        return [mask for each in self.masks.values() for mask in each]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Masks(Targets):
    """Class ids `[n, height, width]`. The number of classes marks an ignored pixel.

    Attributes:
        values: The value of each class.
        background: The class that the mean figures leave out.
        ignored: The value of the pixels that count for nothing.
        threshold: For blurred black and white masks, the brightest level of the first class.
        ignores_outside: Whether the pixels that augmentation brings in are ignored, or class 0.
        doubt: Why the background may be the wrong class.
    """

    task: Literal["segmentation"] = "segmentation"
    values: tuple[int, ...]
    palette: tuple[int, ...] | None = None
    background: int | None = 0
    ignored: int | None = None
    threshold: int | None = None
    ignores_outside: bool = True
    doubt: str | None = None

    sides = (256, 256)

    @classmethod
    def crop_size(cls, found: Found, size: Sequence[int]) -> int | None:
        examples = found.splits["train"]
        kept = collections.defaultdict[int, np.ndarray](lambda: np.zeros(2))
        for index in np.unique(
            np.linspace(0, len(examples.masks) - 1, _MASKS_TRIED, dtype=int)
        ).tolist():
            mask = read_mask(examples, index, is_indexed=False)
            if max(mask.indices.shape) <= _CROP_SIZE:
                continue
            back = _nearest(_nearest(mask.indices, size), mask.indices.shape)
            for k in np.argsort(-mask.counts[: len(mask.values)])[:32]:
                before, after = mask.indices == k, back == k
                kept[int(mask.values[k])] += (
                    np.count_nonzero(before & after),
                    np.count_nonzero(before | after),
                )
        return (
            _CROP_SIZE
            if any(both < _LEAST_KEPT * either for both, either in kept.values())
            else None
        )

    @classmethod
    def learn(
        cls, found: Found, preprocessing: Preprocessing, options: Options
    ) -> tuple[Self, Encoded]:
        read = _read(found, preprocessing, options, may_index=True)
        notes = []
        pixels = collections.Counter[int]()
        for mask in read.everything:
            pixels.update(dict(zip(mask.values.tolist(), mask.counts.tolist(), strict=False)))
        is_exact = read.palette or len(preprocessing.size) != 2
        threshold = None if is_exact else threshold_for(read.everything, read.is_lossy)
        if threshold is not None:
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
        background = (
            values[0]
            if options.background is None
            else _named("background", options.background, values)
        )
        doubt = _doubt(values, pixels) if options.background is None else None
        if doubt:
            notes.append(doubt)
        if preprocessing.tiles and not preprocessing.is_array:
            notes.append(
                "The images keep their own resolution: the network trains on crops and predicts in "
                "tiles. --crop-size sets their side, and --image-size shrinks the images instead."
            )
        learnt = cls(
            names=tuple(names_of(values)),
            values=tuple(values),
            palette=read.palette,
            background=None if background is None else values.index(background),
            ignored=ignored,
            threshold=threshold,
            doubt=doubt,
        )
        return learnt, _encoded(learnt, found, read, preprocessing)._replace(notes=notes)

    def encode(self, found: Found, preprocessing: Preprocessing, options: Options) -> Encoded:
        if not found.has_masks:
            raise InputError("This run segments images. Name the data's masks with --masks.")
        read = _read(found, preprocessing, options, may_index=self.palette is not None)
        targets = self
        if (
            self.values == (0, 255)
            and self.threshold is None
            and read.palette is None
            and len(preprocessing.size) == 2
        ):
            targets = dataclasses.replace(
                self, threshold=threshold_for(read.everything, read.is_lossy)
            )
        return _encoded(targets, found, read, preprocessing)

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

    def strata(self, tallies: np.ndarray, options: Options) -> np.ndarray:
        """The rarest class that each image has."""
        is_present = tallies[:, :-1] > 0
        images = np.where(is_present, is_present.sum(0), len(tallies) + 1)
        return images.argmin(-1) if options.stratifies_masks else np.zeros(len(tallies), int)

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
            f"a mask per image (background: {background}; ignored: {ignored}), with each class's "
            "share of the pixels, and of the images that it is in"
        )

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


def _read(
    found: Found, preprocessing: Preprocessing, options: Options, *, may_index: bool
) -> _Read:
    sources = [x.masks for x in found.splits.values() if isinstance(x.masks, MaskFiles)]
    files = [path for source in sources for group in source.groups for path in group]
    palette, is_lossy = formats_of(
        [] if preprocessing.is_array else files, any(source.by_pillow for source in sources)
    )
    palette = palette if may_index else None
    size = preprocessing.size

    def read(examples: Examples, index: int) -> tuple[Mask, list[int]]:
        mask = read_mask(examples, index, palette is not None)
        corner = [0, 0]
        if not preprocessing.tiles:
            return mask._replace(indices=_nearest(mask.indices, size)), corner
        rarest = np.flatnonzero(mask.indices == mask.counts.argmin())
        middle = np.unravel_index(rarest[len(rarest) // 2], mask.indices.shape)
        corner = corner_around(np.array(middle), mask.indices.shape, size)
        return mask._replace(indices=part_of(mask.indices, corner, size).copy()), corner

    masks, corners = {}, {}
    for name, x in found.splits.items():
        each = functools.partial(read, x)
        shown_as = f"Reading the {name} masks" if options.progress else None
        results = list(
            in_threads(each, len(x.masks), shown_as) if files else map(each, range(len(x.masks)))
        )
        for error in (result for result in results if isinstance(result, InputError)):
            raise error
        masks[name] = [mask for mask, _ in results]
        corners[name] = np.array([at for _, at in results])
    return _Read(masks, corners, palette, is_lossy)


def _encoded(targets: Masks, found: Found, read: _Read, preprocessing: Preprocessing) -> Encoded:
    """Turn what was read into class ids, and let go of it meanwhile."""
    labels = {}
    wholes = {}
    classes = len(targets.values)

    def whole(examples: Examples, index: int) -> np.ndarray:
        mask = read_mask(examples, index, read.palette is not None)
        return targets.table_for(mask)[mask.indices]

    for name, masks in read.masks.items():
        rows = np.arange(len(masks))
        examples = found.splits[name]
        labels[name] = np.empty(
            (len(masks), *preprocessing.size), targets.table_for(masks[0]).dtype
        )
        counts = np.zeros((len(masks), classes + 1), np.int64)
        for row in rows[::-1]:
            mask = masks.pop()
            table = targets.table_for(mask)
            ids = table[mask.indices]
            labels[name][row] = filled(ids, preprocessing.size, classes)
            np.add.at(counts[row], table, mask.counts)
        images = WholeImages(examples.images, preprocessing)
        crops = Crops(images, functools.partial(whole, examples), classes)
        wholes[name] = Wholes(crops, rows, counts, read.corners[name])
    return Encoded(labels, wholes)


def _named(name: str, option: int | str, values: Sequence[int]) -> int | None:
    value = value_of(option)
    if value is not None and value not in values:
        raise InputError(
            f"{name} is {option}, but the masks hold only: {', '.join(names_of(values)[:40])}."
        )
    return value


def _ignored(
    values: Sequence[int], is_indexed: bool, options: Options, notes: list[str]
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


def _doubt(values: Sequence[int], pixels: Mapping[int, int]) -> str | None:
    shares = np.array([pixels[value] for value in values]) / sum(pixels[value] for value in values)
    if shares[0] >= _LEAST_BACKGROUND or shares.argmax() == 0:
        return None
    names = names_of(values)
    return (
        f"Is {names[0]} the background? It has only {shares[0]:.0%} of the pixels, and the mean "
        f"Dice and IoU leave it out. If not, give --background {names[shares.argmax()]!r} or "
        "--background none."
    )


def _nearest(mask: np.ndarray, size: Sequence[int]) -> np.ndarray:
    if mask.shape == tuple(size):
        return mask
    rows, columns = (
        (2 * np.arange(n) + 1) * old // (2 * n) for n, old in zip(size, mask.shape, strict=True)
    )
    return mask[rows][:, columns]
